// The values that cross the boundary: errors, enumerators, structs, buffers and results.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <new>

#include "boundary.hpp"
#include "handles.hpp"
#include "mpx/error.hpp"
#include "mpx/local.hpp"
#include "mpx/version.hpp"

namespace mpx::capi {
namespace {

template <class Enum>
constexpr bool same(std::initializer_list<std::pair<Enum, int>> pairs) {
  return std::all_of(pairs.begin(), pairs.end(),
                     [](const auto& pair) { return static_cast<int>(pair.first) == pair.second; });
}

static_assert(same<ErrorCode>({{ErrorCode::invalid_argument, MPX_ERROR_INVALID_ARGUMENT},
                               {ErrorCode::mismatch, MPX_ERROR_MISMATCH},
                               {ErrorCode::timeout, MPX_ERROR_TIMEOUT},
                               {ErrorCode::transport, MPX_ERROR_TRANSPORT},
                               {ErrorCode::aborted, MPX_ERROR_ABORTED},
                               {ErrorCode::system, MPX_ERROR_SYSTEM},
                               {ErrorCode::diverged, MPX_ERROR_DIVERGED},
                               {ErrorCode::file, MPX_ERROR_FILE},
                               {ErrorCode::format, MPX_ERROR_FORMAT},
                               {ErrorCode::device, MPX_ERROR_DEVICE}}));
static_assert(same<DType>({{DType::fp32, MPX_DTYPE_FP32},
                           {DType::fp16, MPX_DTYPE_FP16},
                           {DType::bf16, MPX_DTYPE_BF16},
                           {DType::e4m3fn, MPX_DTYPE_E4M3FN},
                           {DType::e5m2, MPX_DTYPE_E5M2},
                           {DType::e4m3fnuz, MPX_DTYPE_E4M3FNUZ},
                           {DType::e4m3b15, MPX_DTYPE_E4M3B15},
                           {DType::hif8, MPX_DTYPE_HIF8},
                           {DType::int32, MPX_DTYPE_INT32},
                           {DType::uint8, MPX_DTYPE_UINT8}}));
static_assert(same<Memory>({{Memory::host, MPX_MEMORY_HOST}, {Memory::device, MPX_MEMORY_DEVICE}}));
static_assert(same<DeviceType>({{DeviceType::cpu, MPX_DEVICE_CPU},
                                {DeviceType::cuda, MPX_DEVICE_CUDA}}));
static_assert(same<Op>({{Op::sum, MPX_OP_SUM},
                        {Op::mean, MPX_OP_MEAN},
                        {Op::max, MPX_OP_MAX},
                        {Op::min, MPX_OP_MIN}}));
static_assert(same<Wire>({{Wire::exact, MPX_WIRE_EXACT},
                          {Wire::bf16, MPX_WIRE_BF16},
                          {Wire::fp16, MPX_WIRE_FP16},
                          {Wire::mxfp8, MPX_WIRE_MXFP8},
                          {Wire::fp8, MPX_WIRE_FP8},
                          {Wire::int8, MPX_WIRE_INT8}}));
static_assert(same<Algorithm>({{Algorithm::automatic, MPX_ALGORITHM_AUTOMATIC},
                               {Algorithm::shm, MPX_ALGORITHM_SHM},
                               {Algorithm::doubling, MPX_ALGORITHM_DOUBLING},
                               {Algorithm::direct, MPX_ALGORITHM_DIRECT},
                               {Algorithm::two_level, MPX_ALGORITHM_TWO_LEVEL}}));
static_assert(same<ScalerMode>({{ScalerMode::dynamic, MPX_SCALER_DYNAMIC},
                                {ScalerMode::static_scale, MPX_SCALER_STATIC},
                                {ScalerMode::off, MPX_SCALER_OFF}}));
static_assert(same<StateFormat>({{StateFormat::fp32, MPX_STATE_FP32},
                                 {StateFormat::bf16, MPX_STATE_BF16},
                                 {StateFormat::fp16, MPX_STATE_FP16},
                                 {StateFormat::fp8, MPX_STATE_FP8},
                                 {StateFormat::hif8, MPX_STATE_HIF8},
                                 {StateFormat::mxfp8, MPX_STATE_MXFP8}}));
static_assert(same<StateKind>({{StateKind::master, MPX_KIND_MASTER},
                               {StateKind::first_moment, MPX_KIND_FIRST_MOMENT},
                               {StateKind::second_moment, MPX_KIND_SECOND_MOMENT},
                               {StateKind::max_second_moment, MPX_KIND_MAX_SECOND_MOMENT}}));
static_assert(Device::kAutomatic == MPX_UNSET);

// It needs no allocation and no destructor, so it works without memory, and during exit.
thread_local std::array<char, 4096> last_error = {};

// A larger size is taken for one that was never initialized, and the struct is not read that far.
constexpr std::size_t kLargestStruct = 1024;
constexpr mpx_buffer_t kNoBuffer = MPX_BUFFER_INIT(nullptr, 0, MPX_DTYPE_FP32, MPX_MEMORY_HOST);

Buffer output_of(const mpx_buffer_t& buffer) {
  return {buffer.data, buffer.count, dtype_of(buffer.dtype),
          enum_of(buffer.memory, Memory::device, "memory")};
}

ConstBuffer input_of(const mpx_buffer_t& buffer) {
  if (buffer.multiplier_pointer != nullptr)
    return output_of(buffer).times(buffer.multiplier_pointer);
  return output_of(buffer).times(static_cast<float>(buffer.multiplier));
}

// Each name is a whole literal, and so ends with a zero.
template <class Enum>
const char* name_of(std::int32_t value, Enum last) {
  if (value < 0 || value > static_cast<std::int32_t>(last)) return nullptr;
  return to_string(static_cast<Enum>(value)).data();
}

template <class Enum>
mpx_error_t parse(const char* function, Enum (*parser)(std::string_view), const char* name,
                  std::int32_t* value) {
  return guarded(function, [&] {
    required(value, "the output") = static_cast<std::int32_t>(parser(text_of(name, "name")));
  });
}

}  // namespace

void invalid(const std::string& reason) { throw Error(ErrorCode::invalid_argument, reason); }

void invalid_null(const char* name) { invalid(std::string(name) + " is null"); }

mpx_error_t report(const char* function) noexcept {
  const auto keep = [&](ErrorCode code, const char* text) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, text);
    return static_cast<mpx_error_t>(code);
  };
  try {
    throw;
  } catch (const Error& error) {
    return keep(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return keep(ErrorCode::system, "out of memory");
  } catch (const std::exception& error) {
    return keep(ErrorCode::system, error.what());
  } catch (...) {
    return keep(ErrorCode::system, "an exception of unknown type");
  }
}

