// The C API's communicator and collectives. mpx.h has the rules for all calls.
#ifndef MPX_MPX_COMM_H
#define MPX_MPX_COMM_H

#include "mpx/mpx_types.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// Max and min propagate NaN, and order -0 below +0.
typedef int32_t mpx_op_t;
enum { MPX_OP_SUM = 0, MPX_OP_MEAN = 1, MPX_OP_MAX = 2, MPX_OP_MIN = 3 };

/// The form in which values cross between hosts, or between ranks if there is one host. All but
/// the first lose bits, and take floats alone, with no max or min.
typedef int32_t mpx_wire_t;
enum {
  MPX_WIRE_EXACT = 0,
  MPX_WIRE_BF16 = 1,
  MPX_WIRE_FP16 = 2,
  MPX_WIRE_MXFP8 = 3,
  MPX_WIRE_FP8 = 4,
  MPX_WIRE_INT8 = 5
};

/// On the exact wire, every algorithm gives the same bits.
typedef int32_t mpx_algorithm_t;
enum {
  MPX_ALGORITHM_AUTOMATIC = 0,
  MPX_ALGORITHM_SHM = 1,
  MPX_ALGORITHM_DOUBLING = 2,
  MPX_ALGORITHM_DIRECT = 3,
  MPX_ALGORITHM_TWO_LEVEL = 4,
  MPX_ALGORITHM_PEER = 5
};

/// Whether large calls on the exact wire are packed between hosts, which loses no bit.
typedef int64_t mpx_compress_t;
enum {
  MPX_COMPRESS_DEFAULT = 0,  ///< As `MPX_COMPRESS` says, or else automatic. So is MPX_UNSET.
  MPX_COMPRESS_AUTOMATIC = 1,
  MPX_COMPRESS_ON = 2,
  MPX_COMPRESS_OFF = 3
};

typedef int32_t mpx_device_type_t;
enum { MPX_DEVICE_CPU = 0, MPX_DEVICE_CUDA = 1 };

MPX_API mpx_error_t mpx_parse_op(const char* name, mpx_op_t* op);
MPX_API mpx_error_t mpx_parse_wire(const char* name, mpx_wire_t* wire);
MPX_API mpx_error_t mpx_parse_algorithm(const char* name, mpx_algorithm_t* algorithm);
/// Reads "cpu", "cuda" or such as "cuda:1". With no number, the index is MPX_UNSET.
MPX_API mpx_error_t mpx_parse_device(const char* name, mpx_device_type_t* type, int32_t* index);
MPX_API const char* mpx_op_name(mpx_op_t op);
MPX_API const char* mpx_wire_name(mpx_wire_t wire);
MPX_API const char* mpx_algorithm_name(mpx_algorithm_t algorithm);

/// A group of ranks. A scaler or an optimizer keeps its communicator alive.
typedef struct mpx_comm* mpx_comm_t;

/// A field that names an environment variable comes from it while it is MPX_UNSET. All ranks must
/// agree on all but `timeout`, `device_index` and the last two.
typedef struct mpx_comm_options {
  size_t struct_size;
  double timeout;             ///< `MPX_TIMEOUT`. The seconds that one wait may take, or else 600.
  int64_t ranks_per_host;     ///< `MPX_RANKS_PER_HOST`. A machine poses as hosts of this many.
  mpx_algorithm_t algorithm;  ///< `MPX_ALGORITHM`.
  int32_t check_arguments;    ///< `MPX_CHECK_ARGUMENTS`. With 0, device calls compare nothing.
  mpx_device_type_t device_type;  ///< With CUDA it takes device buffers too.
  int32_t device_index;  ///< With MPX_UNSET, the current GPU, or else that of the local rank.
  mpx_compress_t compress;
  double warn_after;  ///< `MPX_WARN_AFTER`, also while it is 0. The seconds of a long wait, or
                      ///< else 60.
  const char* history_dir;  ///< `MPX_HISTORY_DIR`, while it is NULL.
} mpx_comm_options_t;
#define MPX_COMM_OPTIONS_INIT                                                               \
  {                                                                                         \
    sizeof(mpx_comm_options_t), MPX_UNSET, MPX_UNSET, MPX_UNSET, MPX_UNSET, MPX_DEVICE_CPU, \
        MPX_UNSET, MPX_COMPRESS_DEFAULT, 0, NULL                                            \
  }

