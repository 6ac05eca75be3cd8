#pragma once

#include "algorithms/recursive_doubling.hpp"
#include "handshake/handshake.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// The handshake as recursive doubling. A rider is merged at each level at which all still agree.
class TransportHandshake final : public Handshake {
 public:
  // `doubling` is that of host memory. A rider has up to `rider_bytes` of elements.
  TransportHandshake(Link& link, RecursiveDoubling& doubling, std::size_t rider_bytes);

  bool board() override;
  Header exchange(const Header& header, bool riding) override;
  [[nodiscard]] std::span<std::byte> withdrawal_memory() const override {
    return {mine_, 2 * message_bytes_};
  }

 private:
  Link& link_;
  RecursiveDoubling& doubling_;
  std::size_t message_bytes_;  // A line for the header, then room for a rider.
  std::byte* mine_;
  std::byte* theirs_;
};

}  // namespace mpx::detail