std::size_t read_bytes(const void* given, void* copy, std::size_t known, const char* name) {
  const auto* bytes = &required(static_cast<const char*>(given), name);
  std::size_t size = 0;
  std::memcpy(&size, bytes, sizeof size);
  if (size == 0 || size % sizeof size != 0 || size > kLargestStruct) {
    invalid(std::string(name) + " has the struct_size " + std::to_string(size) +
            "; initialize it with its macro");
  }
  const std::size_t common = std::min(size, known);
  if (copy != nullptr) std::memcpy(copy, bytes, common);
  if (std::any_of(bytes + common, bytes + size, [](char byte) { return byte != 0; })) {
    invalid(std::string(name) + " sets a field that mpx " + std::string(version()) +
            " does not have; it needs a newer library");
  }
  return size;
}

void write_bytes(void* given, const void* value, std::size_t known, const char* name) {
  constexpr std::size_t kTag = sizeof(std::size_t);
  const std::size_t common = std::min(read_bytes(given, nullptr, known, name), known);
  std::memcpy(static_cast<char*>(given) + kTag, static_cast<const char*>(value) + kTag,
              common - kTag);
}

std::vector<std::size_t> numbers_of(const std::size_t* array, std::size_t length,
                                    const char* name) {
  if (length == 0) return {};
  return {&required(array, name), array + length};
}

ConstBuffer read_input(const mpx_buffer_t* buffer, const char* name) {
  return input_of(read_struct(buffer, kNoBuffer, name));
}

Buffer read_output(const mpx_buffer_t* buffer, const char* name) {
  return output_of(read_struct(buffer, kNoBuffer, name));
}

