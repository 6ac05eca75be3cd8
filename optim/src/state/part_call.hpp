#pragma once

#include <vector>

#include "comm/request.hpp"
#include "state/shard.hpp"

namespace mpx::detail {

// The lists of a collective in which each buffer has one owner. They are kept from step to step.
class PartCall {
 public:
  void clear() {
    inputs_.clear();
    outputs_.clear();
    ownership_.clear();
  }
  [[nodiscard]] bool empty() const { return ownership_.empty(); }

  void add(const ConstBuffer& input, const Buffer& output, const Ownership& ownership) {
    inputs_.push_back(input);
    outputs_.push_back(output);
    ownership_.push_back(ownership);
  }

  // For an allgather, after which every rank's `elements` are those of their owner.
  void add_in_place(const Buffer& elements, int owner, int rank) {
    add({elements.data, owner == rank ? elements.count : 0, elements.dtype, elements.memory},
        elements, {owner});
  }

  // Collective. `request` has all but the lists, whose buffers have been checked.
  Result submit(const Communicator& comm, Request request) const {
    request.inputs = inputs_;
    request.outputs = outputs_;
    request.ownership = ownership_;
    return detail::submit(comm, request);
  }

  [[nodiscard]] std::size_t bytes() const {
    return bytes_of(inputs_) + bytes_of(outputs_) + bytes_of(ownership_);
  }

 private:
  std::vector<ConstBuffer> inputs_;
  std::vector<Buffer> outputs_;
  std::vector<Ownership> ownership_;
};

}  // namespace mpx::detail
