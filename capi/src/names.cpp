// The enumerators' numbers and names, and the version.
#include <algorithm>

#include "boundary.hpp"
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
                               {Algorithm::two_level, MPX_ALGORITHM_TWO_LEVEL},
                               {Algorithm::peer, MPX_ALGORITHM_PEER}}));
static_assert(same<Compress>({{Compress::automatic, MPX_COMPRESS_AUTOMATIC - 1},
                              {Compress::on, MPX_COMPRESS_ON - 1},
                              {Compress::off, MPX_COMPRESS_OFF - 1}}));
static_assert(same<ScalerMode>({{ScalerMode::dynamic, MPX_SCALER_DYNAMIC},
                                {ScalerMode::static_scale, MPX_SCALER_STATIC},
                                {ScalerMode::off, MPX_SCALER_OFF}}));
static_assert(same<StateFormat>({{StateFormat::fp32, MPX_STATE_FORMAT_FP32},
                                 {StateFormat::bf16, MPX_STATE_FORMAT_BF16},
                                 {StateFormat::fp16, MPX_STATE_FORMAT_FP16},
                                 {StateFormat::fp8, MPX_STATE_FORMAT_FP8},
                                 {StateFormat::hif8, MPX_STATE_FORMAT_HIF8},
                                 {StateFormat::mxfp8, MPX_STATE_FORMAT_MXFP8},
                                 {StateFormat::adaptive8, MPX_STATE_FORMAT_ADAPTIVE8}}));
static_assert(same<MasterFormat>({{MasterFormat::fp32, MPX_MASTER_FORMAT_FP32},
                                  {MasterFormat::remainder, MPX_MASTER_FORMAT_REMAINDER}}));
static_assert(same<StateKind>({{StateKind::master, MPX_STATE_KIND_MASTER},
                               {StateKind::first_moment, MPX_STATE_KIND_FIRST_MOMENT},
                               {StateKind::second_moment, MPX_STATE_KIND_SECOND_MOMENT},
                               {StateKind::max_second_moment, MPX_STATE_KIND_MAX_SECOND_MOMENT}}));
static_assert(Device::kAutomatic == MPX_UNSET);

// Each name is a whole literal, and so ends with a zero.
template <class Enum>
const char* name_of(std::int32_t value) {
  if (value < 0 || value > kLast<Enum>) return nullptr;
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
}  // namespace mpx::capi

using namespace mpx;
using namespace mpx::capi;

const char* mpx_error_name(mpx_error_t code) {
  if (code == MPX_SUCCESS) return "success";
  const char* name = name_of<ErrorCode>(code);
  return name != nullptr ? name : "unknown";
}

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is a whole literal.
const char* mpx_version() { return version().data(); }

const char* mpx_dtype_name(mpx_dtype_t dtype) { return name_of<DType>(dtype); }
const char* mpx_op_name(mpx_op_t op) { return name_of<Op>(op); }
const char* mpx_wire_name(mpx_wire_t wire) { return name_of<Wire>(wire); }
const char* mpx_scaler_mode_name(mpx_scaler_mode_t mode) { return name_of<ScalerMode>(mode); }

const char* mpx_algorithm_name(mpx_algorithm_t algorithm) { return name_of<Algorithm>(algorithm); }

const char* mpx_state_format_name(mpx_state_format_t format) {
  return name_of<StateFormat>(format);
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
