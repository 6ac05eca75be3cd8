// The C API's communicator and collectives. mpx.h has the rules for all calls.
#ifndef MPX_MPX_COMM_H
#define MPX_MPX_COMM_H

#include "mpx/mpx_types.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// A reduction operation. Max and min propagate NaN, and order -0 below +0.
typedef int32_t mpx_op_t;
enum { MPX_OP_SUM = 0, MPX_OP_MEAN = 1, MPX_OP_MAX = 2, MPX_OP_MIN = 3 };

/// The format in which values are sent between hosts, or between ranks if there is one host. All
/// but MPX_WIRE_EXACT are lossy, and support only float types, and not max or min.
typedef int32_t mpx_wire_t;
enum {
  MPX_WIRE_EXACT = 0,
  MPX_WIRE_BF16 = 1,
  MPX_WIRE_FP16 = 2,
  MPX_WIRE_MXFP8 = 3,
  MPX_WIRE_FP8 = 4,
  MPX_WIRE_INT8 = 5
};

/// How data moves. On the exact wire, every algorithm gives the same bits.
typedef int32_t mpx_algorithm_t;
enum {
  MPX_ALGORITHM_AUTOMATIC = 0,
  MPX_ALGORITHM_SHM = 1,
  MPX_ALGORITHM_DOUBLING = 2,
  MPX_ALGORITHM_DIRECT = 3,
  MPX_ALGORITHM_TWO_LEVEL = 4,
  MPX_ALGORITHM_PEER = 5
};

/// Whether large calls on the exact wire are compressed between hosts. The compression is lossless.
typedef int64_t mpx_compress_t;
enum {
  MPX_COMPRESS_DEFAULT = 0,  ///< Use `MPX_COMPRESS`, or else automatic. MPX_UNSET does too.
  MPX_COMPRESS_AUTOMATIC = 1,
  MPX_COMPRESS_ON = 2,
  MPX_COMPRESS_OFF = 3
};

typedef int32_t mpx_device_type_t;
enum { MPX_DEVICE_CPU = 0, MPX_DEVICE_CUDA = 1 };

MPX_API mpx_error_t mpx_parse_op(const char* name, mpx_op_t* op);
MPX_API mpx_error_t mpx_parse_wire(const char* name, mpx_wire_t* wire);
MPX_API mpx_error_t mpx_parse_algorithm(const char* name, mpx_algorithm_t* algorithm);
/// Parses a device's name, such as "cpu", "cuda" or "cuda:1". With no number, the index is
/// MPX_UNSET.
MPX_API mpx_error_t mpx_parse_device(const char* name, mpx_device_type_t* type, int32_t* index);
MPX_API const char* mpx_op_name(mpx_op_t op);
MPX_API const char* mpx_wire_name(mpx_wire_t wire);
MPX_API const char* mpx_algorithm_name(mpx_algorithm_t algorithm);

/// A group of ranks. A scaler or an optimizer keeps its communicator alive.
typedef struct mpx_comm* mpx_comm_t;

/// Options for creating a communicator. A field that names an environment variable is read from it
/// if the field is MPX_UNSET. All ranks must agree on every field except `timeout`, `device_index`,
/// `warn_after` and `history_dir`.
typedef struct mpx_comm_options {
  size_t struct_size;
  double timeout;             ///< `MPX_TIMEOUT`. The limit of one wait in seconds; 600 by default.
  int64_t ranks_per_host;     ///< `MPX_RANKS_PER_HOST`. The ranks per simulated host.
  mpx_algorithm_t algorithm;  ///< `MPX_ALGORITHM`.
  int32_t check_arguments;    ///< `MPX_CHECK_ARGUMENTS`. With 0, GPU calls skip the cross-check.
  mpx_device_type_t device_type;  ///< With CUDA it takes device buffers too.
  int32_t device_index;  ///< With MPX_UNSET, the current GPU, or else that of the local rank.
  mpx_compress_t compress;
  /// The seconds after which a wait is reported. With 0 or MPX_UNSET, `MPX_WARN_AFTER`, or else 60.
  double warn_after;
  const char* history_dir;  ///< Where to dump the call history. With NULL, `MPX_HISTORY_DIR`.
} mpx_comm_options_t;
#define MPX_COMM_OPTIONS_INIT                                                               \
  {                                                                                         \
    sizeof(mpx_comm_options_t), MPX_UNSET, MPX_UNSET, MPX_UNSET, MPX_UNSET, MPX_DEVICE_CPU, \
        MPX_UNSET, MPX_COMPRESS_DEFAULT, 0, NULL                                            \
  }

