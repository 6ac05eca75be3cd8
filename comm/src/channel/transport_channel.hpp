#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "channel/channel.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// A channel whose slots are this rank's own. Each round of a phase is a batch on a transport, or
// several where there are more members than the link's window.
class TransportChannel : public Channel {
 protected:
  // A round has three rows with a slot for each member.
  enum Row : std::size_t { to_owners, from_peers, from_owners, rows };

 public:
  static constexpr std::size_t kSlots = kDepth * rows;  // For each member.

  // Each rank has a place on a ring, on which all agree. Each sends to the next place first, so
  // that they do not all send to one rank at once, and both ends put a message in the same batch.
  struct Member {
    int rank;
    int place;
  };

  // What takes the place of a call's first publish(), and has waited for all of it when it returns.
  class Opener {
   public:
    virtual ~Opener() = default;
    // By member: the bytes for it, and where their elements are if not in the slot.
    virtual void publish_first(Phase phase, std::span<const std::size_t> outgoing,
                               std::span<std::byte* const> elsewhere) = 0;
  };

  // It serves a group of the link's ranks, this one among them, and numbers them as `members` does.
  TransportChannel(Link& link, std::vector<Member> members, int places, std::size_t slot_bytes);

  void begin(bool /*overwrite*/, Stream stream) override {
    stream_ = stream;
    has_reduced_ = false;
    std::ranges::fill(elsewhere_, nullptr);
  }
  std::byte* take(Phase phase, std::size_t round, int owner) override {
    return owner == index_ ? inbox(phase, round, owner) : slot(to_owners, round, owner);
  }
  // Results that open a call may travel in its handshake, before which no output is written.
  [[nodiscard]] bool can_bypass(Phase phase, std::size_t round) const override {
    return splits_ && (round > 0 || phase == Phase::reduce || has_reduced_);
  }
  void bypass(int member, std::byte* elements) override { elsewhere_[member] = elements; }
  [[nodiscard]] bool carries_handshake() const override { return opener_ != nullptr; }
  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override;
  const std::byte* view(Phase phase, std::size_t round, int peer) override {
    link_.wait(ticket(phase, round), stream_);
    return inbox(phase, round, peer);
  }
  // A rank that viewed nothing may still have been sending.
  void release(Phase phase, std::size_t round) override {
    link_.wait(ticket(phase, round), stream_);
  }

  // The rest is for an Opener. The line in front of each slot is its to use.
  void open_with(Opener& opener) { opener_ = &opener; }
  [[nodiscard]] std::span<const Member> members() const { return members_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] std::byte* outbox(Phase phase, std::size_t round, int peer) const {
    return phase == Phase::reduce ? slot(to_owners, round, peer) : inbox(phase, round, index_);
  }
  [[nodiscard]] std::byte* inbox(Phase phase, std::size_t round, int peer) const {
    return slot(phase == Phase::reduce ? from_peers : from_owners, round, peer);
  }

 protected:
  // Calls send(member) and receive(member) for all others, and posts what those give the link.
  template <class Send, class Receive>
  Link::Ticket post(const Send& send, const Receive& receive) {
    Link::Ticket last = 0;
    int batch = 0;
    for (const auto& [distance, member, sends] : turns_) {
      const int window = (distance - 1) / link_.window();
      if (std::exchange(batch, window) != window) last = std::max(last, link_.post(stream_));
      sends ? send(member) : receive(member);
    }
    return std::max(last, link_.post(stream_));
  }
  [[nodiscard]] std::byte* slot(Row row, std::size_t round, int member) const;
  Link::Ticket& ticket(Phase phase, std::size_t round) {
    return tickets_[static_cast<std::size_t>(phase)][round % kDepth];
  }

  Link& link_;

 private:
  struct Turn {
    int distance;
    int member;
    bool sends;
  };

  std::vector<Member> members_;
  int index_;
  std::vector<Turn> turns_;  // By distance.
  std::size_t slot_bytes_;
  std::byte* slots_;
  // Whether a message's first line and its elements travel apart, so that either end can bypass.
  bool splits_;
  bool has_reduced_ = false;           // In this call.
  std::vector<std::byte*> elsewhere_;  // By member, for the next publish().
  Opener* opener_ = nullptr;
  Stream stream_;
  std::array<std::array<Link::Ticket, kDepth>, 2> tickets_ = {};
};

}  // namespace mpx::detail
