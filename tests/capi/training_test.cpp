// The scaler, the optimizer and checkpoints, through the C API.
#include <array>
#include <cmath>

#include "capi/fixture.hpp"
#include "support/folder.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::FloatEq;
using testing::FloatNear;

std::string path_on_rank_0(const TemporaryFolder& folder) {
  std::string path = folder.path();
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  return path;
}

class CTraining : public CApi {
 protected:
  static constexpr size_t kCount = 400;

  void SetUp() override {
    CApi::SetUp();
    mpx_scaler_options_t scaling = MPX_SCALER_OPTIONS_INIT;
    scaling.init_scale = 8;
    ASSERT_OK(mpx_scaler_create(comm, &scaling, &scaler));

    const std::array values = {view(weight), view(bias)};
    const mpx_buffer_t slope = view(gradient);
    std::array<mpx_parameter_t, 2> parameters = {
        mpx_parameter_t MPX_PARAMETER_INIT("weight", values.data(), &slope),
        mpx_parameter_t MPX_PARAMETER_INIT("bias", &values[1], &slope)};
    parameters[1].group = "no decay";
    mpx_param_group_t group = MPX_PARAM_GROUP_INIT("no decay");
    group.weight_decay = 0;
    mpx_adamw_options_t options = MPX_ADAMW_OPTIONS_INIT;
    options.lr = 0.25;
    options.weight_decay = 0.5;
    options.state = MPX_STATE_FORMAT_FP32;
    ASSERT_OK(mpx_adamw_create(comm, parameters.data(), 2, &group, 1, &options, &adamw));
    gradient.assign(kCount, 8 * own());
  }

  // In the order that C++ would not choose.
  void TearDown() override {
    CApi::TearDown();
    mpx_scaler_destroy(scaler);
    mpx_adamw_destroy(adamw);
  }

  // Adam's first step moves each weight by lr, after the decay.
  void expect_one_step() const {
    EXPECT_THAT(weight, Each(FloatNear(1 - 0.125F - 0.25F, 1e-6F)));
    EXPECT_THAT(bias, Each(FloatNear(1 - 0.25F, 1e-6F)));
  }

  [[nodiscard]] float scale() const {
    float value = 0;
    EXPECT_EQ(mpx_scaler_scale(scaler, &value), MPX_SUCCESS);
    return value;
  }

  Floats weight = Floats(kCount, 1), bias = weight, gradient = weight;
  mpx_scaler_t scaler = nullptr;
  mpx_adamw_t adamw = nullptr;
};

TEST_F(CTraining, AQueuedStepTakesItsFactorAndGivesItsResult) {
  const float* scale_at = nullptr;
  ASSERT_OK(mpx_scaler_scale_on(scaler, comm, &scale_at));
  EXPECT_EQ(*scale_at, 8);
  ASSERT_OK(mpx_adamw_set_lr(adamw, 1));
  const float factor = 0.25;
  mpx_step_info_t info = MPX_STEP_INFO_INIT;
  for (const bool overflows : {false, true}) {
    mpx_result_t result = nullptr;
    ASSERT_OK(mpx_adamw_queue_step(adamw, scaler, &factor, nullptr, &result));
    ASSERT_OK(mpx_result_step_info(result, &info));
    int found_inf = 0;
    ASSERT_OK(mpx_result_found_inf(result, &found_inf));
    mpx_result_destroy(result);
    EXPECT_EQ(info.found_inf, overflows);
    EXPECT_EQ(found_inf, overflows);
    expect_one_step();
    gradient[0] = INFINITY;
  }
  EXPECT_EQ(*scale_at, 4);
}

TEST_F(CTraining, AStepIsAdamWOnTheUnscaledMean) {
  mpx_step_info_t info = MPX_STEP_INFO_INIT;
  ASSERT_OK(mpx_adamw_step(adamw, scaler, nullptr, &info));
  expect_one_step();
  EXPECT_EQ(info.found_inf, 0);
  EXPECT_NEAR(info.grad_norm, mean() * std::sqrt(2.0 * kCount), 1e-3);

  Floats moment(kCount);
  const mpx_buffer_t output = view(moment);
  ASSERT_OK(mpx_adamw_gather_state(adamw, 1, MPX_STATE_KIND_FIRST_MOMENT, &output));
  EXPECT_THAT(moment, Each(FloatNear(0.1F * mean(), 1e-6F)));
  mpx_adamw_memory_t memory = MPX_ADAMW_MEMORY_INIT;
  ASSERT_OK(mpx_adamw_get_memory(adamw, &memory));
  EXPECT_EQ(memory.total, memory.moments + memory.master + memory.gradients + memory.bookkeeping);
}

