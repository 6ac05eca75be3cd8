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
  peer = 5,       ///< On GPUs, peer kernels within each host, or else set-up fails. On the host, as
                  ///< `automatic`.
};

/// The form in which values cross between hosts. On one host, or where `direct` or `doubling` is
/// forced, each rank counts as a host. A lossy wire takes floats, and no max or min. It encodes a
/// value at most twice, and all ranks end with the same bits, which depend on the layout of hosts.
enum class Wire : std::uint8_t {
  exact = 0,  ///< Nothing is lost on the way.
  bf16 = 1,
  fp16 = 2,
  mxfp8 = 3,  ///< e4m3fn, with a power of two as the scale of each 32 elements.
  fp8 = 4,    ///< e4m3fn, with the fp32 amax of each 128 elements.
  int8 = 5,   ///< Likewise, with codes from -127 to 127.
};

/// Whether large calls on the exact wire are packed between hosts. It loses no bit, and is for host
/// memory.
enum class Compress : std::uint8_t {
  automatic = 0,  ///< Where that has proved faster, in a trial on the program's own calls.
  on = 1,
  off = 2,
};

MPX_EXPORT std::span<const Wire> all_wires();
MPX_EXPORT std::string_view to_string(Algorithm algorithm);
MPX_EXPORT std::string_view to_string(Wire wire);
MPX_EXPORT std::string_view to_string(Compress compress);

/// These throw an Error that lists the names. `auto` is the automatic choice.
MPX_EXPORT Algorithm parse_algorithm(std::string_view name);
MPX_EXPORT Wire parse_wire(std::string_view name);
MPX_EXPORT Compress parse_compress(std::string_view name);

/// An optional field that is not set comes from its environment variable, or else has its default.
struct CommOptions {
  /// The longest that any one wait may take. `MPX_TIMEOUT`, in seconds; 10 minutes by default.
  std::optional<std::chrono::duration<double>> timeout = {};
  /// `MPX_ALGORITHM`; automatic by default. It must be the same on all ranks.
  std::optional<Algorithm> algorithm = {};
  /// With `Device::cuda()` the communicator takes device buffers too, and moves them by peer
  /// kernels or NCCL. The device becomes the calling thread's current one. All ranks have a GPU, or
  /// none has.
  Device device = {};
  /// `MPX_CHECK_ARGUMENTS`; on by default. Off, calls on device memory do not compare their
  /// arguments, and so do not wait for the other ranks' hosts. A mistake may then give wrong
  /// results, and an invalid argument fails the communicator. It must be the same on all ranks.
  std::optional<bool> check_arguments = {};
  /// `MPX_RANKS_PER_HOST`. Each machine poses as several hosts, of this many of its ranks in turn.
  /// By default, or with 0, it is one host. It must be the same on all ranks.
  std::optional<int> ranks_per_host = {};
  /// If it is not empty, set-up fails on all ranks for this reason, as with Communicator::refuse().
  std::string refusal = {};
  /// `MPX_COMPRESS`; automatic by default. It must be the same on all ranks.
  std::optional<Compress> compress = {};
  /// `MPX_WARN_AFTER`; a minute by default. A wait that lasts this long is reported as a LongWait.
  std::optional<std::chrono::duration<double>> warn_after = {};
  /// `MPX_HISTORY_DIR`; none by default. A long wait, a failure or a mismatch calls dump_history()
  /// with it.
  std::optional<std::string> history_dir = {};
};

// In the options of a collective, `stream`, `status`, `feedback` and `async` are each rank's own.
// All ranks must agree on the other fields, and on whether there is feedback.

struct ReduceOptions {
  Op op = Op::sum;
  /// Inputs and partial sums are rounded to this type. Max and min ignore it. Integers sum in their
  /// own type, and take that or the default.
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
  /// If set, what a lossy wire rounds away is kept there for the next call.
  ErrorFeedback* feedback = nullptr;
  /// Return at once, and let the call on host memory go on in the background. Its buffers, and its
  /// feedback, must be left alone until its Result or its Status has been waited for.
  bool async = false;
};

struct GatherOptions {
  /// Whether to flag inf and NaN among elements that are only copied. A conversion and a lossy wire
  /// always do.
  bool check_inf = false;
  Wire wire = Wire::exact;
  /// How many elements each rank gives, one buffer's after another's. If it is empty, all ranks
  /// give the same number.
  std::vector<std::size_t> counts = {};
  Stream stream = {};
  Status* status = nullptr;
  ErrorFeedback* feedback = nullptr;
  bool async = false;
};

struct BroadcastOptions {
  /// As in GatherOptions.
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
