// What a C program's binary depends on: names, defaults and the structs' layout.
#include <thread>

#include "capi/fixture.hpp"
#include "mpx/mpx.hpp"

namespace mpx::test {
namespace {

// A struct may gain fields after these, and nothing may move.
static_assert(offsetof(mpx_buffer_t, multiplier_pointer) == 40);
static_assert(offsetof(mpx_comm_options_t, device_index) == 36);
static_assert(sizeof(mpx_message_t) == 24);
static_assert(offsetof(mpx_transport_t, works_in_background) == 80);
static_assert(offsetof(mpx_comm_info_t, device_index) == 32);
static_assert(offsetof(mpx_counters_t, seconds_waiting) == 48);
static_assert(offsetof(mpx_reduce_options_t, feedback) == 64);
static_assert(offsetof(mpx_gather_options_t, feedback) == 56);
static_assert(offsetof(mpx_broadcast_options_t, status) == 24);
static_assert(offsetof(mpx_barrier_options_t, stream) == 8);
static_assert(offsetof(mpx_local_options_t, status) == 16);
static_assert(offsetof(mpx_norm_options_t, stream) == 48);
static_assert(offsetof(mpx_scaler_options_t, max_consecutive_skips) == 72);
static_assert(offsetof(mpx_scaler_stats_t, recent_mean_grad_norm) == 88);
static_assert(offsetof(mpx_unscale_options_t, feedback) == 48);
static_assert(offsetof(mpx_adamw_options_t, seed) == 88);
static_assert(offsetof(mpx_param_group_t, maximize) == 60);
static_assert(offsetof(mpx_parameter_t, in_norm) == 44);
static_assert(offsetof(mpx_step_info_t, grad_norm) == 16);
static_assert(offsetof(mpx_adamw_memory_t, bookkeeping) == 40);
static_assert(offsetof(mpx_step_times_t, gather) == 32);
static_assert(offsetof(mpx_named_buffer_t, per_rank) == 24);
static_assert(offsetof(mpx_manifest_info_t, buffers) == 32);
static_assert(offsetof(mpx_stored_buffer_t, loadable) == 32);

TEST(CTypes, TheDefaultsAreThoseOfCpp) {
  const AdamWOptions a;
  const mpx_adamw_options_t adamw = MPX_ADAMW_OPTIONS_INIT;
  EXPECT_EQ(adamw.master, static_cast<int>(a.master));
  EXPECT_EQ(adamw.grad_shard, static_cast<int>(a.grad_shard));
  // FieldsAre takes at most 16.
  EXPECT_THAT(
      std::tie(adamw.struct_size, adamw.lr, adamw.beta1, adamw.beta2, adamw.eps, adamw.weight_decay,
               adamw.amsgrad, adamw.maximize, adamw.max_grad_norm, adamw.norm_type, adamw.accum,
               adamw.wire, adamw.state, adamw.block_size, adamw.seed),
      testing::FieldsAre(sizeof adamw, a.lr, a.beta1, a.beta2, a.eps, a.weight_decay, a.amsgrad,
                         a.maximize, MPX_UNSET, a.norm_type, static_cast<int>(a.accum),
                         static_cast<int>(a.wire), static_cast<int>(a.state), a.block_size,
                         a.seed));
  const LossScalerOptions s;
  const mpx_scaler_options_t scaler = MPX_SCALER_OPTIONS_INIT;
  EXPECT_THAT(scaler,
              testing::FieldsAre(sizeof scaler, static_cast<int>(s.mode), s.init_scale,
                                 s.growth_factor, s.backoff_factor, s.growth_interval, s.min_scale,
                                 s.max_scale, s.hysteresis, s.max_consecutive_skips));
}

TEST(CTypes, NamesAreParsedAndGiven) {
  int32_t value = -1, index = -1;
  ASSERT_OK(mpx_parse_dtype("BFloat16", &value));
  EXPECT_EQ(value, MPX_DTYPE_BF16);
  ASSERT_OK(mpx_parse_device("cuda:3", &value, &index));
  EXPECT_EQ(value, MPX_DEVICE_CUDA);
  EXPECT_EQ(index, 3);
  EXPECT_FAILS(mpx_parse_wire("int4", &value), MPX_ERROR_INVALID_ARGUMENT, "mxfp8");
  EXPECT_STREQ(mpx_dtype_name(MPX_DTYPE_E5M2), "e5m2");
  EXPECT_STREQ(mpx_algorithm_name(MPX_ALGORITHM_TWO_LEVEL), "two_level");
  EXPECT_STREQ(mpx_error_name(MPX_ERROR_TIMEOUT), "timeout");
  EXPECT_STREQ(mpx_error_name(1000), "unknown");
  EXPECT_EQ(mpx_op_name(-1), nullptr);
  EXPECT_EQ(mpx_dtype_size(MPX_DTYPE_FP16), 2);
  EXPECT_EQ(mpx_dtype_size(1000), 0);
}

TEST(CTypes, ConvertRoundsOnceAndFlags) {
  Floats values = {1.5F, 1e6F};
  std::array<uint16_t, 2> bits = {};
  const mpx_buffer_t input = view(values);
  const mpx_buffer_t output = MPX_BUFFER_INIT(bits.data(), 2, MPX_DTYPE_FP16, MPX_MEMORY_HOST);
  mpx_result_t result = nullptr;
  ASSERT_OK(mpx_convert(&input, &output, nullptr, &result));
  EXPECT_TRUE(flag_of(result));
  EXPECT_THAT(bits, testing::ElementsAre(0x3e00, 0x7c00));

  mpx_local_options_t options = MPX_LOCAL_OPTIONS_INIT;
  ASSERT_OK(mpx_status_create(nullptr, &options.status));
  ASSERT_OK(mpx_convert(&input, &output, &options, nullptr));
  int found_inf = 0;
  ASSERT_OK(mpx_status_found_inf(options.status, &found_inf));
  EXPECT_EQ(found_inf, 1);
  mpx_status_destroy(options.status);
}

TEST(CTypes, EachThreadHasItsOwnLastError) {
  EXPECT_EQ(mpx_barrier(nullptr, nullptr, nullptr), MPX_ERROR_INVALID_ARGUMENT);
  std::thread([] {
    EXPECT_STREQ(mpx_last_error(), "");
    EXPECT_EQ(mpx_result_wait(nullptr), MPX_ERROR_INVALID_ARGUMENT);
  }).join();
  EXPECT_STREQ(mpx_last_error(), "mpx_barrier: comm is null");
}

}  // namespace
}  // namespace mpx::test