TEST_F(CTraining, AStepInPartsOverlapsItsBuckets) {
  size_t index = 0;
  ASSERT_OK(mpx_adamw_index_of(adamw, "bias", &index));
  mpx_result_t transfer = nullptr;
  ASSERT_OK(mpx_adamw_reduce_async(adamw, &index, 1, scaler, nullptr, &transfer));
  ASSERT_OK(mpx_result_wait(transfer));
  mpx_result_destroy(transfer);
  ASSERT_OK(mpx_adamw_finish(adamw, scaler, nullptr, nullptr));
  int applied = 0;
  ASSERT_OK(mpx_adamw_apply(adamw, scaler, nullptr, &applied));
  EXPECT_EQ(applied, 1);
  expect_one_step();
}

TEST_F(CTraining, AnOverflowOnOneRankSkipsTheStepOnAll) {
  if (last()) gradient[0] = NAN;
  mpx_step_info_t info = MPX_STEP_INFO_INIT;
  ASSERT_OK(mpx_adamw_step(adamw, scaler, nullptr, &info));
  EXPECT_EQ(info.found_inf, 1);
  EXPECT_THAT(weight, Each(1));
  mpx_scaler_stats_t stats = MPX_SCALER_STATS_INIT;
  ASSERT_OK(mpx_scaler_get_stats(scaler, &stats));
  EXPECT_EQ(stats.scale, 4);
  EXPECT_EQ(stats.overflows, 1);
  EXPECT_EQ(stats.last_found_inf, 1);
}

TEST_F(CTraining, AStepThatOneRankGetsWrongChangesNothing) {
  mpx_step_info_t info = MPX_STEP_INFO_INIT;
  if (last()) info.struct_size = 3;
  EXPECT_FAILS(mpx_adamw_step(adamw, scaler, nullptr, &info), MPX_ERROR_INVALID_ARGUMENT,
               "struct_size 3");
  ASSERT_OK(mpx_adamw_step(adamw, scaler, nullptr, nullptr));
  expect_one_step();
}

TEST_F(CTraining, GroupsAndOptionsCanBeReadAndChanged) {
  mpx_param_group_t group = MPX_PARAM_GROUP_INIT("no decay");
  ASSERT_OK(mpx_adamw_get_group(adamw, &group));
  EXPECT_EQ(group.weight_decay, 0);
  EXPECT_EQ(group.lr, MPX_UNSET);
  group.lr = 0.5;
  ASSERT_OK(mpx_adamw_set_group(adamw, &group));
  mpx_adamw_options_t options = MPX_ADAMW_OPTIONS_INIT;
  ASSERT_OK(mpx_adamw_get_options(adamw, &options));
  options.maximize = 1;
  ASSERT_OK(mpx_adamw_set_options(adamw, &options));
  ASSERT_OK(mpx_adamw_set_gradient(adamw, 0, nullptr));
  ASSERT_OK(mpx_adamw_step(adamw, nullptr, nullptr, nullptr));
  EXPECT_THAT(weight, Each(1));
  EXPECT_THAT(bias, Each(FloatNear(1.5F, 1e-6F)));
  group.name = "other";
  EXPECT_FAILS(mpx_adamw_set_group(adamw, &group), MPX_ERROR_INVALID_ARGUMENT, "no group 'other'");
}

