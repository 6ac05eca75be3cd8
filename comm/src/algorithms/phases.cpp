#include "algorithms/phases.hpp"

#include <algorithm>
#include <bit>

namespace mpx::detail {
namespace {

// The length of a member's results.
std::size_t bytes_of(const Allgather& phase, int member, Chunks chunks) {
  std::size_t bytes = 0;
  for (const int owner : phase.team.owners[member])
    bytes = round_up(bytes, kLine) + message_bytes(chunks[owner], phase.encoding);
  return bytes;
}

}  // namespace

ReduceScatter::ReduceScatter(Team& team, int ranks) : team_(team), read_(team.size()) {
  contributions_.reserve(ranks);
}

void ReduceScatter::begin(bool in_place) {
  in_place_ = in_place;
  contributes_ = false;
  contributions_.clear();
}

void ReduceScatter::expect(int member, Encoding encoding, int level) {
  contributions_.push_back({.encoding = encoding, .level = level, .sender = member});
  contributes_ = contributes_ || member == team_.index;
}

void ReduceScatter::publish(std::size_t round, Chunks chunks) {
  if (!team_.channel) return;
  std::ranges::fill(team_.incoming, 0);
  for (const int owner : team_.owners[team_.index]) {
    for (const Contribution& each : contributions_)
      team_.incoming[each.sender] += message_span(chunks[owner], each.encoding);
  }
  team_.channel->publish(Phase::reduce, round, team_.outgoing, team_.incoming);
}

std::span<const Contribution> ReduceScatter::receive(std::size_t round, const Chunk& chunk) {
  for (Contribution& each : contributions_) {
    if (chunk.empty() || (each.sender == team_.index && in_place_)) continue;
    each.message = team_.channel->view(Phase::reduce, round, each.sender) + read_[each.sender];
    read_[each.sender] += message_span(chunk, each.encoding);
  }
  return contributions_;
}

void ReduceScatter::release(std::size_t round) {
  std::ranges::fill(read_, 0);
  if (team_.channel) team_.channel->release(Phase::reduce, round);
}

std::byte* Allgather::take(std::size_t round, Chunks chunks) const {
  if (!team.channel || bytes_of(*this, team.index, chunks) == 0) return nullptr;
  return team.channel->take(Phase::gather, round, team.index);
}

void Allgather::send(std::size_t round, Chunks chunks) const {
  if (!team.channel) return;
  for (int member = 0; member < team.size(); ++member)
    team.incoming[member] = bytes_of(*this, member, chunks);
  std::ranges::fill(team.outgoing, 0);
  for (const int reader : team.readers) team.outgoing[reader] = team.incoming[team.index];
  team.channel->publish(Phase::gather, round, team.outgoing, team.incoming);
}

const std::byte* Allgather::view(std::size_t round, int member) const {
  return team.channel->view(Phase::gather, round, member);
}

// The ranks start with different members, so that in shared memory they do not all read one.
void Allgather::receive(std::size_t round, Chunks chunks) const {
  if (!team.channel) return;
  for (int distance = 1; distance < team.size(); ++distance) {
    const int member = (team.index + distance) % team.size();
    std::size_t read = 0;
    for (const int owner : team.owners[member]) {
      if (chunks[owner].empty()) continue;
      payload.unpack(chunks[owner], view(round, member) + read, encoding);
      read += message_span(chunks[owner], encoding);
    }
  }
  team.channel->release(Phase::gather, round);
}

// A host's ranks share what it sends. A reduce_scatter ends with the levels that share its flag.
Cost cost_of_phases(const Call& call, const Resources& resources, std::size_t messages) {
  std::size_t bytes = call.bytes(call.reduces() ? Encoding::input : Encoding::narrower);
  if (call.collective == Collective::allreduce || call.collective == Collective::broadcast) {
    bytes += call.bytes(Encoding::output);
    messages *= 2;
  } else if (call.collective == Collective::reduce_scatter) {
    messages += std::bit_width(static_cast<unsigned>(call.size - 1));
  }
  return bytes / call.size * (resources.topology.hosts() - 1) +
         messages * resources.tuning.message_cost_bytes;
}

}  // namespace mpx::detail
