// The C API's sharded AdamW and checkpoints. mpx.h has the rules for all calls.
#ifndef MPX_MPX_OPTIM_H
#define MPX_MPX_OPTIM_H

#include "mpx/mpx_scaler.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// How the two moments are stored. All but fp32 are rounded stochastically.
typedef int32_t mpx_state_format_t;
enum {
  MPX_STATE_FORMAT_FP32 = 0,
  MPX_STATE_FORMAT_BF16 = 1,
  MPX_STATE_FORMAT_FP16 = 2,
  MPX_STATE_FORMAT_FP8 = 3,
  MPX_STATE_FORMAT_HIF8 = 4,
  MPX_STATE_FORMAT_MXFP8 = 5,
  MPX_STATE_FORMAT_ADAPTIVE8 = 6  ///< The size of fp8, with no limit of range. Prefer it.
};

/// How the fp32 master copy of bf16 weights is stored.
typedef int32_t mpx_master_format_t;
enum {
  MPX_MASTER_FORMAT_FP32 = 0,
  MPX_MASTER_FORMAT_REMAINDER = 1  ///< Only the 16 bits that the bf16 weight lacks.
};

MPX_API mpx_error_t mpx_parse_state_format(const char* name, mpx_state_format_t* format);
MPX_API const char* mpx_state_format_name(mpx_state_format_t format);

/// torch.optim.AdamW for data-parallel ranks, each of which keeps and updates one shard of the
/// state. A step takes the mean of the ranks' gradients, and leaves the same weights on all.
/// Parameters and gradients are all on the host, or all on the communicator's device.
///
/// A `scaler` may be NULL. It may span more ranks than the optimizer, as with pipeline
/// parallelism, and the flag and the norm then cover all its ranks. If any call of a step fails,
/// the step is discarded.
typedef struct mpx_adamw* mpx_adamw_t;

/// An optimizer's options, which must be the same on all ranks.
typedef struct mpx_adamw_options {
  size_t struct_size;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  int32_t amsgrad;
  int32_t maximize;
  double max_grad_norm;  ///< The gradients are clipped to it, unless it is MPX_UNSET.
  double norm_type;      ///< The p of that p-norm: any number above 0, or INFINITY.
  mpx_dtype_t accum;     ///< The type that the ranks' gradients are summed in.
  mpx_wire_t wire;       ///< For the gradients. Weights always travel exactly.
  mpx_state_format_t state;
  int32_t block_size;  ///< Elements that share a scale: a power of two from 32 to 4096.
  uint64_t seed;       ///< The seed for stochastic rounding.
  mpx_master_format_t master;
  mpx_dtype_t grad_shard;  ///< The type of a rank's reduced gradients: fp32 or bf16.
  /// Run mpx_adamw_compare_weights() once per this many steps. 0 is never.
  int64_t compare_every;
} mpx_adamw_options_t;
#define MPX_ADAMW_OPTIONS_INIT                                                                     \
  {                                                                                                \
    sizeof(mpx_adamw_options_t), 1e-3, 0.9, 0.999, 1e-8, 0.01, 0, 0, MPX_UNSET, 2, MPX_DTYPE_FP32, \
        MPX_WIRE_EXACT, MPX_STATE_FORMAT_FP8, 128, 0, MPX_MASTER_FORMAT_FP32, MPX_DTYPE_FP32, 0    \
  }

/// Options for the parameters that name this group. A field that is MPX_UNSET is the optimizer's.
typedef struct mpx_param_group {
  size_t struct_size;
  const char* name;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  int32_t amsgrad;
  int32_t maximize;
} mpx_param_group_t;
#define MPX_PARAM_GROUP_INIT(name)                                                            \
  {                                                                                           \
    sizeof(mpx_param_group_t), (name), MPX_UNSET, MPX_UNSET, MPX_UNSET, MPX_UNSET, MPX_UNSET, \
        MPX_UNSET, MPX_UNSET                                                                  \
  }

