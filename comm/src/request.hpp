#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "mpx/options.hpp"

namespace mpx::detail {

enum class Collective : std::uint8_t { barrier, allreduce, reduce_scatter, allgather, broadcast };

std::string_view to_string(Collective collective);

// A collective's arguments as the caller gave them. Nothing has been checked.
struct Request {
  Collective collective = Collective::barrier;
  ConstBufferList inputs = BufferList();
  BufferList outputs = {};
  Op op = Op::sum;
  DType accum = DType::fp32;
  double scale = 1;
  Wire wire = Wire::exact;
  int root = 0;
  bool check_inf = false;
  std::span<const std::size_t> counts = {};
  Stream stream = {};
  Status* status = nullptr;
};

}  // namespace mpx::detail
