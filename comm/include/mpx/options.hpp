#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/device.hpp"
#include "mpx/export.hpp"
#include "mpx/op.hpp"
#include "mpx/result.hpp"

namespace mpx {

/// How data moves. Every algorithm gives the same bits.
enum class Algorithm : std::uint8_t {
  automatic = 0,  ///< Shared memory on one host, or else one of the others by message size.
  shm = 1,        ///< Shared memory. All ranks must be on one host.
  doubling = 2,   ///< Recursive doubling over the transport.
  direct = 3,     ///< Direct exchange over the transport.
};

/// The form in which values travel.
enum class Wire : std::uint8_t {
  exact = 0,  ///< Nothing is lost on the way.
};

MPX_EXPORT std::string_view to_string(Algorithm algorithm);
MPX_EXPORT std::string_view to_string(Wire wire);

/// These throw an Error that lists the names. `auto` is the automatic choice.
MPX_EXPORT Algorithm parse_algorithm(std::string_view name);
MPX_EXPORT Wire parse_wire(std::string_view name);

/// An optional field that is not set comes from its environment variable, or else has its default.
struct CommOptions {
  /// The longest that any one wait may take. `MPX_TIMEOUT`, in seconds; 10 minutes by default.
  std::optional<std::chrono::duration<double>> timeout = {};
  /// `MPX_ALGORITHM`; automatic by default. It must be the same on all ranks.
  std::optional<Algorithm> algorithm = {};
  /// With `Device::cuda()` the communicator takes device buffers too, and moves them over NCCL. The
  /// device becomes the calling thread's current one. All ranks have a GPU, or none has.
  Device device = {};
  /// `MPX_CHECK_ARGUMENTS`; on by default. Off, calls on device memory do not compare their
  /// arguments, and so do not wait for the other ranks' hosts. A mistake may then give wrong
  /// results, and an invalid argument fails the communicator. It must be the same on all ranks.
  std::optional<bool> check_arguments = {};
};

// In the options of a collective, `stream` and `status` are each rank's own. All ranks must agree
// on the other fields.

struct ReduceOptions {
  Op op = Op::sum;
  /// Inputs and partial sums are rounded to this type. Integers, max and min ignore the default.
  DType accum = DType::fp32;
  /// Multiplies the sum, in fp32, before it is rounded to the output type.
  double scale = 1;
  Wire wire = Wire::exact;
  /// For reduce_scatter: how many elements each rank gets, one buffer's after another's. If it is
  /// empty, all ranks get the same number.
  std::vector<std::size_t> counts = {};
  Stream stream = {};
  /// If set, the call's flag is added to it.
  Status* status = nullptr;
};

struct GatherOptions {
  /// Whether to flag inf and NaN among elements that are only copied. A conversion always does.
  bool check_inf = false;
  Wire wire = Wire::exact;
  /// How many elements each rank gives, one buffer's after another's. If it is empty, all ranks
  /// give the same number.
  std::vector<std::size_t> counts = {};
  Stream stream = {};
  Status* status = nullptr;
};

struct BroadcastOptions {
  /// As in GatherOptions.
  bool check_inf = false;
  Stream stream = {};
  Status* status = nullptr;
};

struct BarrierOptions {
  Stream stream = {};
};

}  // namespace mpx
