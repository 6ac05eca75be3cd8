// A fused AdamW and a norm as frameworks write them: four elements per thread, all in fp32.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>

#include "oracle/cuda/check.hpp"
#include "step/unsharded_pass.hpp"

namespace mpx::bench {
namespace {

constexpr unsigned kThreads = 256;

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  using Bits = std::conditional_t<
      sizeof(T) * N == 16, uint4,
      std::conditional_t<sizeof(T) * N == 8, uint2,
                         std::conditional_t<sizeof(T) * N == 4, unsigned, unsigned short>>>;

  __device__ Pack(const void* array, std::size_t first) {
    const Bits bits = __ldcs(reinterpret_cast<const Bits*>(static_cast<const T*>(array) + first));
    memcpy(static_cast<void*>(&at), &bits, sizeof bits);
  }
  __device__ void store(void* array, std::size_t first) const {
    Bits bits;
    memcpy(&bits, &at, sizeof bits);
    __stcs(reinterpret_cast<Bits*>(static_cast<T*>(array) + first), bits);
  }

  std::array<T, N> at;
};

// Calls visit(size, first) for this thread's packs of four, and then for one of the last few.
template <class Visit>
__device__ void for_each_pack(std::size_t count, const Visit& visit) {
  const std::size_t thread = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  for (std::size_t pack = thread; pack < count / 4; pack += std::size_t{gridDim.x} * kThreads) {
    visit(std::integral_constant<int, 4>(), 4 * pack);
  }
  if (thread < count % 4) visit(std::integral_constant<int, 1>(), count - 1 - thread);
}

struct Squares {
  Buffer gradients;
  double* total;
};

template <class T>
__global__ __launch_bounds__(kThreads) void add_squares(const Squares job) {
  float sum = 0;
  for_each_pack(job.gradients.count, [&](auto size, std::size_t first) {
    for (const T value : Pack<T, decltype(size)::value>(job.gradients.data, first).at)
      sum = fmaf(value, value, sum);
  });
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(job.total, double{sum});
}

template <class T>
__global__ __launch_bounds__(kThreads) void update(const Pass pass) {
  for_each_pack(pass.weights.count, [&](auto size, std::size_t first) {
    constexpr int kSize = decltype(size)::value;
    Pack<T, kSize> narrow(pass.gradients, first);
    Pack<float, kSize> m(pass.first, first);
    Pack<float, kSize> v(pass.second, first);
    Pack<float, kSize> w(pass.master, first);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float g = static_cast<float>(narrow.at[i]) * pass.factor;
      m.at[i] = fmaf(m.at[i], pass.beta1, g * (1 - pass.beta1));
      v.at[i] = fmaf(v.at[i], pass.beta2, g * g * (1 - pass.beta2));
      w.at[i] = fmaf(m.at[i] / (sqrtf(v.at[i]) + pass.eps), -pass.step_size, w.at[i] * pass.decay);
      narrow.at[i] = static_cast<T>(w.at[i]);
    }
    m.store(pass.first, first);
    v.store(pass.second, first);
    w.store(pass.master, first);
    if (sizeof(T) != sizeof(float)) narrow.store(pass.weights.data, first);
  });
}

// `kernels` are for fp32, fp16 and bf16.
template <class Job>
void launch(const std::array<void (*)(Job), 3>& kernels, const Job& job, const Buffer& elements,
            std::size_t most_blocks, Stream stream) {
  cudaLaunchConfig_t config{};
  config.gridDim =
      dim3(static_cast<unsigned>(std::min(elements.count / 4 / kThreads + 1, most_blocks)));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  oracle::check_cuda(
      cudaLaunchKernelEx(&config, kernels.at(static_cast<std::size_t>(elements.dtype)), job));
}

}  // namespace

void add_squares_on_device(const Buffer& gradients, double* total, Stream stream) {
  launch<Squares>({add_squares<float>, add_squares<__half>, add_squares<__nv_bfloat16>},
                  {gradients, total}, gradients, 1024, stream);
}

void run_pass_on_device(const Pass& pass, Stream stream) {
  launch<Pass>({update<float>, update<__half>, update<__nv_bfloat16>}, pass, pass.weights, 1U << 30,
               stream);
}

}  // namespace mpx::bench