/// A tensor to train. The memory that its buffers view must stay where it is. All but the addresses
/// and the gradient must be the same on all ranks.
typedef struct mpx_parameter {
  size_t struct_size;
  const char* name;              ///< Unique, and in UTF-8. Checkpoints know the parameter by it.
  const mpx_buffer_t* value;     ///< The weights, in fp32, bf16 or fp16.
  const mpx_buffer_t* gradient;  ///< As many elements of any float type, or NULL while absent.
  const char* group;             ///< A group's name, or NULL.
  mpx_state_format_t state;      ///< With MPX_UNSET it is the optimizer's.
  int32_t in_norm;  ///< 0 for a replica that another optimizer under the same scaler counts.
  /// The tensor's shape, or NULL. A checkpoint records it, and loading another shape is refused.
  const size_t* shape;
  size_t shape_length;
} mpx_parameter_t;
#define MPX_PARAMETER_INIT(name, value, gradient) \
  { sizeof(mpx_parameter_t), (name), (value), (gradient), NULL, MPX_UNSET, 1, NULL, 0 }

/// Creates an optimizer, and copies rank 0's weights to every rank. Collective. Other calls
/// identify a parameter by its index in `parameters`.
MPX_API mpx_error_t mpx_adamw_create(mpx_comm_t comm, const mpx_parameter_t* parameters,
                                     size_t parameters_length, const mpx_param_group_t* groups,
                                     size_t groups_length, const mpx_adamw_options_t* options,
                                     mpx_adamw_t* adamw);
MPX_API void mpx_adamw_destroy(mpx_adamw_t adamw);

/// The outcome of a step. It is the same on all ranks.
typedef struct mpx_step_info {
  size_t struct_size;
  int32_t found_inf;        ///< If so the step is skipped, and changes nothing but the scaler.
  int32_t at_floor;         ///< From mpx_adamw_step(): it overflowed with the scale at its floor.
  double grad_norm;         ///< The norm of the mean gradients, unscaled and before clipping.
  double stalled_fraction;  ///< The fraction of weights slowed by the state format's floor.
} mpx_step_info_t;
#define MPX_STEP_INFO_INIT \
  { sizeof(mpx_step_info_t), 0, 0, 0, 0 }

/// Runs or completes a step: reduces the gradients, updates the weights and updates the scaler.
/// Collective. `info` may be NULL.
MPX_API mpx_error_t mpx_adamw_step(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream,
                                   mpx_step_info_t* info);

/// Queues a step without waiting for the device, so that a CUDA graph can capture it. Collective.
/// The device decides whether to skip the step, so multiply the loss by the value at
/// mpx_scaler_scale_on(). `lr_factor` is in the same kind of memory as the parameters, and
/// multiplies each `lr` when the step runs. It and `result` may be NULL.
MPX_API mpx_error_t mpx_adamw_queue_step(mpx_adamw_t adamw, mpx_scaler_t scaler,
                                         const float* lr_factor, void* stream,
                                         mpx_result_t* result);
/// Waits for a queued step, or for its latest replay, and gets its outcome.
MPX_API mpx_error_t mpx_result_step_info(mpx_result_t result, mpx_step_info_t* info);

/// Reduces the listed parameters' gradients, opening a step if none is open. Collective. Their
/// memory may then be reused. All ranks list the same indices in the same order, each once per
/// step.
MPX_API mpx_error_t mpx_adamw_reduce(mpx_adamw_t adamw, const size_t* parameters, size_t length,
                                     mpx_scaler_t scaler, void* stream);
/// Runs mpx_adamw_reduce() in the background. The memory may be reused after waiting for `result`,
/// which has no found-inf flag of its own. If it fails, so does the rest of the step, until the
/// step is finished or discarded.
MPX_API mpx_error_t mpx_adamw_reduce_async(mpx_adamw_t adamw, const size_t* parameters,
                                           size_t length, mpx_scaler_t scaler, void* stream,
                                           mpx_result_t* result);
/// Adds a micro-batch's gradients to the step, after its backward pass. Collective. It reduces the
/// gradients that have not been reduced yet, and the call that ends the step takes the mean of all
/// micro-batches.
MPX_API mpx_error_t mpx_adamw_accumulate(mpx_adamw_t adamw, void* stream);
/// Reduces the remaining gradients, and computes the found-inf flag and the norm over all ranks.
/// Collective. mpx_scaler_update() must follow the step. `info` may be NULL.
MPX_API mpx_error_t mpx_adamw_finish(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream,
                                     mpx_step_info_t* info);
/// Clips the gradients, updates and gathers the weights, and closes the step. Collective, after
/// mpx_adamw_finish(). A step that must be skipped is only closed. `applied` may be NULL.
MPX_API mpx_error_t mpx_adamw_apply(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream,
                                    int* applied);
