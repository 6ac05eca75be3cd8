#include "step/model.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "job/timing.hpp"
#include "oracle/problem.hpp"

namespace mpx::bench {
namespace {

constexpr std::size_t kBucketBytes = std::size_t{1} << 20;
constexpr std::size_t kGpuBucketBytes = std::size_t{25} << 20;
constexpr float kLossScale = 1024;
constexpr float kWeightRange = 0.02F;
constexpr float kGradientRange = 0.01F * kLossScale;
constexpr std::uint64_t kWeightSeed = ~std::uint64_t{0};
constexpr std::size_t kPeriod = oracle::kPrimePeriod;

// A folder with a new name, which rank 0 makes and removes.
class Scratch {
 public:
  Scratch(const Job& job, const std::string& directory)
      : owned_(job.is_first()), path_(directory + "/mpx-bench-XXXXXX") {
    const bool failed = owned_ && mkdtemp(path_.data()) == nullptr;
    job.refuse_if(failed ? "cannot write in " + directory + ": " +
                               std::generic_category().message(errno)
                         : "");
    path_ = job.first_text(owned_ ? path_ : "");
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    if (owned_) std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  bool owned_;
  std::string path_;
};

}  // namespace

Model::Model(Job& job, const Communicator& comm, const Shapes& model, const StepSettings& settings)
    : job_(job),
      fresh_gradients_(model.parameters(), settings.dtype, job.gpu()),
      gradients_(model.parameters(), settings.dtype, job.gpu()),
      weights_(model.parameters(), settings.dtype, job.gpu()),
      baseline_weights_(model.parameters(), settings.dtype, job.gpu()) {
  fresh_gradients_.fill(job.rank(), kGradientRange);
  weights_.fill(kWeightSeed, kWeightRange);
  baseline_weights_.fill(kWeightSeed, kWeightRange);
  refill();
  std::vector<Parameter> parameters;
  parameters.reserve(model.counts.size());
  std::size_t first = 0;
  for (const std::size_t count : model.counts) {
    parameters.push_back({"tensor" + std::to_string(parameters.size()), weights_.part(first, count),
                          gradients_.part(first, count)});
    first += count;
  }
  const AdamWOptions options{.max_grad_norm = 1, .state = settings.state};
  baseline_.emplace(baseline_weights_, gradients_, options, job);
  meter_.start();
  scaler_.emplace(comm,
                  LossScalerOptions{.mode = ScalerMode::static_scale, .init_scale = kLossScale});
  adam_.emplace(comm, std::move(parameters), options);
  meter_.stop();
}

void Model::refill() {
  if (job_.gpu() != nullptr)
    return job_.gpu()->copy(gradients_.all().data, fresh_gradients_.all().data, gradients_.bytes());
  std::memcpy(gradients_.all().data, fresh_gradients_.all().data, gradients_.bytes());
}

double Model::sample(Contender contender) {
  refill();
  if (job_.gpu() != nullptr) job_.gpu()->wait();
  if (contender == copy)
    return time_between_barriers(job_, /*has_deadline=*/true, [&] { refill(); });
  StepTimes& phases = phases_[contender].emplace_back();
  if (contender != own) {
    const std::size_t bucket = job_.gpu() != nullptr ? kGpuBucketBytes : kBucketBytes;
    const double seconds = time_between_barriers(job_, /*has_deadline=*/false, [&] {
      baseline_->step(kLossScale, contender == bucketed ? bucket : gradients_.bytes());
    });
    phases = baseline_->times();
    return seconds;
  }
  meter_.start();
  const double seconds = time_between_barriers(job_, /*has_deadline=*/true, [&] {
    skipped_ |= !adam_->step(*scaler_, job_.stream()).applied();
  });
  meter_.stop();
  phases = adam_->times();
  return seconds;
}

Model::RoundTrip Model::time_checkpoint(const std::string& directory) {
  const Scratch folder(job_, directory);
  meter_.start();
  const RoundTrip times = {
      time_between_barriers(job_, true, [&] { save_checkpoint(folder.path(), *adam_, *scaler_); }),
      time_between_barriers(job_, true, [&] { load_checkpoint(folder.path(), *adam_, *scaler_); })};
  meter_.stop();
  return {job_.reduced(times.save, MPI_MAX), job_.reduced(times.load, MPI_MAX)};
}

double Model::distance() {
  refill();
  while (scaler_->stats().steps < baseline_->steps())
    skipped_ |= !adam_->step(*scaler_, job_.stream()).applied();
  if (job_.gpu() != nullptr) job_.gpu()->wait();
  const std::size_t total = weights_.all().count;
  const Array start(std::min(kPeriod, total), weights_.all().dtype);
  start.fill(kWeightSeed, kWeightRange);
  const std::vector<float> initial = start.values(0, start.all().count);
  double apart = 0;
  double moved = 0;
  std::uint64_t hash = 0;
  for (std::size_t first = 0; first < total; first += kPeriod) {
    const std::size_t count = std::min(kPeriod, total - first);
    const std::vector<float> ours = weights_.values(first, count);
    const std::vector<float> theirs = baseline_weights_.values(first, count);
    hash = XXH3_64bits_withSeed(ours.data(), count * sizeof(float), hash);
    for (std::size_t i = 0; i < count; ++i) {
      apart += std::pow(double{ours[i]} - theirs[i], 2);
      moved += std::pow(double{theirs[i]} - initial[i], 2);
    }
  }
  const bool alike = job_.all_same(hash);
  const double ratio = std::sqrt(apart / moved);
  return job_.reduced(alike && !skipped_ && !std::isnan(ratio) ? ratio : double{INFINITY}, MPI_MAX);
}

}  // namespace mpx::bench
