// The C API's errors, element types, buffers and results. mpx.h has the rules for all calls.
#ifndef MPX_MPX_TYPES_H
#define MPX_MPX_TYPES_H

#include <stddef.h>
#include <stdint.h>

#define MPX_API __attribute__((visibility("default")))

/// Marks a field as not set, where the field's comment allows it.
#define MPX_UNSET (-1)

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// The code that a call returns. Later releases may add codes.
typedef int32_t mpx_error_t;
enum {
  MPX_SUCCESS = 0,
  MPX_ERROR_INVALID_ARGUMENT = 1,  ///< Some rank's arguments are wrong. The communicator works.
  MPX_ERROR_MISMATCH = 2,          ///< The ranks' arguments disagree. The communicator works.
  MPX_ERROR_TIMEOUT = 3,           ///< A rank was late. The communicator has failed.
  MPX_ERROR_TRANSPORT = 4,         ///< The network had a fault. The communicator has failed.
  MPX_ERROR_ABORTED = 5,           ///< The communicator failed in an earlier call.
  MPX_ERROR_SYSTEM = 6,            ///< The operating system refused a resource.
  MPX_ERROR_DIVERGED = 7,          ///< The loss scaler's limit of skips in a row was reached.
  MPX_ERROR_FILE = 8,              ///< A file is missing, or cannot be read or written.
  MPX_ERROR_FORMAT = 9,            ///< Stored data is damaged, foreign or too new.
  MPX_ERROR_DEVICE = 10            ///< No usable GPU, or a fault in CUDA.
};

/// Returns the message of this thread's latest failure, or "". The thread's next failure overwrites
/// it.
MPX_API const char* mpx_last_error(void);
/// Returns a code's name, such as "success" or "timeout", or "unknown" if it is not a code.
MPX_API const char* mpx_error_name(mpx_error_t code);
/// Returns the version of the loaded library, as "major.minor.patch".
MPX_API const char* mpx_version(void);

typedef int32_t mpx_dtype_t;
enum {
  MPX_DTYPE_FP32 = 0,
  MPX_DTYPE_FP16 = 1,
  MPX_DTYPE_BF16 = 2,
  MPX_DTYPE_E4M3FN = 3,
  MPX_DTYPE_E5M2 = 4,
  MPX_DTYPE_E4M3FNUZ = 5,
  MPX_DTYPE_E4M3B15 = 6,
  MPX_DTYPE_HIF8 = 7,
  MPX_DTYPE_INT32 = 8,
  MPX_DTYPE_UINT8 = 9
};

// Each mpx_parse_ function accepts any letter case and the usual aliases, and its error lists the
// valid names. Each _name function returns a constant string, or NULL for an invalid value.

MPX_API mpx_error_t mpx_parse_dtype(const char* name, mpx_dtype_t* dtype);
MPX_API const char* mpx_dtype_name(mpx_dtype_t dtype);
/// Returns the size of one element in bytes, or 0 for an invalid dtype.
MPX_API size_t mpx_dtype_size(mpx_dtype_t dtype);

/// Where a buffer is. Pinned memory counts as host memory, and managed memory may be passed as
/// either.
typedef int32_t mpx_memory_t;
enum { MPX_MEMORY_HOST = 0, MPX_MEMORY_DEVICE = 1 };

/// A view of `count` elements. An input is never written.
typedef struct mpx_buffer {
  size_t struct_size;
  void* data;  ///< Aligned to the element's size. It may be NULL when `count` is 0.
  size_t count;
  mpx_dtype_t dtype;
  mpx_memory_t memory;
  /// Multiplies each element of an input as it is read, typically by an fp8 gradient's inverse
  /// scale. It is rounded to fp32, and may differ between ranks. It is ignored on an output.
  double multiplier;
  /// If set, it takes the place of `multiplier`, and is read when the call runs. It lies in the
  /// same kind of memory as `data`, and in no output.
  const float* multiplier_pointer;
} mpx_buffer_t;
#define MPX_BUFFER_INIT(data, count, dtype, memory) \
  { sizeof(mpx_buffer_t), (void*)(data), (size_t)(count), (dtype), (memory), 1, NULL }

/// The outcome of one call, which later calls never change. A call gives one only if its `result`
/// argument is not NULL, and the caller then destroys it. A call on host memory has finished when
/// it returns, unless it is asynchronous. A call on device memory has only been queued.
typedef struct mpx_result* mpx_result_t;

/// Reports whether mpx_result_wait() would return at once.
MPX_API mpx_error_t mpx_result_ready(mpx_result_t result, int* ready);
/// Waits for the call to finish, and returns its error if it failed in the background.
MPX_API mpx_error_t mpx_result_wait(mpx_result_t result);
/// Waits for the call, and reports whether an input was inf or NaN or an operation overflowed.
/// After a collective the answer is the same on every rank.
MPX_API mpx_error_t mpx_result_found_inf(mpx_result_t result, int* found_inf);
/// Destroys a result without waiting. The call continues.
MPX_API void mpx_result_destroy(mpx_result_t result);

/// A found-inf flag that several calls share. mpx_comm.h has its functions.
typedef struct mpx_status* mpx_status_t;

/// Options for calls that are not collective.
typedef struct mpx_local_options {
  size_t struct_size;
  void* stream;
  mpx_status_t status;
} mpx_local_options_t;
#define MPX_LOCAL_OPTIONS_INIT \
  { sizeof(mpx_local_options_t), NULL, NULL }

/// Converts `input`, times its multiplier, to the type of `output`, rounding once. Not collective.
/// The buffers must be the same bytes or not overlap.
MPX_API mpx_error_t mpx_convert(const mpx_buffer_t* input, const mpx_buffer_t* output,
                                const mpx_local_options_t* options, mpx_result_t* result);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