TEST_F(CTraining, TheScalerServesAnotherOptimizer) {
  const mpx_buffer_t buffer = view(gradient);
  ASSERT_OK(mpx_scaler_allreduce(scaler, &buffer, &buffer, 1, nullptr, nullptr));
  EXPECT_THAT(gradient, Each(FloatEq(mean())));
  float norm = 0;
  ASSERT_OK(mpx_scaler_clip_grad_norm(scaler, &buffer, 1, 10, nullptr, &norm));
  EXPECT_NEAR(norm, 20 * mean(), 1e-3);
  EXPECT_THAT(gradient, Each(FloatNear(0.5F, 1e-5F)));
  ASSERT_OK(mpx_scaler_record(scaler, last()));
  int clean = 1;
  ASSERT_OK(mpx_scaler_update(scaler, &clean));
  EXPECT_EQ(clean, 0);

  const char* json = nullptr;
  ASSERT_OK(mpx_scaler_save_state(scaler, &json));
  ASSERT_OK(mpx_scaler_reset(scaler));
  EXPECT_EQ(scale(), 8);
  ASSERT_OK(mpx_scaler_load_state(scaler, json));
  EXPECT_EQ(scale(), 4);
  EXPECT_EQ(mpx_scaler_load_state(scaler, "{"), MPX_ERROR_FORMAT);
}

TEST_F(CTraining, OneRanksBadAsynchronousBucketSkipsTheStepOnAll) {
  const mpx_buffer_t buffer = view(gradient);
  mpx_unscale_options_t options = MPX_UNSCALE_OPTIONS_INIT;
  options.async = 1;
  EXPECT_EQ(mpx_scaler_allreduce(scaler, last() ? nullptr : &buffer, &buffer, 1, &options, nullptr),
            last() ? MPX_ERROR_INVALID_ARGUMENT : MPX_SUCCESS);
  EXPECT_EQ(mpx_scaler_found_inf(scaler, nullptr), MPX_ERROR_INVALID_ARGUMENT);
  int clean = 1;
  ASSERT_OK(mpx_scaler_update(scaler, &clean));
  EXPECT_EQ(clean, 0);
  expect_usable(comm);
}

TEST_F(CTraining, ACheckpointRestoresTheWeightsAndListsItsContents) {
  const TemporaryFolder folder;
  const std::string path = path_on_rank_0(folder);
  mpx_manifest_t manifest = nullptr;
  ASSERT_OK(mpx_checkpoint_inspect(path.c_str(), comm, &manifest));
  EXPECT_EQ(manifest, nullptr);
  EXPECT_EQ(mpx_checkpoint_load(path.c_str(), adamw, scaler, nullptr, 0, nullptr), MPX_ERROR_FILE);

  Floats position = {own()};
  const mpx_buffer_t buffer = view(position);
  mpx_named_buffer_t named = MPX_NAMED_BUFFER_INIT("position", &buffer);
  named.per_rank = 1;
  ASSERT_OK(mpx_adamw_step(adamw, scaler, nullptr, nullptr));
  ASSERT_OK(mpx_checkpoint_save(path.c_str(), adamw, scaler, &named, 1));
  ASSERT_OK(mpx_adamw_step(adamw, scaler, nullptr, nullptr));
  position[0] = 0;
  ASSERT_OK(mpx_checkpoint_load(path.c_str(), adamw, scaler, &named, 1, &manifest));
  const auto kept = owned(manifest, mpx_manifest_destroy);
  expect_one_step();
  EXPECT_EQ(position[0], own());
  int64_t steps = 0;
  ASSERT_OK(mpx_adamw_get_step_count(adamw, 0, &steps));
  EXPECT_EQ(steps, 1);

  mpx_manifest_info_t info = MPX_MANIFEST_INFO_INIT;
  ASSERT_OK(mpx_manifest_get_info(manifest, &info));
  EXPECT_THAT(info, testing::FieldsAre(sizeof info, 1, size, 1, 2, 1));
  mpx_stored_buffer_t stored = MPX_STORED_BUFFER_INIT;
  ASSERT_OK(mpx_manifest_get_buffer(manifest, 0, &stored));
  EXPECT_THAT(stored, testing::FieldsAre(sizeof stored, testing::StrEq("position"), 1,
                                         MPX_DTYPE_FP32, 1, 1));
  const char* name = nullptr;
  ASSERT_OK(mpx_manifest_parameter_name(manifest, 1, &name));
  EXPECT_STREQ(name, "bias");
  EXPECT_FAILS(mpx_manifest_parameter_name(manifest, 2, &name), MPX_ERROR_INVALID_ARGUMENT,
               "the checkpoint has 2");
  ASSERT_OK(mpx_barrier(comm, nullptr, nullptr));
}

