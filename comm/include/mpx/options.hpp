#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/device.hpp"
#include "mpx/error_feedback.hpp"
#include "mpx/export.hpp"
#include "mpx/op.hpp"
#include "mpx/result.hpp"

namespace mpx {

/// How data moves. On the exact wire, every algorithm gives the same bits.
enum class Algorithm : std::uint8_t {
  automatic = 0,  ///< Shared memory on one host, or else one of the others by size and layout.
  shm = 1,        ///< Shared memory. All ranks must be on one host.
  doubling = 2,   ///< Recursive doubling over the transport.
  direct = 3,     ///< Direct exchange over the transport.
  two_level = 4,  ///< The hierarchical algorithm, which sums within each host first, at every size.
  peer = 5,       ///< Peer-to-peer GPU kernels within each host. Set-up fails if they are not
                  ///< available. For host memory it is the same as `automatic`.
};

/// The format in which values are sent between hosts. On one host, or when `direct` or `doubling`
/// is forced, each rank counts as a host. A lossy wire supports only float types, and not max or
/// min. It encodes a value at most twice, and all ranks end with the same bits, which depend on the
/// placement of ranks on hosts.
enum class Wire : std::uint8_t {
  exact = 0,  ///< Lossless.
  bf16 = 1,
  fp16 = 2,
  mxfp8 = 3,  ///< e4m3fn, with a power-of-two scale per 32 elements.
  fp8 = 4,    ///< e4m3fn, with an fp32 amax per 128 elements.
  int8 = 5,   ///< Integers from -127 to 127, with an fp32 amax per 128 elements.
};

/// Whether large calls on the exact wire are compressed between hosts. The compression is lossless,
/// and applies only to host memory.
enum class Compress : std::uint8_t {
  automatic = 0,  ///< Compress if timing the program's own calls shows that it is faster.
  on = 1,
  off = 2,
};

/// Returns every value of Wire.
MPX_EXPORT std::span<const Wire> all_wires();
MPX_EXPORT std::string_view to_string(Algorithm algorithm);
MPX_EXPORT std::string_view to_string(Wire wire);
MPX_EXPORT std::string_view to_string(Compress compress);

/// Parses an algorithm's name, where `auto` means `automatic`. For an unknown name, each parser
/// throws an Error that lists the valid ones.
MPX_EXPORT Algorithm parse_algorithm(std::string_view name);
/// Parses a wire's name.
MPX_EXPORT Wire parse_wire(std::string_view name);
/// Parses `auto`, `on` or `off`.
MPX_EXPORT Compress parse_compress(std::string_view name);

/// Options for creating a communicator. An optional field that is not set comes from its
/// environment variable, or else has its default.
struct CommOptions {
  /// The longest that any one wait may take. `MPX_TIMEOUT`, in seconds; 10 minutes by default.
  std::optional<std::chrono::duration<double>> timeout = {};
  /// Forces an algorithm. `MPX_ALGORITHM`; automatic by default. It must be the same on all ranks.
  std::optional<Algorithm> algorithm = {};
  /// The GPU to use, if any. With `Device::cuda()` the communicator also takes device buffers, and
  /// moves them with peer kernels or NCCL. The GPU becomes the calling thread's current device.
  /// Either all ranks have a GPU or none has.
  Device device = {};
  /// Whether calls on device memory compare their arguments across ranks. `MPX_CHECK_ARGUMENTS`; on
  /// by default. When it is off, they do not wait for the other ranks' CPUs, but a mistake may give
  /// wrong results, and an invalid argument fails the communicator. It must be the same on all
  /// ranks.
  std::optional<bool> check_arguments = {};
  /// Splits each machine into simulated hosts of this many consecutive ranks. `MPX_RANKS_PER_HOST`.
  /// By default, or with 0, each machine is one host. It must be the same on all ranks.
  std::optional<int> ranks_per_host = {};
  /// If not empty, makes set-up fail on all ranks with this reason, as Communicator::refuse() does
  /// for a collective.
  std::string refusal = {};
  /// Lossless compression between hosts. `MPX_COMPRESS`; automatic by default. It must be the same
  /// on all ranks.
  std::optional<Compress> compress = {};
  /// The time after which a wait is reported as a LongWait. `MPX_WARN_AFTER`; 1 minute by default.
  std::optional<std::chrono::duration<double>> warn_after = {};
  /// Where dump_history() writes after a long wait, a failure or a mismatch. `MPX_HISTORY_DIR`;
  /// none by default.
  std::optional<std::string> history_dir = {};
};

// In the options of a collective, `stream`, `status`, `feedback` and `async` may differ between
// ranks. All ranks must agree on the other fields, and on whether there is feedback.

/// Options for allreduce and reduce_scatter.
struct ReduceOptions {
  Op op = Op::sum;
  /// The type that inputs and partial sums are rounded to. Max and min ignore it. Integers are
  /// summed in their own type, so for them it must be that type or the default.
  DType accum = DType::fp32;
  /// Multiplies the sum, in fp32, before it is rounded to the output type.
  double scale = 1;
  Wire wire = Wire::exact;
  /// For reduce_scatter: the number of elements that each rank gets. With several buffers, list
  /// all ranks' counts for the first, then for the second, and so on. Empty means equal slices.
  std::vector<std::size_t> counts = {};
  Stream stream = {};
  /// If set, the call's found-inf flag is ORed into it.
  Status* status = nullptr;
  /// If set, it keeps a lossy wire's rounding errors for the next call.
  ErrorFeedback* feedback = nullptr;
  /// Whether a call on host memory returns at once and runs in the background. Do not touch its
  /// buffers or its feedback until you have waited for its Result or its Status.
  bool async = false;
};

/// Options for allgather. Fields without a comment are as in ReduceOptions.
struct GatherOptions {
  /// Whether to flag inf and NaN among elements that are only copied. A conversion and a lossy wire
  /// always do.
  bool check_inf = false;
  Wire wire = Wire::exact;
  /// The number of elements that each rank contributes, listed as in ReduceOptions::counts.
  std::vector<std::size_t> counts = {};
  Stream stream = {};
  Status* status = nullptr;
  ErrorFeedback* feedback = nullptr;
  bool async = false;
};

/// Options for broadcast. The fields are as in GatherOptions.
struct BroadcastOptions {
  bool check_inf = false;
  Stream stream = {};
  Status* status = nullptr;
  bool async = false;
};

struct CompareOptions {
  Stream stream = {};
};

struct BarrierOptions {
  Stream stream = {};
};

}  // namespace mpx