/// Closes the step, if one is open, with no change. All ranks must do the same.
MPX_API mpx_error_t mpx_adamw_discard(mpx_adamw_t adamw);

MPX_API mpx_error_t mpx_adamw_index_of(mpx_adamw_t adamw, const char* name, size_t* parameter);
/// Sets the buffer of a parameter's gradient, or marks it absent with NULL. A parameter with no
/// gradient on any rank is not updated.
MPX_API mpx_error_t mpx_adamw_set_gradient(mpx_adamw_t adamw, size_t parameter,
                                           const mpx_buffer_t* gradient);

// Setting options is not collective, but all ranks must set the same, which the next step
// checks. `state`, `block_size`, `master`, `grad_shard` and a parameter's `amsgrad` cannot change.

MPX_API mpx_error_t mpx_adamw_get_options(mpx_adamw_t adamw, mpx_adamw_options_t* options);
/// Replaces the options, and leaves the groups unchanged.
MPX_API mpx_error_t mpx_adamw_set_options(mpx_adamw_t adamw, const mpx_adamw_options_t* options);
/// Sets the learning rate, except in groups with an `lr` of their own.
MPX_API mpx_error_t mpx_adamw_set_lr(mpx_adamw_t adamw, double lr);
/// Reads the options of the existing group `group->name`.
MPX_API mpx_error_t mpx_adamw_get_group(mpx_adamw_t adamw, mpx_param_group_t* group);
/// Replaces the options of the existing group `group->name`.
MPX_API mpx_error_t mpx_adamw_set_group(mpx_adamw_t adamw, const mpx_param_group_t* group);

/// Keeps the gradients' rounding errors on a lossy wire in `feedback` from now on. Collective. It
/// discards an open step.
MPX_API mpx_error_t mpx_adamw_set_error_feedback(mpx_adamw_t adamw, mpx_feedback_t feedback);
/// Copies rank 0's weights to every rank's weights and masters. Collective.
MPX_API mpx_error_t mpx_adamw_reload_weights(mpx_adamw_t adamw);
/// Checks that the weights have the same bits on all ranks. Collective. If not, it fails with
/// MPX_ERROR_MISMATCH, and names the parameter and the rank that differ. Saving a checkpoint calls
/// it first.
MPX_API mpx_error_t mpx_adamw_compare_weights(mpx_adamw_t adamw, void* stream);

typedef int32_t mpx_state_kind_t;
enum {
  MPX_STATE_KIND_MASTER = 0,  ///< The weights in fp32.
  MPX_STATE_KIND_FIRST_MOMENT = 1,
  MPX_STATE_KIND_SECOND_MOMENT = 2,
  MPX_STATE_KIND_MAX_SECOND_MOMENT = 3  ///< With amsgrad.
};

/// Gathers one parameter's whole state on every rank, in fp32. Collective. `output` is in the same
/// kind of memory as the parameters.
MPX_API mpx_error_t mpx_adamw_gather_state(mpx_adamw_t adamw, size_t parameter,
                                           mpx_state_kind_t kind, const mpx_buffer_t* output);
/// Sets one parameter's whole state from fp32 values in host memory. Not collective, but all ranks
/// must set the same.
MPX_API mpx_error_t mpx_adamw_set_state(mpx_adamw_t adamw, size_t parameter, mpx_state_kind_t kind,
                                        const mpx_buffer_t* values);
/// Gets the number of steps that have changed the parameter.
MPX_API mpx_error_t mpx_adamw_get_step_count(mpx_adamw_t adamw, size_t parameter, int64_t* steps);
MPX_API mpx_error_t mpx_adamw_set_step_count(mpx_adamw_t adamw, size_t parameter, int64_t steps);

/// The bytes that an optimizer has allocated on this rank.
typedef struct mpx_adamw_memory {
  size_t struct_size;
  uint64_t total;
  uint64_t moments;
  uint64_t master;
  uint64_t gradients;
  uint64_t bookkeeping;
} mpx_adamw_memory_t;
#define MPX_ADAMW_MEMORY_INIT \
  { sizeof(mpx_adamw_memory_t), 0, 0, 0, 0, 0 }
MPX_API mpx_error_t mpx_adamw_get_memory(mpx_adamw_t adamw, mpx_adamw_memory_t* memory);