TEST_F(CTraining, ACheckpointOfAnotherShapeIsRefusedByName) {
  const TemporaryFolder folder;
  const std::string path = path_on_rank_0(folder);
  const auto shaped = [&](const std::array<size_t, 2>& shape) {
    const mpx_buffer_t value = view(weight);
    mpx_parameter_t parameter = MPX_PARAMETER_INIT("weight", &value, nullptr);
    parameter.shape = shape.data();
    parameter.shape_length = shape.size();
    mpx_adamw_t made = nullptr;
    EXPECT_EQ(mpx_adamw_create(comm, &parameter, 1, nullptr, 0, nullptr, &made), MPX_SUCCESS);
    return owned(made, mpx_adamw_destroy);
  };
  ASSERT_OK(mpx_checkpoint_save(path.c_str(), shaped({4, 100}).get(), nullptr, nullptr, 0));
  ASSERT_OK(
      mpx_checkpoint_load(path.c_str(), shaped({4, 100}).get(), nullptr, nullptr, 0, nullptr));
  EXPECT_FAILS(
      mpx_checkpoint_load(path.c_str(), shaped({100, 4}).get(), nullptr, nullptr, 0, nullptr),
      MPX_ERROR_MISMATCH, "'weight' has the shape [100, 4], but [4, 100] in the checkpoint");
  ASSERT_OK(mpx_barrier(comm, nullptr, nullptr));
}

TEST_F(CApi, TrainsLeanInMicroBatchesAndExports) {
  std::vector<float> weight(400);
  std::vector<float> gradient(400);
  const mpx_buffer_t value = view(weight);
  const mpx_buffer_t slope = view(gradient);
  const mpx_parameter_t parameter = MPX_PARAMETER_INIT("weight", &value, &slope);
  mpx_adamw_options_t options = MPX_ADAMW_OPTIONS_INIT;
  options.state = MPX_STATE_FORMAT_ADAPTIVE8;
  options.master = MPX_MASTER_FORMAT_REMAINDER;
  options.grad_shard = MPX_DTYPE_BF16;
  mpx_adamw_t adamw = nullptr;
  ASSERT_OK(mpx_adamw_create(comm, &parameter, 1, nullptr, 0, &options, &adamw));
  for (const float each : {1.0F, 3.0F}) {
    std::ranges::fill(gradient, each);
    ASSERT_OK(mpx_adamw_accumulate(adamw, nullptr));
  }
  mpx_step_info_t info = MPX_STEP_INFO_INIT;
  ASSERT_OK(mpx_adamw_step(adamw, nullptr, nullptr, &info));
  EXPECT_EQ(info.grad_norm, 2 * 20);
  options = MPX_ADAMW_OPTIONS_INIT;
  ASSERT_OK(mpx_adamw_get_options(adamw, &options));
  EXPECT_EQ(options.master, MPX_MASTER_FORMAT_REMAINDER);
  EXPECT_EQ(options.grad_shard, MPX_DTYPE_BF16);

  const TemporaryFolder folder;
  const std::string path = path_on_rank_0(folder);
  const std::string file = folder.path() / "weights";
  ASSERT_OK(mpx_checkpoint_save(path.c_str(), adamw, nullptr, nullptr, 0));
  ASSERT_OK(mpx_checkpoint_verify(path.c_str()));
  ASSERT_OK(mpx_checkpoint_export(path.c_str(), file.c_str(), 0));
  EXPECT_TRUE(
      read_file(file).ends_with(std::string(reinterpret_cast<const char*>(weight.data()), 1600)));
  EXPECT_FAILS(mpx_checkpoint_export(path.c_str(), file.c_str(), 0), MPX_ERROR_FILE, "exists");
  MPI_Barrier(MPI_COMM_WORLD);
  mpx_adamw_destroy(adamw);
}

}  // namespace
}  // namespace mpx::test
