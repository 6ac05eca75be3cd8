#include "algorithms/phases.hpp"

#include <algorithm>
#include <bit>

namespace mpx::detail {

std::size_t Allgather::bytes_of(int member, Round round) const {
  std::size_t bytes = 0;
  for (const int owner : team.owners[member])
    bytes = round_up(bytes, kLine) + message_bytes(round.chunks[owner], encoding);
  return bytes;
}

std::byte* Allgather::take(Round round) const {
  if (channel == nullptr || bytes_of(team.index, round) == 0) return nullptr;
  return channel->take(Phase::gather, round.index, team.index);
}

void Allgather::send(Round round) const {
  if (channel == nullptr) return;
  for (int member = 0; member < team.size(); ++member)
    team.incoming[member] = bytes_of(member, round);
  std::ranges::fill(team.outgoing, 0);
  for (const int reader : team.readers) team.outgoing[reader] = team.incoming[team.index];
  channel->publish(Phase::gather, round.index, team.outgoing, team.incoming);
}

void Allgather::share(Round round) const {
  payload.share(round.chunks[payload.call().rank], take(round), /*to_output=*/true);
  send(round);
}

// The ranks start with different members, so that in shared memory they do not all read one.
void Allgather::receive(Round round) const {
  if (channel == nullptr) return;
  for (int distance = 1; distance < team.size(); ++distance) {
    const int member = (team.index + distance) % team.size();
    std::size_t read = 0;
    for (const int owner : team.owners[member]) {
      const Chunk& chunk = round.chunks[owner];
      if (chunk.empty()) continue;
      payload.unpack(chunk, channel->view(Phase::gather, round.index, member) + read, encoding);
      read += message_span(chunk, encoding);
    }
  }
  channel->release(Phase::gather, round.index);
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

void ReduceScatter::send_input(Round round, Payload& payload, Encoding encoding) {
  send(round, [&](int owner, std::byte* to) {
    const Chunk& chunk = round.chunks[owner];
    encoding == Encoding::input ? payload.pack(chunk, to)
                                : payload.sum_for(owner, chunk, std::array{Contribution()}, to);
    return message_span(chunk, encoding);
  });
}

void ReduceScatter::publish(Round round) {
  std::ranges::fill(team_.incoming, 0);
  for (const int owner : team_.owners[team_.index]) {
    for (const Contribution& each : contributions_)
      team_.incoming[each.sender] += message_span(round.chunks[owner], each.encoding);
  }
  if (team_.channel)
    team_.channel->publish(Phase::reduce, round.index, team_.outgoing, team_.incoming);
}

std::span<const Contribution> ReduceScatter::receive(Round round, int owner) {
  for (Contribution& each : contributions_) {
    if (round.chunks[owner].empty() || (each.sender == team_.index && in_place_)) continue;
    each.message =
        team_.channel->view(Phase::reduce, round.index, each.sender) + read_[each.sender];
    read_[each.sender] += message_span(round.chunks[owner], each.encoding);
  }
  return contributions_;
}

void ReduceScatter::release(Round round) {
  std::ranges::fill(read_, 0);
  if (team_.channel) team_.channel->release(Phase::reduce, round.index);
}

void ReduceScatter::sum(Round round, const Allgather& results) {
  const int rank = results.payload.call().rank;
  const std::span inputs = receive(round, rank);
  results.payload.reduce(round.chunks[rank], inputs, results.take(round));
  release(round);
  results.send(round);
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
