#pragma once

#include <array>
#include <vector>

#include "channel/channel.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// A channel whose slots are this rank's own. Each round of a phase is a batch on a transport, or
// several where there are more members than the link's window.
class TransportChannel final : public Channel {
  // A round has three rows with a slot for each member.
  enum Row : std::size_t { to_owners, from_peers, from_owners, rows };

 public:
  static constexpr std::size_t kSlots = kDepth * rows;  // For each member.

  // Ranks stand on a circle of places, on which all agree. Each sends to the next place first, so
  // that they do not all send to one at once, and both ends put a message in the same batch.
  struct Member {
    int rank;
    int place;
  };

  // It serves a group of the link's ranks, this one among them, and numbers them as `members` does.
  TransportChannel(Link& link, std::vector<Member> members, int places, std::size_t slot_bytes);

  void begin(bool overwrite, Stream stream) override;
  std::byte* take(Phase phase, std::size_t round, int owner) override;
  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override;
  const std::byte* view(Phase phase, std::size_t round, int peer) override;
  void release(Phase phase, std::size_t round) override;

 private:
  struct Turn {
    int distance;
    int member;
    bool sends;
  };

  [[nodiscard]] std::byte* slot(Row row, std::size_t round, int member) const;
  [[nodiscard]] std::byte* inbox(Phase phase, std::size_t round, int peer) const;
  Link::Ticket& ticket(Phase phase, std::size_t round);

  Link& link_;
  std::vector<Member> members_;
  int index_;
  std::vector<Turn> turns_;  // By distance.
  std::size_t slot_bytes_;
  std::byte* slots_;
  Stream stream_;
  std::array<std::array<Link::Ticket, kDepth>, 2> tickets_ = {};
};

}  // namespace mpx::detail
