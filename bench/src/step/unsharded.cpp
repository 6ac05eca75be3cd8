#include "step/unsharded.hpp"

#include <algorithm>
#include <chrono>
#include <climits>
#include <cmath>
#include <type_traits>
#include <utility>

#include "baselines/baselines.hpp"
#include "mpx/local.hpp"
#include "oracle/device_memory.hpp"
#include "step/unsharded_pass.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "step/unsharded.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace mpx::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T, class Tag>
HWY_INLINE auto load(Tag tag, const void* from, std::size_t i) {
  const auto stored = hn::LoadU(hn::Rebind<T, Tag>(), static_cast<const T*>(from) + i);
  if constexpr (sizeof(T) == sizeof(float)) {
    return stored;
  } else {
    return hn::PromoteTo(tag, stored);
  }
}

template <class T, class Tag>
HWY_INLINE void store(Tag tag, hn::Vec<Tag> value, void* to, std::size_t i) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    // Highway truncates, so half a place is added first.
    const hn::RebindToUnsigned<Tag> bits;
    value = hn::BitCast(tag, hn::Add(hn::BitCast(bits, value), hn::Set(bits, 0x8000)));
  }
  if constexpr (sizeof(T) != sizeof(float)) {
    const hn::Rebind<T, Tag> narrow;
    hn::StoreU(hn::DemoteTo(narrow, value), narrow, static_cast<T*>(to) + i);
  }
}

template <class T>
double squares_of(const Buffer& buffer) {
  const hn::ScalableTag<float> tag;
  const void* const gradients = buffer.data;
  const std::size_t count = buffer.count;
  std::size_t i = 0;
  const std::size_t lanes = hn::Lanes(tag);
  double total = 0;
  for (; i + 256 * lanes <= count; i += 256 * lanes) {
    auto even = hn::Zero(tag);
    auto odd = hn::Zero(tag);
    for (std::size_t j = i; j < i + 256 * lanes; j += 2 * lanes) {
      __builtin_prefetch(static_cast<const T*>(gradients) + j + 1024);
      even = hn::MulAdd(load<T>(tag, gradients, j), load<T>(tag, gradients, j), even);
      odd = hn::MulAdd(load<T>(tag, gradients, j + lanes), load<T>(tag, gradients, j + lanes), odd);
    }
    total += hn::GetLane(hn::SumOfLanes(tag, hn::Add(even, odd)));
  }
  for (const hn::CappedTag<float, 1> one; i < count; ++i)
    total += std::pow(hn::GetLane(load<T>(one, gradients, i)), 2);
  return total;
}

// Takes whole vectors from `next`, and moves it past them.
template <class T, class Tag>
HWY_INLINE void update(Tag tag, const Pass pass, std::size_t& next) {
  const auto all = [&](float value) HWY_ATTR { return hn::Set(tag, value); };
  std::size_t i = next;
  for (; i + hn::Lanes(tag) <= pass.weights.count; i += hn::Lanes(tag)) {
    const auto g = hn::Mul(load<T>(tag, pass.gradients, i), all(pass.factor));
    const auto m = hn::MulAdd(hn::LoadU(tag, pass.first + i), all(pass.beta1),
                              hn::Mul(g, all(1 - pass.beta1)));
    const auto v = hn::MulAdd(hn::LoadU(tag, pass.second + i), all(pass.beta2),
                              hn::Mul(hn::Mul(g, g), all(1 - pass.beta2)));
    const auto ratio = hn::Div(m, hn::Add(hn::Sqrt(v), all(pass.eps)));
    const auto w = hn::NegMulAdd(ratio, all(pass.step_size),
                                 hn::Mul(hn::LoadU(tag, pass.master + i), all(pass.decay)));
    hn::StoreU(m, tag, pass.first + i);
    hn::StoreU(v, tag, pass.second + i);
    hn::StoreU(w, tag, pass.master + i);
    store<T>(tag, w, pass.weights.data, i);
  }
  next = i;
}

template <class T>
void update_all(const Pass& pass) {
  std::size_t next = 0;
  update<T>(hn::ScalableTag<float>(), pass, next);
  update<T>(hn::CappedTag<float, 1>(), pass, next);
}

double sum_of_squares(const Buffer& gradients) {
  if (gradients.dtype == DType::fp32) return squares_of<float>(gradients);
  return gradients.dtype == DType::bf16 ? squares_of<hwy::bfloat16_t>(gradients)
                                        : squares_of<hwy::float16_t>(gradients);
}