void Buffers::read_inputs(const mpx_buffer_t* array, std::size_t length, const char* name) {
  read_array(array, length, kNoBuffer, name,
             [&](const mpx_buffer_t& buffer) { inputs_.push_back(input_of(buffer)); });
}

void Buffers::read_outputs(const mpx_buffer_t* array, std::size_t length, const char* name) {
  read_array(array, length, kNoBuffer, name,
             [&](const mpx_buffer_t& buffer) { outputs_.push_back(output_of(buffer)); });
}

}  // namespace mpx::capi

using namespace mpx;
using namespace mpx::capi;

const char* mpx_last_error() { return last_error.data(); }

const char* mpx_error_name(mpx_error_t code) {
  if (code == MPX_SUCCESS) return "success";
  const char* name = name_of(code, ErrorCode::device);
  return name != nullptr ? name : "unknown";
}

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is a whole literal.
const char* mpx_version() { return version().data(); }

const char* mpx_dtype_name(mpx_dtype_t dtype) { return name_of(dtype, DType::uint8); }
const char* mpx_op_name(mpx_op_t op) { return name_of(op, Op::min); }
const char* mpx_wire_name(mpx_wire_t wire) { return name_of(wire, Wire::int8); }
const char* mpx_scaler_mode_name(mpx_scaler_mode_t mode) { return name_of(mode, ScalerMode::off); }

const char* mpx_algorithm_name(mpx_algorithm_t algorithm) {
  return name_of(algorithm, Algorithm::two_level);
}

const char* mpx_state_format_name(mpx_state_format_t format) {
  return name_of(format, StateFormat::mxfp8);
}

size_t mpx_dtype_size(mpx_dtype_t dtype) {
  return mpx_dtype_name(dtype) != nullptr ? size_of(static_cast<DType>(dtype)) : 0;
}

mpx_error_t mpx_parse_dtype(const char* name, mpx_dtype_t* dtype) {
  return parse(__func__, parse_dtype, name, dtype);
}

mpx_error_t mpx_parse_op(const char* name, mpx_op_t* op) {
  return parse(__func__, parse_op, name, op);
}

mpx_error_t mpx_parse_wire(const char* name, mpx_wire_t* wire) {
  return parse(__func__, parse_wire, name, wire);
}

mpx_error_t mpx_parse_algorithm(const char* name, mpx_algorithm_t* algorithm) {
  return parse(__func__, parse_algorithm, name, algorithm);
}

mpx_error_t mpx_parse_scaler_mode(const char* name, mpx_scaler_mode_t* mode) {
  return parse(__func__, parse_scaler_mode, name, mode);
}

mpx_error_t mpx_parse_state_format(const char* name, mpx_state_format_t* format) {
  return parse(__func__, parse_state_format, name, format);
}

mpx_error_t mpx_parse_device(const char* name, mpx_device_type_t* type, int32_t* index) {
  return guarded(__func__, [&] {
    const Device device = parse_device(text_of(name, "name"));
    required(type, "type");
    required(index, "index") = device.index;
    *type = static_cast<mpx_device_type_t>(device.type);
  });
}

mpx_error_t mpx_result_ready(mpx_result_t result, int* ready) {
  return guarded(__func__, [&] {
    const auto& [call, transfer] = required(result, "result");
    required(ready, "ready") = transfer ? transfer->ready() : call.ready();
  });
}

mpx_error_t mpx_result_wait(mpx_result_t result) {
  return guarded(__func__, [&] {
    const auto& [call, transfer] = required(result, "result");
    transfer ? transfer->wait() : call.wait();
  });
}

mpx_error_t mpx_result_found_inf(mpx_result_t result, int* found_inf) {
  return guarded(__func__, [&] {
    const auto& [call, transfer] = required(result, "result");
    if (transfer) invalid("the flag is the whole step's; mpx_adamw_finish() gives it");
    int& flag = required(found_inf, "found_inf");
    flag = call.found_inf();
  });
}

void mpx_result_destroy(mpx_result_t result) { delete result; }

mpx_error_t mpx_convert(const mpx_buffer_t* input, const mpx_buffer_t* output, void* stream,
                        mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    wanted.allocate();
    wanted.give({convert(read_input(input, "input"), read_output(output, "output"),
                         {.stream = stream_of(stream)})});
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
