// Results, statuses, error feedback and mpx_convert().
#include "boundary.hpp"
#include "handles.hpp"
#include "mpx/local.hpp"

using namespace mpx;
using namespace mpx::capi;

mpx_error_t mpx_result_ready(mpx_result_t result, int* ready) {
  return guarded(__func__, [&] {
    const auto& [call, transfer, step] = required(result, "result");
    required(ready, "ready") = transfer ? transfer->ready() : step ? step->ready() : call.ready();
  });
}

mpx_error_t mpx_result_wait(mpx_result_t result) {
  return guarded(__func__, [&] {
    const auto& [call, transfer, step] = required(result, "result");
    if (step) static_cast<void>(step->get());
    transfer ? transfer->wait() : call.wait();
  });
}

mpx_error_t mpx_result_found_inf(mpx_result_t result, int* found_inf) {
  return guarded(__func__, [&] {
    const auto& [call, transfer, step] = required(result, "result");
    if (transfer) invalid("the flag is the whole step's; mpx_adamw_finish() gives it");
    int& flag = required(found_inf, "found_inf");
    flag = step ? step->get().found_inf() : call.found_inf();
  });
}

void mpx_result_destroy(mpx_result_t result) { delete result; }

mpx_error_t mpx_convert(const mpx_buffer_t* input, const mpx_buffer_t* output,
                        const mpx_local_options_t* options, mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    wanted.allocate();
    const mpx_local_options_t c = read_options(options, MPX_LOCAL_OPTIONS_INIT);
    wanted.give({convert(read_input(input, "input"), read_output(output, "output"),
                         {stream_of(c.stream), status_of(c.status)})});
  });
}

mpx_error_t mpx_status_create(mpx_comm_t comm, mpx_status_t* status) {
  return guarded(__func__, [&] {
    required(status, "status") = nullptr;
    *status = new mpx_status{Status(comm != nullptr ? comm->comm->device() : Device::cpu())};
  });
}

mpx_error_t mpx_status_found_inf(mpx_status_t status, int* found_inf) {
  return guarded(__func__, [&] {
    int& flag = required(found_inf, "found_inf");
    flag = required(status, "status").status.found_inf();
  });
}

mpx_error_t mpx_status_reset(mpx_status_t status, void* stream) {
  return guarded(__func__, [&] { required(status, "status").status.reset(stream_of(stream)); });
}

void mpx_status_destroy(mpx_status_t status) { delete status; }

mpx_error_t mpx_feedback_create(mpx_comm_t comm, size_t state_bytes, mpx_feedback_t* feedback) {
  return guarded(__func__, [&] {
    required(feedback, "feedback") = nullptr;
    const Device device = comm != nullptr ? comm->comm->device() : Device::cpu();
    *feedback =
        new mpx_feedback{state_bytes != 0 ? ErrorFeedback(state_bytes, device) : ErrorFeedback()};
  });
}

mpx_error_t mpx_feedback_undo(mpx_feedback_t feedback, void* stream) {
  return guarded(__func__,
                 [&] { required(feedback, "feedback").feedback.undo(stream_of(stream)); });
}

mpx_error_t mpx_feedback_set_loss_scale(mpx_feedback_t feedback, double loss_scale) {
  return guarded(__func__,
                 [&] { required(feedback, "feedback").feedback.set_loss_scale(loss_scale); });
}

mpx_error_t mpx_feedback_get_state(mpx_feedback_t feedback, mpx_buffer_t* state) {
  return guarded(__func__, [&] {
    const Buffer bytes = required(feedback, "feedback").feedback.state();
    write_struct(state,
                 MPX_BUFFER_INIT(bytes.data, bytes.count, static_cast<mpx_dtype_t>(bytes.dtype),
                                 static_cast<mpx_memory_t>(bytes.memory)),
                 "state");
  });
}

void mpx_feedback_destroy(mpx_feedback_t feedback) { delete feedback; }
