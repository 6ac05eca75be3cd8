#include "oracle/device_memory.hpp"

#include <algorithm>

#include "oracle/cuda/check.hpp"

namespace mpx::oracle {
namespace {

void transfer(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  if (bytes != 0) check_cuda(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  check_cuda(cudaStreamSynchronize(nullptr));
}

}  // namespace

void use_device(int index) { check_cuda(cudaSetDevice(index)); }

std::shared_ptr<std::byte> allocate_on_device(std::size_t bytes) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)));
  return {static_cast<std::byte*>(memory), cudaFree};
}

void upload(void* to, const void* from, std::size_t bytes) {
  transfer(to, from, bytes, cudaMemcpyHostToDevice);
}

void download(void* to, const void* from, std::size_t bytes) {
  transfer(to, from, bytes, cudaMemcpyDeviceToHost);
}

}  // namespace mpx::oracle
