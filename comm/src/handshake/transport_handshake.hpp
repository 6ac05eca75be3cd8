#pragma once

#include <cstring>

#include "handshake/handshake.hpp"
#include "message/message.hpp"
#include "topology/butterfly.hpp"

namespace mpx::detail {

// The handshake as recursive doubling. A message is a line for the header, and then eager data.
class TransportHandshake final : public Handshake {
 public:
  // An eager message has up to `element_bytes` of elements.
  TransportHandshake(Link& link, std::size_t element_bytes)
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
  [[nodiscard]] std::span<std::byte> withdrawal_memory() const override {
    return {messages_, 2 * bytes_};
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

  Link& link_;
  std::vector<Level> levels_;
  std::size_t bytes_;
  std::byte* messages_;
};

}  // namespace mpx::detail