void run_pass(const Pass& pass) {
  if (pass.weights.dtype == DType::fp32) update_all<float>(pass);
  if (pass.weights.dtype == DType::bf16) update_all<hwy::bfloat16_t>(pass);
  if (pass.weights.dtype == DType::fp16) update_all<hwy::float16_t>(pass);
}

}  // namespace mpx::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::bench {

HWY_EXPORT(sum_of_squares);
HWY_EXPORT(run_pass);

UnshardedAdamW::UnshardedAdamW(const Array& weights, const Array& gradients,
                               const AdamWOptions& options, Job& job)
    : weights_(weights),
      gradients_(gradients),
      options_(options),
      gpu_(job.gpu()),
      nccl_(gpu_ != nullptr ? &job.nccl() : nullptr),
      ranks_(job.size()),
      master_(weights.all().dtype == DType::fp32 ? weights
                                                 : Array(weights.all().count, DType::fp32, gpu_)),
      first_(weights.all().count, DType::fp32, gpu_),
      second_(weights.all().count, DType::fp32, gpu_),
      total_(2, DType::fp32, gpu_) {
  convert(weights.all(), master_.all()).wait();
}

void UnshardedAdamW::mark(std::size_t edge) {
  host_marks_[edge] = std::chrono::steady_clock::now();
  if (gpu_ != nullptr) gpu_marks_[edge] = gpu_->mark();
}

StepTimes UnshardedAdamW::times() const {
  const auto phase = [&](std::size_t edge) -> std::chrono::duration<double> {
    if (gpu_ == nullptr) return host_marks_[edge + 1] - host_marks_[edge];
    return std::chrono::duration<double>(
        gpu_->seconds_between(gpu_marks_[edge], gpu_marks_[edge + 1]));
  };
  return {phase(0), phase(1), phase(2)};
}

double UnshardedAdamW::squares_of_gradients() {
  if (gpu_ == nullptr) return HWY_DYNAMIC_DISPATCH(sum_of_squares)(gradients_.all());
  double total = 0;
  gpu_->zero(total_.all().data, sizeof total);
  add_squares_on_device(gradients_.all(), static_cast<double*>(total_.all().data), gpu_->stream());
  gpu_->wait();
  oracle::download(&total, total_.all().data, sizeof total);
  return total;
}

void UnshardedAdamW::step(float loss_scale, std::size_t bucket_bytes) {
  mark(0);
  const std::size_t bucket =
      std::min<std::size_t>(bucket_bytes / size_of(gradients_.all().dtype), INT_MAX);
  const std::size_t count = gradients_.all().count;
  for (std::size_t first = 0; first < count; first += bucket) {
    const Buffer part = gradients_.part(first, std::min(bucket, count - first));
    if (nccl_ == nullptr) {
      mpi_sum(part, part);
    } else {
      nccl_->run(oracle::Collective::allreduce, part, part, Op::sum, 0, gpu_->stream());
    }
  }
  mark(1);

  const double unscale = 1.0 / loss_scale / ranks_;
  const double norm = std::sqrt(squares_of_gradients()) * unscale;
  mark(2);
  if (!std::isfinite(norm)) return mark(3);

  const auto single = [](double value) { return static_cast<float>(value); };
  const auto floats = [](const Array& array) { return static_cast<float*>(array.all().data); };
  const auto step = static_cast<double>(++steps_);
  const double root = std::sqrt(1 - std::pow(options_.beta2, step));
  const double clip = std::min(1.0, options_.max_grad_norm.value_or(INFINITY) / (norm + 1e-6));
  const Pass pass = {weights_.all(),
                     gradients_.all().data,
                     floats(master_),
                     floats(first_),
                     floats(second_),
                     single(unscale * clip),
                     single(1 - options_.lr * options_.weight_decay),
                     single(options_.beta1),
                     single(options_.beta2),
                     single(options_.lr * root / (1 - std::pow(options_.beta1, step))),
                     single(options_.eps * root)};
  gpu_ == nullptr ? HWY_DYNAMIC_DISPATCH(run_pass)(pass) : run_pass_on_device(pass, gpu_->stream());
  mark(3);
}

AdamWMemory UnshardedAdamW::memory() const {
  return {.moments = first_.bytes() + second_.bytes(),
          .master = master_.all().data == weights_.all().data ? 0 : master_.bytes()};
}

}  // namespace mpx::bench
#endif
