#pragma once

#include <array>
#include <vector>

#include "link.hpp"
#include "mailbox.hpp"

namespace mpx::detail {

// A mailbox whose slots are this rank's own. Each round of a phase is one batch on a transport.
class TransportMailbox final : public Mailbox {
 public:
  // It serves a group of the link's ranks, and numbers them by their places in `members`. Slots
  // hold up to `most` bytes of elements, and fewer if all together would pass `budget`.
  TransportMailbox(Link& link, std::vector<int> members, std::size_t most, std::size_t budget);

  [[nodiscard]] std::size_t slot_bytes() const override { return slot_bytes_; }
  void begin(bool overwrite, Stream stream) override;
  std::byte* take(Phase phase, std::size_t round, int owner) override;
  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override;
  const std::byte* view(Phase phase, std::size_t round, int peer) override;
  void release(Phase phase, std::size_t round) override;

 private:
  // A round has three rows with a slot for each rank.
  enum Row : std::size_t { to_owners, from_peers, from_owners, rows };

  [[nodiscard]] std::byte* slot(Row row, std::size_t round, int rank) const;
  [[nodiscard]] std::byte* inbox(Phase phase, std::size_t round, int peer) const;
  Link::Ticket& ticket(Phase phase, std::size_t round);

  Link& link_;
  std::vector<int> members_;
  int rank_;
  int size_;
  std::size_t slot_bytes_;
  std::byte* slots_;
  Stream stream_;
  std::array<std::array<Link::Ticket, kDepth>, 2> tickets_;
};

}  // namespace mpx::detail
