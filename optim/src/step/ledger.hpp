#pragma once

#include <map>
#include <memory>

#include "kernels/decision.hpp"

namespace mpx::detail {

// Device memory for the bookkeeping of a step. Nothing in it moves, since a graph may use it. The
// step's status and its communicator order the kernels that use it.
class Ledger {
 public:
  Ledger(const Device& device, std::size_t parameters)
      : device_(device), own_(allocate(sizeof(Head) + parameters * sizeof(Coefficients))) {}

  [[nodiscard]] ScaleFactors* factors() const { return &head()->factors; }
  [[nodiscard]] ShardSums* sums() const { return &head()->sums; }
  [[nodiscard]] float* clip() const { return &head()->clip; }
  [[nodiscard]] Coefficients* coefficients() const {
    return reinterpret_cast<Coefficients*>(head() + 1);
  }

  // Room for so many ranks' reports. It allocates the first time.
  Reports reports(std::size_t ranks) {
    std::shared_ptr<std::byte>& memory = reports_[ranks];
    if (!memory)
      memory = allocate(ranks * (sizeof(StatusData) + sizeof(ShardSums) + sizeof(float)));
    auto* const statuses = reinterpret_cast<StatusData*>(memory.get());
    auto* const sums = reinterpret_cast<ShardSums*>(statuses + ranks);
    return {ranks, statuses, sums, reinterpret_cast<float*>(sums + ranks)};
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct Head {
    ShardSums sums;
    ScaleFactors factors;
    float clip;
  };

  [[nodiscard]] Head* head() const { return reinterpret_cast<Head*>(own_.get()); }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) {
    std::shared_ptr<std::byte> memory = kernels_on(device_).allocate(bytes);
    bytes_ += bytes;
    return memory;
  }

  Device device_;
  std::size_t bytes_ = 0;
  std::shared_ptr<std::byte> own_;
  std::map<std::size_t, std::shared_ptr<std::byte>> reports_;
};

}  // namespace mpx::detail