/// One message that a transport sends or receives. Unlike the other structs, it has no
/// `struct_size` and will never grow.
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
  void* context;  ///< Passed to each callback.
  int32_t rank;
  int32_t size;
  /// Starts transfers that must be able to advance together, without blocking. It sets `*batch` to
  /// an identifier of its choice. Several batches may be open. The arrays are valid only during the
  /// call.
  mpx_error_t (*post)(void* context, const mpx_message_t* sends, size_t send_count,
                      const mpx_message_t* receives, size_t receive_count, uint64_t* batch);
  /// Waits for a batch and closes it. If `seconds` pass first, it sets `late[peer]` to 1 for the
  /// peers that it is still waiting for, and returns MPX_ERROR_TIMEOUT. Any other error is a fault.
  mpx_error_t (*wait)(void* context, uint64_t batch, double seconds, uint8_t* late);
  /// Abandons every open batch, without blocking. Only `destroy` is called afterwards. Unless it
  /// returns MPX_SUCCESS, their memory may still be accessed, and mpx never frees it.
  mpx_error_t (*abort)(void* context);
  /// Advances the program's other messages. mpx calls it periodically during a long wait in shared
  /// memory.
  void (*progress)(void* context);
  /// Explains the fault that `post` or `wait` has just returned.
  const char* (*last_error)(void* context);
  /// Frees the transport. mpx calls it once, when it is done with the transport or when
  /// mpx_comm_create() fails, unless it could not read this struct.
  void (*destroy)(void* context);
  /// This rank's host name, or NULL for the machine's. Ranks with the same name try to share
  /// memory.
  const char* host;
  /// Whether a background thread of mpx may call the transport while the program's threads run. If
  /// not, asynchronous calls finish before they return.
  int64_t works_in_background;
} mpx_transport_t;
#define MPX_TRANSPORT_INIT \
  { sizeof(mpx_transport_t), NULL, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1 }

/// Creates a communicator on a custom transport. Collective. A rank whose transport is invalid
/// cannot tell the others, which time out.
MPX_API mpx_error_t mpx_comm_create(const mpx_transport_t* transport,
                                    const mpx_comm_options_t* options, mpx_comm_t* comm);

/// A listening socket from which one rank creates a communicator over TCP, without MPI. Each rank
/// creates one, the program exchanges their addresses, and each rank calls mpx_tcp_connect().
typedef struct mpx_tcp_endpoint* mpx_tcp_endpoint_t;
enum { MPX_TCP_ADDRESS_BYTES = 128 };  ///< Enough for any address and its terminator.

/// Creates an endpoint that listens on a network interface. Not collective. With NULL, the
/// interface comes from `MPX_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`, or else from the machine's
/// host name.
MPX_API mpx_error_t mpx_tcp_listen(const char* interface_name, mpx_tcp_endpoint_t* endpoint);
/// Gets the address to give to the other ranks, valid for the endpoint's lifetime. It contains the
/// key that admits a connection, so only the job should be able to read it.
MPX_API mpx_error_t mpx_tcp_address(mpx_tcp_endpoint_t endpoint, const char** address);
/// Connects to the other ranks and creates a communicator. Collective. Call it once per endpoint,
/// with the addresses of all ranks in rank order.
MPX_API mpx_error_t mpx_tcp_connect(mpx_tcp_endpoint_t endpoint, const char* const* addresses,
                                    size_t length, const mpx_comm_options_t* options,
                                    mpx_comm_t* comm);
/// Destroys an endpoint. Its communicator stays usable.
MPX_API void mpx_tcp_destroy(mpx_tcp_endpoint_t endpoint);

/// Destroys a communicator's handle. Whichever is destroyed last, the handle or a scaler or an
/// optimizer that uses it, waits for the asynchronous calls and for the device.
MPX_API void mpx_comm_destroy(mpx_comm_t comm);

MPX_API mpx_error_t mpx_comm_rank(mpx_comm_t comm, int* rank);
MPX_API mpx_error_t mpx_comm_size(mpx_comm_t comm, int* size);
/// Gets the name of a rank's host, valid for the handle's lifetime.
MPX_API mpx_error_t mpx_comm_host(mpx_comm_t comm, int rank, const char** name);

typedef struct mpx_comm_info {
  size_t struct_size;
  double timeout;
  uint64_t scratch_bytes;     ///< This rank's scratch memory, for messages of any size.
  mpx_algorithm_t algorithm;  ///< The forced one, else shm if all share memory, else automatic.
  mpx_device_type_t device_type;
  int64_t device_index;  ///< MPX_UNSET with no GPU.
} mpx_comm_info_t;
#define MPX_COMM_INFO_INIT \
  { sizeof(mpx_comm_info_t), 0, 0, 0, 0, 0 }
MPX_API mpx_error_t mpx_comm_get_info(mpx_comm_t comm, mpx_comm_info_t* info);

