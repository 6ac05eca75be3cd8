#include "trainee.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "oracle/problem.hpp"
#include "timing.hpp"

namespace mpx::bench {
namespace {

constexpr std::size_t kBucketBytes = std::size_t{1} << 20;
constexpr float kLossScale = 1024;
constexpr float kWeightRange = 0.02F;
constexpr float kGradientRange = 0.01F * kLossScale;
constexpr std::uint64_t kWeightSeed = ~std::uint64_t{0};
constexpr std::size_t kPeriod = oracle::kPrimePeriod;

// Uniform within `range`, and repeating.
void fill(const Array& array, std::uint64_t seed, float range) {
  std::vector<float> values(kPeriod);
  for (std::size_t i = 0; i < kPeriod; ++i)
    values[i] =
        static_cast<float>(static_cast<std::int32_t>(oracle::mix(seed, i))) * 0x1p-31F * range;
  for (std::size_t first = 0; first < array.all().count; first += kPeriod) {
    const std::size_t count = std::min(kPeriod, array.all().count - first);
    convert({values.data(), count}, array.part(first, count));
  }
}

std::vector<float> widened(const Buffer& elements) {
  std::vector<float> values(elements.count);
  convert(elements, {values.data(), values.size()});
  return values;
}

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

Trainee::Trainee(const Job& job, const Communicator& comm, const Model& model,
                 const StepSettings& settings)
    : job_(job),
      fresh_gradients_(model.parameters(), settings.dtype),
      gradients_(model.parameters(), settings.dtype),
      weights_(model.parameters(), settings.dtype),
      baseline_weights_(model.parameters(), settings.dtype) {
  fill(fresh_gradients_, job.rank(), kGradientRange);
  fill(weights_, kWeightSeed, kWeightRange);
  fill(baseline_weights_, kWeightSeed, kWeightRange);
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
  baseline_.emplace(baseline_weights_, gradients_, options, job.size());
  meter_.start();
  scaler_.emplace(comm,
                  LossScalerOptions{.mode = ScalerMode::static_scale, .init_scale = kLossScale});
  adam_.emplace(comm, std::move(parameters), options);
  meter_.stop();
}

void Trainee::refill() {
  std::memcpy(gradients_.all().data, fresh_gradients_.all().data, gradients_.bytes());
}

double Trainee::sample(Contender contender) {
  refill();
  if (contender == copy)
    return time_between_barriers(job_, /*has_deadline=*/true, [&] { refill(); });
  StepTimes& phases = phases_[contender].emplace_back();
  if (contender != own) {
    const std::size_t bucket_bytes = contender == bucketed ? kBucketBytes : gradients_.bytes();
    return time_between_barriers(job_, /*has_deadline=*/false,
                                 [&] { phases = baseline_->step(kLossScale, bucket_bytes); });
  }
  meter_.start();
  const double seconds = time_between_barriers(
      job_, /*has_deadline=*/true, [&] { skipped_ |= !adam_->step(*scaler_).applied(); });
  meter_.stop();
  phases = adam_->times();
  return seconds;
}

Trainee::RoundTrip Trainee::time_checkpoint(const std::string& directory) {
  const Scratch folder(job_, directory);
  meter_.start();
  const RoundTrip times = {
      time_between_barriers(job_, true, [&] { save_checkpoint(folder.path(), *adam_, *scaler_); }),
      time_between_barriers(job_, true, [&] { load_checkpoint(folder.path(), *adam_, *scaler_); })};
  meter_.stop();
  return {job_.reduced(times.save, MPI_MAX), job_.reduced(times.load, MPI_MAX)};
}

double Trainee::distance() {
  refill();
  while (scaler_->stats().steps < baseline_->steps()) skipped_ |= !adam_->step(*scaler_).applied();
  const std::size_t total = weights_.all().count;
  const Array start(std::min(kPeriod, total), weights_.all().dtype);
  fill(start, kWeightSeed, kWeightRange);
  const std::vector<float> initial = widened(start.all());
  double apart = 0;
  double moved = 0;
  for (std::size_t first = 0; first < total; first += kPeriod) {
    const std::size_t count = std::min(kPeriod, total - first);
    const std::vector<float> ours = widened(weights_.part(first, count));
    const std::vector<float> theirs = widened(baseline_weights_.part(first, count));
    for (std::size_t i = 0; i < count; ++i) {
      apart += std::pow(double{ours[i]} - theirs[i], 2);
      moved += std::pow(double{theirs[i]} - initial[i], 2);
    }
  }
  const bool alike = job_.all_same(XXH3_64bits(weights_.all().data, weights_.bytes()));
  const double ratio = std::sqrt(apart / moved);
  return job_.reduced(alike && !skipped_ && !std::isnan(ratio) ? ratio : double{INFINITY}, MPI_MAX);
}

}  // namespace mpx::bench