/// The seconds that this rank spent in the step that is open, or else in the last.
typedef struct mpx_step_times {
  size_t struct_size;
  double reduce;
  double agree;
  double update;
  double gather;
} mpx_step_times_t;
#define MPX_STEP_TIMES_INIT \
  { sizeof(mpx_step_times_t), 0, 0, 0, 0 }
MPX_API mpx_error_t mpx_adamw_get_times(mpx_adamw_t adamw, mpx_step_times_t* times);

// A checkpoint is a directory, which all ranks must see. Its calls are collective, over the
// scaler's ranks if there is one. Every rank gets the same error: MPX_ERROR_FILE, MPX_ERROR_FORMAT,
// or MPX_ERROR_MISMATCH if the checkpoint is of other parameters.

/// State of the trainer's own, such as its position in the data.
typedef struct mpx_named_buffer {
  size_t struct_size;
  const char* name;
  const mpx_buffer_t* buffer;
  int64_t per_rank;  ///< Whether each rank has its own. If not, all must hold the same bytes.
} mpx_named_buffer_t;
#define MPX_NAMED_BUFFER_INIT(name, buffer) \
  { sizeof(mpx_named_buffer_t), (name), (buffer), 0 }

/// A description of what a checkpoint holds. The names that it returns are valid for its lifetime.
typedef struct mpx_manifest* mpx_manifest_t;

/// Saves a checkpoint to `directory`, replacing the one there. The directory is created if needed.
/// After a crash or a full disk at any moment, it holds either the old checkpoint or the new one,
/// complete.
MPX_API mpx_error_t mpx_checkpoint_save(const char* directory, mpx_adamw_t adamw,
                                        mpx_scaler_t scaler, const mpx_named_buffer_t* buffers,
                                        size_t length);
/// Restores the weights, the state, the options, the scaler and the buffers listed, on any number
/// of ranks. Every byte is verified before anything changes. `manifest` may be NULL.
MPX_API mpx_error_t mpx_checkpoint_load(const char* directory, mpx_adamw_t adamw,
                                        mpx_scaler_t scaler, const mpx_named_buffer_t* buffers,
                                        size_t length, mpx_manifest_t* manifest);
/// Reads only a checkpoint's manifest. It succeeds with NULL if no save to `directory` has
/// completed.
MPX_API mpx_error_t mpx_checkpoint_inspect(const char* directory, mpx_comm_t comm,
                                           mpx_manifest_t* manifest);

/// Checks every byte of a checkpoint for damage. Not collective.
MPX_API mpx_error_t mpx_checkpoint_verify(const char* directory);
/// Writes a checkpoint's weights to a new safetensors file. Not collective. The file must not
/// exist. With `masters`, it writes the fp32 master weights.
MPX_API mpx_error_t mpx_checkpoint_export(const char* directory, const char* file, int masters);

typedef struct mpx_manifest_info {
  size_t struct_size;
  int32_t format_version;
  int32_t ranks;  ///< The number of ranks that saved it.
  int64_t has_scaler;
  size_t parameters;
  size_t buffers;
} mpx_manifest_info_t;
#define MPX_MANIFEST_INFO_INIT \
  { sizeof(mpx_manifest_info_t), 0, 0, 0, 0, 0 }

typedef struct mpx_stored_buffer {
  size_t struct_size;
  const char* name;
  size_t count;  ///< The number of elements on this rank, if it is loadable.
  mpx_dtype_t dtype;
  int32_t per_rank;
  /// Whether a load restores it. A `per_rank` buffer needs as many ranks as saved it, and is
  /// otherwise left unchanged.
  int64_t loadable;
} mpx_stored_buffer_t;
#define MPX_STORED_BUFFER_INIT \
  { sizeof(mpx_stored_buffer_t), NULL, 0, 0, 0, 0 }

MPX_API mpx_error_t mpx_manifest_get_info(mpx_manifest_t manifest, mpx_manifest_info_t* info);
MPX_API mpx_error_t mpx_manifest_get_buffer(mpx_manifest_t manifest, size_t index,
                                            mpx_stored_buffer_t* buffer);
MPX_API mpx_error_t mpx_manifest_parameter_name(mpx_manifest_t manifest, size_t index,
                                                const char** name);
MPX_API void mpx_manifest_destroy(mpx_manifest_t manifest);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
