// The C API's loss scaler and gradient norms. mpx.h has the rules for all calls.
#ifndef MPX_MPX_SCALER_H
#define MPX_MPX_SCALER_H

#include "mpx/mpx_comm.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

typedef struct mpx_norm_options {
  size_t struct_size;
  double norm_type;  ///< The p of the p-norm: any number above 0, or INFINITY.
  double scale;      ///< Multiplies the norm.
  int64_t sharded;   ///< Whether each rank holds different gradients, not a copy of all.
  /// The indices of buffers to leave out of the norm, because another rank counts their replicas.
  /// They are still clipped.
  const size_t* replicas;
  size_t replicas_length;
  void* stream;
} mpx_norm_options_t;
#define MPX_NORM_OPTIONS_INIT \
  { sizeof(mpx_norm_options_t), 2, 1, 0, NULL, 0, NULL }

/// Computes the norm of all gradients together, the same on all ranks. Collective. `norm` may be
/// NULL.
MPX_API mpx_error_t mpx_grad_norm(mpx_comm_t comm, const mpx_buffer_t* gradients, size_t length,
                                  const mpx_norm_options_t* options, float* norm);
/// Computes the norm and clips the gradients to `max_norm`. Collective. It multiplies them by
/// max_norm / (norm + 1e-6) if that is below 1. A norm that is not finite leaves them unchanged.
/// Multipliers are ignored, as on any output.
MPX_API mpx_error_t mpx_clip_grad_norm(mpx_comm_t comm, const mpx_buffer_t* gradients,
                                       size_t length, double max_norm,
                                       const mpx_norm_options_t* options, float* norm);

/// How the loss scale changes. Every mode detects overflow and skips the step. With MPX_SCALER_OFF
/// the scale is 1.
typedef int32_t mpx_scaler_mode_t;
enum { MPX_SCALER_DYNAMIC = 0, MPX_SCALER_STATIC = 1, MPX_SCALER_OFF = 2 };

MPX_API mpx_error_t mpx_parse_scaler_mode(const char* name, mpx_scaler_mode_t* mode);
MPX_API const char* mpx_scaler_mode_name(mpx_scaler_mode_t mode);

/// A loss scale that is the same on all ranks, and the flag that makes them skip a step together.
/// mpx_adamw_step() does all that a step needs. With an optimizer of your own: allreduce or unscale
/// the gradients, clip them, apply them unless mpx_scaler_found_inf(), and mpx_scaler_update().
typedef struct mpx_scaler* mpx_scaler_t;

typedef struct mpx_scaler_options {
  size_t struct_size;
  int64_t mode;  ///< An mpx_scaler_mode_t.
  double init_scale;
  double growth_factor;
  double backoff_factor;
  int64_t growth_interval;  ///< The scale grows after this many clean steps in a row.
  double min_scale;
  double max_scale;
  int64_t hysteresis;             ///< The overflows since the last growth at which backoff starts.
  int64_t max_consecutive_skips;  ///< Reaching it is MPX_ERROR_DIVERGED. 0 is no limit.
} mpx_scaler_options_t;
#define MPX_SCALER_OPTIONS_INIT \
  { sizeof(mpx_scaler_options_t), MPX_SCALER_DYNAMIC, 65536, 2, 0.5, 2000, 1, 16777216, 1, 0 }

/// Creates a scaler over the ranks of `comm`. Collective. The ranks must agree on the options.
MPX_API mpx_error_t mpx_scaler_create(mpx_comm_t comm, const mpx_scaler_options_t* options,
                                      mpx_scaler_t* scaler);
MPX_API void mpx_scaler_destroy(mpx_scaler_t scaler);

/// Gets the factor to multiply the loss by. It changes only between steps.
MPX_API mpx_error_t mpx_scaler_scale(mpx_scaler_t scaler, float* scale);
/// Gets a pointer to the scale on the device of `comm`, or in host memory if it has no device.
MPX_API mpx_error_t mpx_scaler_scale_on(mpx_scaler_t scaler, mpx_comm_t comm, const float** scale);
MPX_API mpx_error_t mpx_scaler_inverse_scale(mpx_scaler_t scaler, float* inverse_scale);
MPX_API mpx_error_t mpx_scaler_get_options(mpx_scaler_t scaler, mpx_scaler_options_t* options);

