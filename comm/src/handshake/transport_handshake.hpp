#pragma once

#include "algorithms/recursive_doubling.hpp"
#include "handshake/handshake.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// The opening as recursive doubling. A rider is merged at each level at which all still agree.
class TransportOpening final : public Opening {
 public:
  // `doubling` is that of host memory. A rider has up to `rider_bytes` of elements.
  TransportOpening(Link& link, Doubling& doubling, std::size_t rider_bytes);

  bool board() override;
  Header exchange(const Header& header, bool riding) override;
  [[nodiscard]] std::span<std::byte> withdrawal_memory() const override {
    return {mine_, 2 * message_bytes_};
  }

 private:
  Link& link_;
  Doubling& doubling_;
  std::size_t message_bytes_;  // A line for the header, then room for a rider.
  std::byte* mine_;
  std::byte* theirs_;
};

}  // namespace mpx::detail
