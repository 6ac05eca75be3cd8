// The loss scaler and the gradient norms.
#include <optional>

#include "boundary.hpp"
#include "handles.hpp"

using namespace mpx;
using namespace mpx::capi;

namespace {

LossScaler& scaler_of(mpx_scaler_t scaler) { return required(scaler, "scaler").scaler; }

const Communicator& comm_of(mpx_scaler_t scaler) { return *required(scaler, "scaler").comm; }

ScalerMode mode_of(std::int64_t mode) { return enum_of<ScalerMode>(mode, "mode"); }

// Collective. With `max_norm` it clips too. With no scaler, it is over the ranks of `comm`.
float measure(const Communicator& comm, LossScaler* scaler, const mpx_buffer_t* gradients,
              std::size_t length, std::optional<double> max_norm, const mpx_norm_options_t* given) {
  Buffers buffers;
  NormOptions options;
  read_or_refuse(comm, [&] {
    const mpx_norm_options_t c = read_options(given, MPX_NORM_OPTIONS_INIT);
    options = {.norm_type = c.norm_type,
               .sharded = c.sharded != 0,
               .scale = c.scale,
               .replicas = numbers_of(c.replicas, c.replicas_length, "replicas"),
               .stream = stream_of(c.stream)};
    max_norm ? buffers.read_outputs(gradients, length, "gradients")
             : buffers.read_inputs(gradients, length, "gradients");
  });
  if (scaler != nullptr) {
    return max_norm ? scaler->clip_grad_norm(buffers.outputs(), *max_norm, options)
                    : scaler->grad_norm(buffers.inputs(), options);
  }
  return max_norm ? clip_grad_norm(comm, buffers.outputs(), *max_norm, options)
                  : grad_norm(comm, buffers.inputs(), options);
}

}  // namespace

mpx_error_t mpx_grad_norm(mpx_comm_t comm, const mpx_buffer_t* gradients, size_t length,
                          const mpx_norm_options_t* options, float* norm) {
  return guarded(__func__, [&] {
    store_if_wanted(norm, measure(comm_of(comm), nullptr, gradients, length, {}, options));
  });
}

mpx_error_t mpx_clip_grad_norm(mpx_comm_t comm, const mpx_buffer_t* gradients, size_t length,
                               double max_norm, const mpx_norm_options_t* options, float* norm) {
  return guarded(__func__, [&] {
    store_if_wanted(norm, measure(comm_of(comm), nullptr, gradients, length, max_norm, options));
  });
}

mpx_error_t mpx_scaler_grad_norm(mpx_scaler_t scaler, const mpx_buffer_t* gradients, size_t length,
                                 const mpx_norm_options_t* options, float* norm) {
  return guarded(__func__, [&] {
    store_if_wanted(norm,
                    measure(comm_of(scaler), &scaler_of(scaler), gradients, length, {}, options));
  });
}

mpx_error_t mpx_scaler_clip_grad_norm(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                                      size_t length, double max_norm,
                                      const mpx_norm_options_t* options, float* norm) {
  return guarded(__func__, [&] {
    store_if_wanted(
        norm, measure(comm_of(scaler), &scaler_of(scaler), gradients, length, max_norm, options));
  });
}

mpx_error_t mpx_scaler_create(mpx_comm_t comm, const mpx_scaler_options_t* options,
                              mpx_scaler_t* scaler) {
  return guarded(__func__, [&] {
    store_if_wanted(scaler, nullptr);
    LossScalerOptions chosen;
    read_or_refuse(comm_of(comm), [&] {
      required(scaler, "scaler");
      const mpx_scaler_options_t c = read_options(options, MPX_SCALER_OPTIONS_INIT);
      chosen = {mode_of(c.mode),  c.init_scale,      c.growth_factor,
                c.backoff_factor, c.growth_interval, c.min_scale,
                c.max_scale,      c.hysteresis,      c.max_consecutive_skips};
    });
    *scaler =
        new_collectively<mpx_scaler>(comm->comm, [&] { return LossScaler(*comm->comm, chosen); });
  });
}

void mpx_scaler_destroy(mpx_scaler_t scaler) { delete scaler; }

mpx_error_t mpx_scaler_scale(mpx_scaler_t scaler, float* scale) {
  return guarded(__func__, [&] { required(scale, "scale") = scaler_of(scaler).scale(); });
}

mpx_error_t mpx_scaler_scale_on(mpx_scaler_t scaler, mpx_comm_t comm, const float** scale) {
  return guarded(__func__, [&] {
    required(scale, "scale") = scaler_of(scaler).scale_on(comm_of(comm).device());
  });
}

mpx_error_t mpx_scaler_inverse_scale(mpx_scaler_t scaler, float* inverse_scale) {
  return guarded(__func__, [&] {
    required(inverse_scale, "inverse_scale") = scaler_of(scaler).inverse_scale();
  });
}