/// This rank's calls and traffic since set-up, including mpx's headers. The counters only grow.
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
/// Reads this rank's counters, which include a wait in progress. Any thread may call it, even
/// during a collective, and it never blocks.
MPX_API mpx_error_t mpx_comm_get_counters(mpx_comm_t comm, mpx_counters_t* counters);
/// Waits for all asynchronous calls on host memory. Their errors are reported by their results.
MPX_API mpx_error_t mpx_comm_drain(mpx_comm_t comm);

/// Makes the collective that the other ranks are calling fail on all ranks, with this reason. Call
/// it instead of that collective.
MPX_API mpx_error_t mpx_comm_refuse(mpx_comm_t comm, const char* reason);

// Each call whose options name a status adds its own flag to it, so that one covers all the buckets
// of a step. Unlike a result, it also serves a call that a CUDA graph captures.

/// Creates a status, and allocates its flag on the device of `comm`. Not collective. `comm` may be
/// NULL.
MPX_API mpx_error_t mpx_status_create(mpx_comm_t comm, mpx_status_t* status);
/// Waits for the calls since the last reset, and reports whether any found inf or NaN. It returns
/// the error of a call that failed.
MPX_API mpx_error_t mpx_status_found_inf(mpx_status_t status, int* found_inf);
MPX_API mpx_error_t mpx_status_reset(mpx_status_t status, void* stream);
MPX_API void mpx_status_destroy(mpx_status_t status);

/// The rounding errors of a lossy wire, which are added back in the next step. Use one for each
/// recurring call or optimizer. A call that raises found_inf leaves it unchanged.
typedef struct mpx_feedback* mpx_feedback_t;

/// Creates error feedback. Not collective. With `state_bytes` 0, its first call sets its size and
/// its kind of memory. Otherwise it has room for a saved state, on the device of `comm`, or on the
/// host if that is NULL.
MPX_API mpx_error_t mpx_feedback_create(mpx_comm_t comm, size_t state_bytes,
                                        mpx_feedback_t* feedback);
/// Restores the residuals to their values before the latest call. Use it when a step is skipped
/// although that call found no inf or NaN. A scaler or an optimizer does this, and sets the loss
/// scale, for you.
MPX_API mpx_error_t mpx_feedback_undo(mpx_feedback_t feedback, void* stream);
/// Sets the loss scale that the outputs of later calls carry, for calls that do not unscale.
MPX_API mpx_error_t mpx_feedback_set_loss_scale(mpx_feedback_t feedback, double loss_scale);
/// Gets a view of this rank's state, to save or overwrite between calls. Checkpoint it as a named
/// buffer with `per_rank`.
MPX_API mpx_error_t mpx_feedback_get_state(mpx_feedback_t feedback, mpx_buffer_t* state);
MPX_API void mpx_feedback_destroy(mpx_feedback_t feedback);

// The collectives. A call's buffers are all on the host or all on the device. In a list, input i
// goes with output i, and the pairs may differ in length and dtype. No output may overlap another
// buffer of the call, except in the in-place form that each call states, between types of one
// width.
//
// `stream`, `status`, `feedback` and `async` may differ between ranks. All ranks must agree on the
// other options, and on whether there is feedback.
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
  /// For reduce_scatter: the number of elements that each rank gets. With several buffers, list all
  /// ranks' counts for the first, then for the second, and so on. NULL means equal slices.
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

/// Reduces all ranks' inputs and gives every rank the result. In place: the output's data is the
/// input's.
MPX_API mpx_error_t mpx_allreduce(mpx_comm_t comm, const mpx_buffer_t* input,
                                  const mpx_buffer_t* output, const mpx_reduce_options_t* options,
                                  mpx_result_t* result);
MPX_API mpx_error_t mpx_allreduce_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                                       const mpx_buffer_t* outputs, size_t length,
                                       const mpx_reduce_options_t* options, mpx_result_t* result);

/// Reduces all ranks' inputs and gives rank r slice r of the result. The found-inf flag covers all
/// slices. In place: the output is this rank's slice of the input.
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

/// Gathers rank r's input into slice r of every rank's output. With equal dtypes the bits are
/// copied, and otherwise each value is rounded once. In place: the input is this rank's slice of
/// the output.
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

/// Copies the root's input to every rank's output, converting as mpx_allgather() does. On other
/// ranks the input only gives the count and the dtype, and its data may be NULL. In place: the
/// output's data is the input's.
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

/// Waits until every rank has called it. With a GPU, it is also a barrier for the ranks' streams.
MPX_API mpx_error_t mpx_barrier(mpx_comm_t comm, const mpx_barrier_options_t* options,
                                mpx_result_t* result);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