/// What a transport sends or receives. This struct alone has no size, and will never grow.
typedef struct mpx_message {
  void* data;
  size_t bytes;
  int64_t peer;
} mpx_message_t;

/// Callbacks that move bytes of host memory, for running mpx over a network library of your own.
///
/// Both ends know the size of each message, which is never 0 and is under 2 GiB. Messages between
/// two ranks match in the order they were posted, and no rank sends to itself. Only memory that
/// mpx owns is passed. One thread calls at a time. Only `post` and `wait` are required.
typedef struct mpx_transport {
  size_t struct_size;
  void* context;  ///< Is passed to each callback.
  int32_t rank;
  int32_t size;
  /// Starts transfers that must be able to advance together, and does not block. `*batch` is its
  /// own name for them. Several batches may be open. The two arrays last only for the call.
  mpx_error_t (*post)(void* context, const mpx_message_t* sends, size_t send_count,
                      const mpx_message_t* receives, size_t receive_count, uint64_t* batch);
  /// Waits for a batch and closes it. Should `seconds` pass first, it sets `late[peer]` to 1 for
  /// the peers that it still waits for, and returns MPX_ERROR_TIMEOUT. Any other error is a fault.
  mpx_error_t (*wait)(void* context, uint64_t batch, double seconds, uint8_t* late);
  /// Gives up on every open batch, without blocking. Only `destroy` is called afterwards. Unless it
  /// returns MPX_SUCCESS, their memory may still be touched, and mpx never frees it.
  mpx_error_t (*abort)(void* context);
  /// Called now and then during a long wait in shared memory.
  void (*progress)(void* context);
  /// Explains the fault that `post` or `wait` has just returned.
  const char* (*last_error)(void* context);
  /// Called once, when mpx is done with the transport. That includes a failed mpx_comm_create(),
  /// unless it could not read this struct.
  void (*destroy)(void* context);
  /// Ranks whose hosts have one name try to share memory. NULL is the machine's host name.
  const char* host;
  /// Whether a thread of mpx's may call it while the program's threads go on. If not, asynchronous
  /// calls finish before they return.
  int64_t works_in_background;
} mpx_transport_t;
#define MPX_TRANSPORT_INIT \
  { sizeof(mpx_transport_t), NULL, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1 }

/// Collective. A rank whose transport is invalid cannot tell the others, which time out.
MPX_API mpx_error_t mpx_comm_create(const mpx_transport_t* transport,
                                    const mpx_comm_options_t* options, mpx_comm_t* comm);

/// Where one rank of one communicator listens, for a program that has no MPI. Each rank makes one,
/// the program gives every rank the addresses of all, and each calls mpx_tcp_connect().
typedef struct mpx_tcp_endpoint* mpx_tcp_endpoint_t;
enum { MPX_TCP_ADDRESS_BYTES = 128 };  ///< Room for any address, with its zero.

/// Not collective. With NULL, the interface is that of `MPX_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`,
/// or else that of the machine's host name.
MPX_API mpx_error_t mpx_tcp_listen(const char* interface_name, mpx_tcp_endpoint_t* endpoint);
/// It lasts as long as the endpoint. It holds the key that lets a rank in, so keep it in the job.
MPX_API mpx_error_t mpx_tcp_address(mpx_tcp_endpoint_t endpoint, const char** address);
/// Collective, and once for each endpoint. `addresses` has those of all ranks, in rank order.
MPX_API mpx_error_t mpx_tcp_connect(mpx_tcp_endpoint_t endpoint, const char* const* addresses,
                                    size_t length, const mpx_comm_options_t* options,
                                    mpx_comm_t* comm);
/// A communicator outlives its endpoint.
MPX_API void mpx_tcp_destroy(mpx_tcp_endpoint_t endpoint);

/// The last user of a communicator waits for its asynchronous calls and for the device.
MPX_API void mpx_comm_destroy(mpx_comm_t comm);

MPX_API mpx_error_t mpx_comm_rank(mpx_comm_t comm, int* rank);
MPX_API mpx_error_t mpx_comm_size(mpx_comm_t comm, int* size);
/// The name lasts as long as the handle.
MPX_API mpx_error_t mpx_comm_host(mpx_comm_t comm, int rank, const char** name);

