#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "mpx/adamw.hpp"
#include "reduce/host/quantizer.hpp"
#include "state/options.hpp"
#include "state/partition.hpp"

namespace mpx::detail {

// `count` elements of a checked buffer, from `first` on.
Buffer slice(const Buffer& buffer, std::size_t first, std::size_t count);
ConstBuffer slice(const ConstBuffer& buffer, std::size_t first, std::size_t count);

using Moments = std::array<Quantized, 3>;

// Where one part's state is.
struct Holding {
  std::size_t count = 0;
  Buffer weights;               // The trainer's.
  std::byte* master = nullptr;  // The same memory, if the weights are fp32.
  void* gradient = nullptr;     // The ranks' mean.
  Moments moments = {};
  std::size_t moment_count = 0;
  StateFormat format = StateFormat::fp32;
  DType gradient_type = DType::fp32;  // Or bf16 or fp16.
  bool has_remainder = false;         // Whether `master` has remainders, and not fp32.

  [[nodiscard]] std::size_t master_width() const { return has_remainder ? 2 : sizeof(float); }
  // Whether the master is a separate fp32 copy, which goes stale if the weights are edited.
  [[nodiscard]] bool has_whole_master() const {
    return weights.dtype != DType::fp32 && !has_remainder;
  }
  [[nodiscard]] Buffer masters() const { return {master, count, DType::fp32, weights.memory}; }
  [[nodiscard]] Buffer gradients() const {
    return {gradient, count, gradient_type, weights.memory};
  }
  // `length` elements from `first`, which starts a block.
  [[nodiscard]] Holding slice(std::size_t first, std::size_t length) const;
};

inline bool keeps_remainder(const Parameter& parameter, const AdamWOptions& options) {
  return options.master == MasterFormat::remainder && parameter.value.dtype == DType::bf16;
}

template <class T>
std::size_t bytes_of(const std::vector<T>& table) {
  return table.capacity() * sizeof(T);
}

// The parts of all ranks, and the memory of this rank's. All of it starts as zeros.
class Shard {
 public:
  Shard() = default;
  Shard(std::span<const Parameter> parameters, const AdamWOptions& options,
        std::span<const Part> parts, int rank, const Device& device);

  [[nodiscard]] std::span<const Part> parts() const { return parts_; }
  [[nodiscard]] std::span<const Part> parts_of(std::size_t parameter) const {
    return parts().subspan(first_part_[parameter],
                           first_part_[parameter + 1] - first_part_[parameter]);
  }
  // These are for an element of parts(). The second is null if another rank keeps it.
  [[nodiscard]] std::size_t index_of(const Part& part) const { return &part - parts_.data(); }
  [[nodiscard]] const Holding* holding(const Part& part) const {
    return part.owner == rank_ ? &holdings_[holding_of_[index_of(part)]] : nullptr;
  }
  [[nodiscard]] std::span<const Holding> holdings() const { return holdings_; }

  // Where a part's gradients start among this rank's, in elements.
  [[nodiscard]] std::size_t offset_of(const Holding& held) const {
    return (static_cast<std::byte*>(held.gradient) - gradients_.memory.get()) /
           width(held.gradient_type);
  }

  [[nodiscard]] AdamWMemory memory() const;

 private:
  // One allocation. It is laid out twice: to learn its size, and then to hand out its pieces.
  struct Region {
    std::byte* take(std::size_t bytes, std::size_t alignment);
    void allocate(const Device& device);

    std::shared_ptr<std::byte> memory;
    std::size_t used = 0;
  };

  void lay_out(std::span<const Parameter> parameters, const AdamWOptions& options);

  int rank_ = 0;
  std::vector<Part> parts_;
  std::vector<std::size_t> first_part_;  // By parameter, and one more.
  std::vector<std::size_t> holding_of_;  // By part.
  std::vector<Holding> holdings_;
  Region gradients_;
  Region masters_;
  std::array<Region, 3> codes_;
  std::array<Region, 3> scales_;
};

}  // namespace mpx::detail
