// The two small kernels that take the host out of a step. Each is one block, and its arithmetic is
// the host's own source.
#include <cstring>

#include "kernels/cuda/decide.hpp"
#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/memory.cuh"

namespace mpx::detail::gpu {
namespace {

__global__ __launch_bounds__(kThreads) void open_step(const __grid_constant__ Opening opening) {
  if (threadIdx.x != 0) return;
  const double inverse = 1.0 / __ldcg(&opening.scaler->published);
  store_struct(opening.factors, {static_cast<float>(inverse / opening.divisor),
                                 {static_cast<float>(1 / inverse), static_cast<float>(inverse)}});
  if (opening.status != nullptr) store_status(opening.status, {});
}

// The scaler's state in shared memory, where one thread can work on it as the host does. All of the
// block's threads call fetch() and put_back().
class SharedScaler {
 public:
  MPX_LANE void fetch(const ScalerState* from) {
    for (unsigned i = threadIdx.x; i < kWords; i += kThreads) {
      const std::uint64_t word = __ldcg(reinterpret_cast<const std::uint64_t*>(from) + i);
      std::memcpy(&bytes_[i * sizeof word], &word, sizeof word);
    }
  }
  MPX_LANE void put_back(ScalerState* to) const {
    for (unsigned i = threadIdx.x; i < kWords; i += kThreads) {
      std::uint64_t word = 0;
      std::memcpy(&word, &bytes_[i * sizeof word], sizeof word);
      __stcg(reinterpret_cast<std::uint64_t*>(to) + i, word);
    }
  }
  MPX_LANE ScalerState& get() { return *reinterpret_cast<ScalerState*>(bytes_.data()); }

 private:
  static constexpr unsigned kWords = sizeof(ScalerState) / sizeof(std::uint64_t);

  alignas(ScalerState) std::array<std::byte, sizeof(ScalerState)> bytes_;
};

MPX_LANE float lr_factor_of(const Reports& reports, std::size_t rank) {
  return reports.lr_factors != nullptr ? __ldcg(reports.lr_factors + rank) : 1;
}

MPX_LANE PartialNorm norm_of(const Decision& decision, std::size_t rank) {
  if (decision.norm_type == 2) return {1, __ldcg(&decision.reports.statuses[rank].sum_of_squares)};
  const ShardSums& sums = decision.reports.sums[rank];
  return partial_norm(decision.norm_type, __ldcg(&sums.first), __ldcg(&sums.second));
}

// A step with a failure or a wrong argument leaves the scaler alone too.
MPX_LANE void give_verdict(const Decision& decision, ScalerState& scaler) {
  const Reports& reports = decision.reports;
  StatusData verdict = {.failed = __ldcg(&decision.own->failed)};
  double other_squares = 0;
  for (std::size_t rank = 0; rank < reports.count; ++rank) {
    verdict.add(load_status(reports.statuses + rank));
    if (reports.sums != nullptr) other_squares += __ldcg(&reports.sums[rank].other_squares);
    const float factor = lr_factor_of(reports, rank);
    if (!is_lr_factor(factor)) verdict.epoch |= kBadLrFactor;
    if (factor != lr_factor_of(reports, 0)) verdict.epoch |= kUnequalLrFactors;
  }
  const double exact = ExactSum::total(
      reports.sums != nullptr ? reports.count : 0, [&](std::size_t rank, unsigned digit) {
        return __ldcg(reports.sums[rank].exact.digits.data() + digit);
      });
  const double norm = whole_norm(
      reports.count, [&](std::size_t rank) { return norm_of(decision, rank); }, exact,
      decision.norm_type);
  const Judgement judgement = judge(verdict.found_inf != 0, norm, other_squares, decision.max_norm);
  const bool is_void = verdict.failed != 0 || verdict.epoch != 0;
  if (!is_void && decision.scaler != nullptr) {
    scaler.end_step(judgement.found_inf, judgement.norm);
    scaler.published = scaler.current_scale();
    if (scaler.at_floor) verdict.epoch |= kAtFloor;
    if (scaler.has_diverged()) verdict.epoch |= kDiverged;
  }
  verdict.found_inf = is_void || judgement.found_inf ? 1 : 0;
  verdict.sum_of_squares = judgement.norm;
  store_status(decision.verdict, verdict);
  __stcg(decision.clip, judgement.clip);
}

__global__ __launch_bounds__(kThreads) void decide(const __grid_constant__ Deciding deciding) {
  __shared__ SharedScaler scaler;
  const Decision& decision = deciding.decision;
  if (deciding.is_first) {
    if (decision.scaler != nullptr) scaler.fetch(decision.scaler);
    __syncthreads();
    if (threadIdx.x == 0) give_verdict(decision, scaler.get());
    __syncthreads();
    if (decision.scaler != nullptr) scaler.put_back(decision.scaler);
  }
  if (threadIdx.x >= deciding.entry_count || __ldcg(&decision.verdict->found_inf) != 0) return;
  const Deciding::Entry& entry = deciding.entries[threadIdx.x];
  const std::int64_t step = __ldcg(decision.steps + entry.parameter) + 1;
  __stcg(decision.steps + entry.parameter, step);
  store_struct(decision.coefficients + entry.parameter,
               coefficients_of(deciding.groups[entry.group], entry.seed, step,
                               __ldcg(decision.clip), lr_factor_of(decision.reports, 0)));
}
static_assert(std::tuple_size_v<decltype(Deciding::entries)> <= kThreads);

}  // namespace

Kernel open_kernel() { return kernel_of(open_step); }

Kernel decide_kernel() { return kernel_of(decide); }

}  // namespace mpx::detail::gpu