typedef struct mpx_comm_info {
  size_t struct_size;
  double timeout;
  uint64_t scratch_bytes;     ///< What this rank has set aside, for messages of any size.
  mpx_algorithm_t algorithm;  ///< The forced one. Else shm if all share memory, or automatic.
  mpx_device_type_t device_type;
  int64_t device_index;  ///< MPX_UNSET with no GPU.
} mpx_comm_info_t;
#define MPX_COMM_INFO_INIT \
  { sizeof(mpx_comm_info_t), 0, 0, 0, 0, 0 }
MPX_API mpx_error_t mpx_comm_get_info(mpx_comm_t comm, mpx_comm_info_t* info);

/// What this rank has done and sent since set-up, with mpx's own headers. They only grow.
typedef struct mpx_counters {
  size_t struct_size;
  uint64_t calls;
  uint64_t messages_within_host;
  uint64_t bytes_within_host;
  uint64_t messages_between_hosts;
  uint64_t bytes_between_hosts;
  double seconds_waiting;
} mpx_counters_t;
#define MPX_COUNTERS_INIT \
  { sizeof(mpx_counters_t), 0, 0, 0, 0, 0, 0 }
/// Any thread may call it, also during a call, and it never blocks. It counts a wait that goes on.
MPX_API mpx_error_t mpx_comm_get_counters(mpx_comm_t comm, mpx_counters_t* counters);
/// Waits for the asynchronous calls on host memory, and leaves their errors to their results.
MPX_API mpx_error_t mpx_comm_drain(mpx_comm_t comm);

/// Collective, in place of the call that the other ranks make: it fails on all, for this reason.
MPX_API mpx_error_t mpx_comm_refuse(mpx_comm_t comm, const char* reason);

// Each call whose options name a status adds its own flag to it, so that one covers all the buckets
// of a step. Unlike a result, it also serves a call that a CUDA graph captures.

/// Not collective. Its place on the device of `comm` is set aside now. `comm` may be NULL.
MPX_API mpx_error_t mpx_status_create(mpx_comm_t comm, mpx_status_t* status);
/// Waits for the calls since the last reset, and returns the error of one that failed.
MPX_API mpx_error_t mpx_status_found_inf(mpx_status_t status, int* found_inf);
MPX_API mpx_error_t mpx_status_reset(mpx_status_t status, void* stream);
MPX_API void mpx_status_destroy(mpx_status_t status);

/// What a lossy wire has rounded away, to be added in the next step. It serves one call that
/// recurs, or one optimizer. A call that raises found_inf leaves it as it was.
typedef struct mpx_feedback* mpx_feedback_t;

/// Not collective. With `state_bytes` 0, its first call gives it its size and its memory. Otherwise
/// it has room for a saved state, on the device of `comm`, or on the host if that is NULL.
MPX_API mpx_error_t mpx_feedback_create(mpx_comm_t comm, size_t state_bytes,
                                        mpx_feedback_t* feedback);
/// Takes back the latest call, for a step that is skipped although that call was not flagged.
/// A scaler or an optimizer sees to this and to the loss scale by itself.
MPX_API mpx_error_t mpx_feedback_undo(mpx_feedback_t feedback, void* stream);
/// For calls that do not unscale: the loss scale that their outputs carry from now on.
MPX_API mpx_error_t mpx_feedback_set_loss_scale(mpx_feedback_t feedback, double loss_scale);
/// A view of this rank's bytes, to be saved or overwritten between calls, as a buffer per rank.
MPX_API mpx_error_t mpx_feedback_get_state(mpx_feedback_t feedback, mpx_buffer_t* state);
MPX_API void mpx_feedback_destroy(mpx_feedback_t feedback);

// The collectives. A call's buffers are all on the host or all on the device. In a list, input i
// goes with output i, and the pairs may differ in length and dtype. No output may overlap another
// buffer of the call, except in the in-place form that each call states, between types of one
// width.
//
// `stream`, `status`, `feedback` and `async` are each rank's own. All ranks must agree on the other
// options, and on whether there is feedback.
//
// With `async`, a call on host memory returns at once and goes on in the background, after the
// earlier ones. Its memory and its feedback must be left alone until its result or its status has
// been waited for, which also gives its error. A rank that cannot read its own structs, for a bad
// size, enumerator or pointer, returns that error from the call itself.