mpx_error_t mpx_scaler_get_options(mpx_scaler_t scaler, mpx_scaler_options_t* options) {
  return guarded(__func__, [&] {
    const LossScalerOptions& o = scaler_of(scaler).options();
    write_struct(
        options,
        {0, static_cast<int64_t>(o.mode), o.init_scale, o.growth_factor, o.backoff_factor,
         o.growth_interval, o.min_scale, o.max_scale, o.hysteresis, o.max_consecutive_skips},
        "options");
  });
}

mpx_error_t mpx_scaler_get_stats(mpx_scaler_t scaler, mpx_scaler_stats_t* stats) {
  return guarded(__func__, [&] {
    const ScalerStats s = scaler_of(scaler).stats();
    write_struct(stats,
                 {0, s.scale, s.steps, s.overflows, s.overflow_rate, s.recent_overflow_rate,
                  s.consecutive_skips, s.growths, s.last_found_inf, s.at_floor, s.mean_grad_norm,
                  s.largest_grad_norm, s.recent_mean_grad_norm},
                 "stats");
  });
}

mpx_error_t mpx_scaler_set_mode(mpx_scaler_t scaler, mpx_scaler_mode_t mode) {
  return guarded(__func__, [&] {
    read_or_refuse(comm_of(scaler), [&] { mode_of(mode); });
    scaler->scaler.set_mode(mode_of(mode));
  });
}

mpx_error_t mpx_scaler_reset(mpx_scaler_t scaler) {
  return guarded(__func__, [&] { scaler_of(scaler).reset(); });
}

mpx_error_t mpx_scaler_allreduce(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                                 const mpx_buffer_t* outputs, size_t length,
                                 const mpx_unscale_options_t* options, mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    const Communicator& own = comm_of(scaler);
    mpx_unscale_options_t c = MPX_UNSCALE_OPTIONS_INIT;
    const auto group = [&] { return c.comm != nullptr ? *c.comm->comm : own; };
    Buffers buffers;
    UnscaleOptions chosen;
    try {
      if (options != nullptr) read_bytes(options, &c, sizeof c, "options");
      chosen = {.op = op_of(c.op),
                .accum = dtype_of(c.accum, "accum"),
                .wire = wire_of(c.wire),
                .keep_scaled = c.keep_scaled != 0,
                .refilled = c.refilled != 0,
                .comm = group(),
                .stream = stream_of(c.stream),
                .feedback = feedback_of(c.feedback),
                .async = c.async != 0};
      buffers.read_inputs(gradients, length, "gradients");
      buffers.read_outputs(outputs, length, "outputs");
      wanted.allocate();
    } catch (const std::exception& fault) {
      const bool on_host = own.device() == Device::cpu();
      if (c.async == 0 || !on_host) group().refuse(fault.what());
      // The other ranks' scalers keep the failure for the end of the step, so this one's must too.
      const std::array missing = {Buffer{nullptr, 1}};
      scaler->scaler.allreduce(missing, {.comm = group(), .async = true});
      throw;
    }
    wanted.give({scaler->scaler.allreduce(buffers.inputs(), buffers.outputs(), chosen)});
  });
}

mpx_error_t mpx_scaler_unscale(mpx_scaler_t scaler, const mpx_buffer_t* gradients,
                               const mpx_buffer_t* outputs, size_t length, void* stream,
                               mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    Buffers buffers;
    read_or_refuse(comm_of(scaler), [&] {
      buffers.read_inputs(gradients, length, "gradients");
      buffers.read_outputs(outputs, length, "outputs");
      wanted.allocate();
    });
    wanted.give({scaler->scaler.unscale(buffers.inputs(), buffers.outputs(), stream_of(stream))});
  });
}

mpx_error_t mpx_scaler_record(mpx_scaler_t scaler, int found_inf) {
  return guarded(__func__, [&] { scaler_of(scaler).record(found_inf != 0); });
}

mpx_error_t mpx_scaler_found_inf(mpx_scaler_t scaler, int* found_inf) {
  return guarded(__func__, [&] { store_if_wanted(found_inf, scaler_of(scaler).found_inf()); });
}

mpx_error_t mpx_scaler_update(mpx_scaler_t scaler, int* clean) {
  return guarded(__func__, [&] { store_if_wanted(clean, scaler_of(scaler).update()); });
}

mpx_error_t mpx_scaler_save_state(mpx_scaler_t scaler, const char** json) {
  return guarded(__func__, [&] {
    required(json, "json");
    std::string state = scaler_of(scaler).save_state();
    scaler->saved_state = std::move(state);
    *json = scaler->saved_state.c_str();
  });
}

mpx_error_t mpx_scaler_load_state(mpx_scaler_t scaler, const char* json) {
  return guarded(__func__, [&] {
    read_or_refuse(comm_of(scaler), [&] { required(json, "json"); });
    scaler->scaler.load_state(json);
  });
}
