#pragma once

#include <cstring>

#include "handshake/handshake.hpp"
#include "message/message.hpp"
#include "topology/butterfly.hpp"
#include "transport/host_link.hpp"

namespace mpx::detail {

// The handshake as recursive doubling, for any number of ranks and any transport. A message has a
// fixed size: a line for the header, and then room for eager data.
class TransportHandshake final : public Handshake {
 public:
  // An eager message has up to `element_bytes` of elements.
  TransportHandshake(HostLink& link, std::size_t element_bytes)
      : link_(link),
        levels_(butterfly(link.group().rank, link.group().size)),
        bytes_(kLine + kFirstPiece + round_up(element_bytes, kLine)),
        messages_(link.allocate(2 * bytes_)) {}

  [[nodiscard]] std::size_t eager_bytes() const { return bytes_ - kLine; }
  // The eager message that each level sends, and the one that it receives.
  [[nodiscard]] std::byte* mine() const { return messages_ + kLine; }
  [[nodiscard]] std::byte* theirs() const { return mine() + bytes_; }

  // Calls agreed(level) after each level up to which the call can still run.
  template <class Agreed>
  Header exchange(const Header& header, const Agreed& agreed) {
    return merge_all(header, bytes_, agreed);
  }
  Header exchange(const Header& header) override { return exchange(header, ignore); }
  bool share_flag(bool found_inf) override {
    return merge_all({.found_inf = found_inf}, sizeof(Header), ignore).found_inf != 0;
  }
  bool withdraw(std::chrono::nanoseconds timeout) noexcept override {
    detail::withdraw(link_.transport(), {messages_, 2 * bytes_}, timeout);
    return true;
  }

 private:
  static_assert(sizeof(Header) <= kLine);
  static void ignore(const Level& /*level*/) {}

  template <class Agreed>
  Header merge_all(Header merged, std::size_t bytes, const Agreed& agreed) {
    for (const Level& level : levels_) {
      std::memcpy(messages_, &merged, sizeof merged);
      trade(link_, level, {messages_, bytes}, {messages_ + bytes_, bytes}, {});
      Header other;
      std::memcpy(&other, messages_ + bytes_, sizeof other);
      merged.merge(other);
      if (merged.is_clear()) agreed(level);
    }
    merged.withdrawal.check();
    return merged;
  }

  HostLink& link_;
  std::vector<Level> levels_;
  std::size_t bytes_;
  std::byte* messages_;
};

}  // namespace mpx::detail