typedef struct mpx_reduce_options {
  size_t struct_size;
  mpx_op_t op;
  mpx_dtype_t accum;  ///< Inputs and partial sums are rounded to this type.
  double scale;       ///< Multiplies the sum, in fp32, before it is rounded to the output type.
  mpx_wire_t wire;
  int32_t async;
  /// For reduce_scatter: how many elements each rank gets, one buffer's after another's, so ranks
  /// times buffers numbers. With none, all ranks get the same number.
  const size_t* counts;
  size_t counts_length;
  void* stream;
  mpx_status_t status;
  mpx_feedback_t feedback;
} mpx_reduce_options_t;
#define MPX_REDUCE_OPTIONS_INIT                                                                    \
  {                                                                                                \
    sizeof(mpx_reduce_options_t), MPX_OP_SUM, MPX_DTYPE_FP32, 1, MPX_WIRE_EXACT, 0, NULL, 0, NULL, \
        NULL, NULL                                                                                 \
  }

/// Every rank gets the reduction of all ranks' inputs. In place: the output's data is the input's.
MPX_API mpx_error_t mpx_allreduce(mpx_comm_t comm, const mpx_buffer_t* input,
                                  const mpx_buffer_t* output, const mpx_reduce_options_t* options,
                                  mpx_result_t* result);
MPX_API mpx_error_t mpx_allreduce_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                                       const mpx_buffer_t* outputs, size_t length,
                                       const mpx_reduce_options_t* options, mpx_result_t* result);

/// Rank r gets slice r of the reduction. The flag covers all slices. In place: the output is this
/// rank's slice of the input.
MPX_API mpx_error_t mpx_reduce_scatter(mpx_comm_t comm, const mpx_buffer_t* input,
                                       const mpx_buffer_t* output,
                                       const mpx_reduce_options_t* options, mpx_result_t* result);
MPX_API mpx_error_t mpx_reduce_scatter_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                                            const mpx_buffer_t* outputs, size_t length,
                                            const mpx_reduce_options_t* options,
                                            mpx_result_t* result);

typedef struct mpx_gather_options {
  size_t struct_size;
  /// Whether to flag inf and NaN among elements that are only copied. A conversion always does.
  int64_t check_inf;
  mpx_wire_t wire;
  int32_t async;
  const size_t* counts;  ///< How many elements each rank gives, listed as for reduce_scatter.
  size_t counts_length;
  void* stream;
  mpx_status_t status;
  mpx_feedback_t feedback;
} mpx_gather_options_t;
#define MPX_GATHER_OPTIONS_INIT \
  { sizeof(mpx_gather_options_t), 0, MPX_WIRE_EXACT, 0, NULL, 0, NULL, NULL, NULL }

/// Slice r of every rank's output becomes rank r's input: its bits within one dtype, or else its
/// values, rounded once. In place: the input is this rank's slice of the output.
MPX_API mpx_error_t mpx_allgather(mpx_comm_t comm, const mpx_buffer_t* input,
                                  const mpx_buffer_t* output, const mpx_gather_options_t* options,
                                  mpx_result_t* result);
MPX_API mpx_error_t mpx_allgather_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                                       const mpx_buffer_t* outputs, size_t length,
                                       const mpx_gather_options_t* options, mpx_result_t* result);

typedef struct mpx_broadcast_options {
  size_t struct_size;
  int32_t check_inf;
  int32_t async;
  void* stream;
  mpx_status_t status;
} mpx_broadcast_options_t;
#define MPX_BROADCAST_OPTIONS_INIT \
  { sizeof(mpx_broadcast_options_t), 0, 0, NULL, NULL }

/// Every rank's output becomes the root's input, as in allgather. On other ranks the input gives
/// the count and the dtype, and its data may be NULL. In place: the output's data is the input's.
MPX_API mpx_error_t mpx_broadcast(mpx_comm_t comm, const mpx_buffer_t* input,
                                  const mpx_buffer_t* output, int root,
                                  const mpx_broadcast_options_t* options, mpx_result_t* result);
MPX_API mpx_error_t mpx_broadcast_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                                       const mpx_buffer_t* outputs, size_t length, int root,
                                       const mpx_broadcast_options_t* options,
                                       mpx_result_t* result);

typedef struct mpx_barrier_options {
  size_t struct_size;
  void* stream;
} mpx_barrier_options_t;
#define MPX_BARRIER_OPTIONS_INIT \
  { sizeof(mpx_barrier_options_t), NULL }

/// Returns once every rank has called it. With a GPU, the ranks' streams meet too.
MPX_API mpx_error_t mpx_barrier(mpx_comm_t comm, const mpx_barrier_options_t* options,
                                mpx_result_t* result);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
