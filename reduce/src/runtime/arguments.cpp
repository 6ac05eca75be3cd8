#include "reduce/arguments.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdint>

#include "reduce/float_mode.hpp"
#include "reduce/formats.hpp"
#include "reduce/runtime/extents.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {
namespace {

// More than any address space holds, and small enough that sums of byte counts cannot wrap.
constexpr std::size_t kMaxCount = std::size_t{1} << 52;

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

std::string name(DType dtype) { return std::string(to_string(dtype)); }

void check_float_type(DType dtype, std::string_view role) {
  if (is_integer(dtype)) reject(std::string(role) + " needs a float type, not " + name(dtype));
}

}  // namespace

void check_dtype(DType dtype) {
  if (index_of(dtype) >= kDTypes) reject(std::to_string(index_of(dtype)) + " is not a valid dtype");
}

// Asking CUDA would initialize it in programs that never use it. Device memory is mapped without
// access rights, in ranges of 2 MiB, so a read through the OS detects it. Readable ranges are
// cached.
bool host_can_read(const void* data) {
  static std::array<std::atomic<std::uintptr_t>, 509> readable;
  const std::uintptr_t range = (address(data) >> 21) + 1;
  std::atomic<std::uintptr_t>& known = readable[range % readable.size()];
  if (known.load(std::memory_order_relaxed) == range) return true;
  char byte = 0;
  const iovec to{&byte, 1};
  const iovec from{const_cast<void*>(data), 1};
  // If the system call itself is denied, as under seccomp, the memory is assumed readable.
  if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT) return false;
  known.store(range, std::memory_order_relaxed);
  return true;
}

void check_buffer(const ConstBuffer& buffer, std::string_view role) {
  check_dtype(buffer.dtype);
  const auto fail = [&](const std::string& fault) { reject(std::string(role) + " " + fault); };
  if (buffer.memory != Memory::host && buffer.memory != Memory::device) {
    fail("has no valid kind of memory");
  }
  if (buffer.count > kMaxCount) {
    fail("has an impossible count, " + std::to_string(buffer.count) + "; was it negative?");
  }
  if (buffer.count == 0) return;
  if (buffer.data == nullptr) fail("is null, but its count is " + std::to_string(buffer.count));
  if ((address(buffer.data) & (width(buffer.dtype) - 1)) != 0) {
    fail("is not aligned to the " + std::to_string(width(buffer.dtype)) + " bytes of " +
         name(buffer.dtype));
  }
  if (buffer.memory == Memory::host && !host_can_read(buffer.data)) {
    fail("is passed as host memory, but the host cannot read it; on a GPU it needs Memory::device");
  }
}

void check_conversion(const ConstBuffer& input, const Buffer& output) {
  if (input.memory != output.memory && input.count != 0 && output.count != 0)
    reject("input and output are in different kinds of memory");
  if (!is_integer(input.dtype) && !is_integer(output.dtype)) return;
  if (input.dtype != output.dtype) {
    reject("cannot convert " + name(input.dtype) + " to " + name(output.dtype) +
           ": integers keep their type");
  }
  if (!is_one(input.multiplier)) {
    reject(name(input.dtype) + " inputs take no multiplier");
  }
}

void check_floats(const ConstBuffer& buffer, std::string_view role, Place& place) {
  check_buffer(buffer, role);
  check_buffer(multiplier_buffer(buffer.multiplier, buffer.memory), "multiplier");
  check_float_type(buffer.dtype, role);
  place.add(buffer, role);
}

void check_pair(const ConstBuffer& input, const Buffer& output, Place& place) {
  check_buffer(input, "input");
  check_buffer(output, "output");
  check_conversion(input, output);
  check_multiplier(input, output);

  if (input.count != output.count) {
    reject("input has " + std::to_string(input.count) + " elements, but output has " +
           std::to_string(output.count));
  }
  const bool in_place = input.data == output.data && width(input.dtype) == width(output.dtype);
  if (!in_place && overlap(input, output)) reject("input and output partly overlap");
  place.add(input, "input");
  place.add(output, "output");
}

void check_pairs(ConstBufferList inputs, BufferList outputs, Place& place) {
  check_same_length(inputs, outputs);
  thread_local Extents extents;  // Kept, so that a call does not allocate.
  extents.clear();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    about_buffer(i, [&] {
      check_pair(inputs[i], outputs[i], place);
      check_float_type(inputs[i].dtype, "input");
    });
    extents.add_pair(inputs[i], outputs[i], i);
  }
  extents.check_apart();
}

void check_same_length(ConstBufferList inputs, BufferList outputs) {
  if (inputs.size() == outputs.size()) return;
  reject("there are " + std::to_string(inputs.size()) + " inputs, but " +
         std::to_string(outputs.size()) + " outputs");
}

Memory memory_of(ConstBufferList inputs, BufferList outputs) {
  for (const Buffer& output : outputs) {
    if (output.count != 0) return output.memory;
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].count != 0) return inputs[i].memory;
  }
  return outputs.empty() ? Memory::host : outputs[0].memory;
}

bool overlap(const ConstBuffer& a, const ConstBuffer& b) {
  return a.count != 0 && b.count != 0 &&
         address(a.data) < address(b.data) + b.count * width(b.dtype) &&
         address(b.data) < address(a.data) + a.count * width(a.dtype);
}

ConstBuffer multiplier_buffer(const Multiplier& multiplier, Memory memory) {
  return {multiplier.pointer(), multiplier.pointer() != nullptr ? 1U : 0U, DType::fp32, memory};
}

void check_multiplier(const ConstBuffer& input, const Buffer& output) {
  if (input.multiplier.pointer() == nullptr) return;
  const ConstBuffer factor = multiplier_buffer(input.multiplier, input.memory);
  check_buffer(factor, "multiplier");
  if (overlap(factor, output)) {
    reject("the multiplier lies in the output, which the call overwrites; pass a copy of it");
  }
}

float reduction_factor(Op op, double scale, std::size_t n) {
  if (op != Op::sum) to_string(op);  // It refuses a number that has no name.
  if (op != Op::mean && scale == 1) return 1;
  if (op == Op::max || op == Op::min) {
    reject(std::string(to_string(op)) + " needs scale 1, not " + number_text(scale));
  }
  const StandardFloatMode mode;
  const double divisor = op == Op::mean ? static_cast<double>(n) : 1;
  const float factor =
      StandardFloatMode::settled(static_cast<float>(StandardFloatMode::settled(scale) / divisor));
  if (!std::isfinite(factor)) reject("scale " + number_text(scale) + " is not finite in fp32");
  return factor;
}

DType partial_type(DType input, Op op, DType accum, double scale) {
  check_dtype(accum);
  if (is_integer(input)) {
    if (op == Op::mean) reject(name(input) + " has no mean; sum it and divide");
    if (scale != 1) reject(name(input) + " needs scale 1, not " + number_text(scale));
    if (op == Op::sum && accum != DType::fp32 && accum != input) {
      reject(name(input) + " sums in its own type, not in " + name(accum));
    }
    return input;
  }
  if (op == Op::max || op == Op::min) return DType::fp32;
  if (is_integer(accum)) reject(name(input) + " needs a float accumulator, not " + name(accum));
  return accum;
}

}  // namespace mpx::detail
