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

std::byte* Allgather::in_output(int member, Round round) const {
  if (!may_bypass || !channel->can_bypass(Phase::gather, round.index)) return nullptr;
  const Chunk& chunk = round.chunks[team.owners[member].front()];
  if (chunk.size() != 1 || encoding == Encoding::coded) return nullptr;
  const Segment& segment = *chunk[0].segment;
  return type_of(segment, encoding) == segment.out ? segment.output_at(chunk[0].first) : nullptr;
}

std::byte* Allgather::take(Round round) const {
  if (channel == nullptr || bytes_of(team.index, round) == 0 ||
      in_output(team.index, round) != nullptr)
    return nullptr;
  return channel->take(Phase::gather, round.index, team.index);
}

void Allgather::send(Round round) const {
  if (channel == nullptr) return;
  for (int member = 0; member < team.size(); ++member) {
    team.incoming[member] = bytes_of(member, round);
    std::byte* const elements = in_output(member, round);
    if (elements == nullptr) continue;
    channel->bypass(member, elements);
    if (member == team.index)
      payload.send_status(channel->take(Phase::gather, round.index, member));
  }
  std::ranges::fill(team.outgoing, 0);
  for (const int reader : team.readers) team.outgoing[reader] = team.incoming[team.index];
  channel->publish(Phase::gather, round.index, team.outgoing, team.incoming);
}

void Allgather::share(Round round) const {
  const Chunk& chunk = round.chunks[payload.call().rank];
  const bool agreed = channel == nullptr || !channel->carries_handshake();
  payload.share(chunk, take(round), /*to_output=*/agreed);
  send(round);
  if (!agreed) payload.share(chunk, nullptr, /*to_output=*/true);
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
      const std::byte* const message = channel->view(Phase::gather, round.index, member) + read;
      in_output(member, round) != nullptr ? payload.merge_status(message)
                                          : payload.unpack(chunk, message, encoding);
      read += message_span(chunk, encoding);
    }
  }
  channel->release(Phase::gather, round.index);
}

void Allgather::pass_down(Round round, const Allgather& below) const {
  if (std::byte* message = below.take(round)) {
    std::vector<std::size_t>& read = team.incoming;
    std::ranges::fill(read, 0);
    for (const auto [owner, member] : team.routes) {
      const Chunk& chunk = round.chunks[owner];
      if (chunk.empty()) continue;
      payload.copy(message, channel->view(Phase::gather, round.index, member) + read[member],
                   message_bytes(chunk, encoding));
      read[member] += message_span(chunk, encoding);
      message += message_span(chunk, encoding);
    }
  }
  below.send(round);
  receive(round);
}

void ReduceScatter::begin(bool in_place) {
  in_place_ = in_place;
  contributes_ = false;
  contributions_.clear();
  std::ranges::fill(read_, 0);
}

void ReduceScatter::expect(const Contribution& contribution) {
  contributions_.push_back(contribution);
  contributes_ = contributes_ || contribution.sender == team_.index;
}

void ReduceScatter::send_input(Round round, Payload& payload, Encoding encoding) {
  send(round, [&](Team::Route route, std::byte* to) {
    const Chunk& chunk = round.chunks[route.owner];
    const std::size_t span = message_span(chunk, encoding);
    // The padding after a chunk is sent too, and must not be read from beyond the caller's buffer.
    if (team_.channel->can_bypass(Phase::reduce, round.index) && encoding == Encoding::input &&
        chunk.size() == 1 && team_.owners[route.member].size() == 1 &&
        span == message_bytes(chunk, encoding)) {
      team_.channel->bypass(route.member, payload.lend(chunk, to));
    } else {
      payload.forward(route.owner, chunk, std::array{Contribution()}, encoding, to);
    }
    return span;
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