/// A scaler's statistics. The recent figures cover the last 100 steps. The norms are from before
/// clipping, and exclude skipped steps.
typedef struct mpx_scaler_stats {
  size_t struct_size;
  double scale;
  int64_t steps;
  int64_t overflows;
  double overflow_rate;
  double recent_overflow_rate;
  int64_t consecutive_skips;
  int64_t growths;
  int32_t last_found_inf;
  int32_t at_floor;  ///< The last step overflowed with the dynamic scale at its floor.
  double mean_grad_norm;
  double largest_grad_norm;
  double recent_mean_grad_norm;
} mpx_scaler_stats_t;
#define MPX_SCALER_STATS_INIT \
  { sizeof(mpx_scaler_stats_t), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 }
MPX_API mpx_error_t mpx_scaler_get_stats(mpx_scaler_t scaler, mpx_scaler_stats_t* stats);

/// Changes the mode, between steps. Collective. While the mode is off, the scaler keeps its scale
/// for later.
MPX_API mpx_error_t mpx_scaler_set_mode(mpx_scaler_t scaler, mpx_scaler_mode_t mode);
/// Returns to the initial scale, and clears the statistics. Collective.
MPX_API mpx_error_t mpx_scaler_reset(mpx_scaler_t scaler);

typedef struct mpx_unscale_options {
  size_t struct_size;
  /// The data-parallel ranks to reduce over, if the scaler spans more ranks than those, as with
  /// pipeline parallelism.
  mpx_comm_t comm;
  mpx_op_t op;  ///< The mean or the sum.
  mpx_dtype_t accum;
  mpx_wire_t wire;
  /// Whether to run in the background, as for a collective. The first call that needs the step's
  /// flag waits, and returns the error if there was one. The step is then skipped.
  int32_t async;
  int32_t keep_scaled;  ///< Reduce and check, but leave the loss scale in the gradients.
  /// Set it if the inputs' memory was an output earlier in this step and now holds new gradients.
  /// Otherwise the call is refused, to prevent unscaling twice.
  int32_t refilled;
  void* stream;
  mpx_feedback_t feedback;
} mpx_unscale_options_t;
#define MPX_UNSCALE_OPTIONS_INIT                                                               \
  {                                                                                            \
    sizeof(mpx_unscale_options_t), NULL, MPX_OP_MEAN, MPX_DTYPE_FP32, MPX_WIRE_EXACT, 0, 0, 0, \
        NULL, NULL                                                                             \
  }

/// Reduces, unscales and checks gradients in one pass. Collective. Its found-inf flag is ORed into
/// the step's. Unscaling into fp16 or fp8 would flush small gradients to zero, and is refused.
MPX_API mpx_error_t mpx_scaler_allreduce(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                                         const mpx_buffer_t* outputs, size_t length,
                                         const mpx_unscale_options_t* options,
                                         mpx_result_t* result);
/// Unscales and checks gradients without reducing them. Collective. If the step has overflowed on
/// any rank, nothing is written.
MPX_API mpx_error_t mpx_scaler_unscale(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                                       const mpx_buffer_t* outputs, size_t length, void* stream,
                                       mpx_result_t* result);

/// Runs mpx_grad_norm() over the scaler's ranks. Collective. The norm enters the statistics, and
/// one that is not finite skips the step.
MPX_API mpx_error_t mpx_scaler_grad_norm(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                                         size_t length, const mpx_norm_options_t* options,
                                         float* norm);
/// Runs mpx_clip_grad_norm() over the scaler's ranks, and records the norm as
/// mpx_scaler_grad_norm() does. Collective.
MPX_API mpx_error_t mpx_scaler_clip_grad_norm(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                                              size_t length, double max_norm,
                                              const mpx_norm_options_t* options, float* norm);

/// Records the result of this rank's own overflow check in the step's flag.
MPX_API mpx_error_t mpx_scaler_record(mpx_scaler_t scaler, int found_inf);
/// Reports whether any rank has found inf or NaN so far in this step. Collective. `found_inf` may
/// be NULL.
MPX_API mpx_error_t mpx_scaler_found_inf(mpx_scaler_t scaler, int* found_inf);
/// Ends the step and adjusts the scale. Collective. `clean`, which may be NULL, is set to whether
/// nothing overflowed. It is an error if no rank has checked anything since the last update.
MPX_API mpx_error_t mpx_scaler_update(mpx_scaler_t scaler, int* clean);

/// Gets the state and the options as JSON. The scaler owns the text, which is valid until the next
/// such call.
MPX_API mpx_error_t mpx_scaler_save_state(mpx_scaler_t scaler, const char** json);
/// Restores a state from mpx_scaler_save_state(), or from the five keys of PyTorch's GradScaler.
/// Collective. The ranks must load the same state.
MPX_API mpx_error_t mpx_scaler_load_state(mpx_scaler_t scaler, const char* json);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
