#include "data/gpu.hpp"

#include <array>
#include <cstdio>

#include "oracle/cuda/check.hpp"

namespace mpx::bench {
namespace {

using oracle::check_cuda;

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int device) : device_(device) {
    check_cuda(cudaSetDevice(device));
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0));
    for (cudaEvent_t& event : events_)
      check_cuda(cudaEventCreateWithFlags(&event, cudaEventDefault));
  }
  CudaGpu(const CudaGpu&) = delete;
  CudaGpu& operator=(const CudaGpu&) = delete;
  ~CudaGpu() override {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    cudaStreamDestroy(stream_);
  }

  [[nodiscard]] std::string name() const override { return properties().name; }

  [[nodiscard]] std::string bus() const override {
    const cudaDeviceProp all = properties();
    std::array<char, 32> text{};
    std::snprintf(text.data(), text.size(), "%04x:%02x:%02x", all.pciDomainID, all.pciBusID,
                  all.pciDeviceID);
    return text.data();
  }

  [[nodiscard]] std::size_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total));
    return free;
  }

  [[nodiscard]] Stream stream() const override { return stream_; }

  void copy(void* to, const void* from, std::size_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
  }
  void zero(void* to, std::size_t bytes) override {
    check_cuda(cudaMemsetAsync(to, 0, bytes, stream_));
  }
  void wait() override { check_cuda(cudaStreamSynchronize(stream_)); }

  std::size_t mark() override {
    check_cuda(cudaEventRecord(events_[marks_ % kMarks], stream_));
    return marks_++;
  }

  double seconds_between(std::size_t from, std::size_t to) override {
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(events_[to % kMarks]));
    check_cuda(cudaEventElapsedTime(&milliseconds, events_[from % kMarks], events_[to % kMarks]));
    return milliseconds / 1e3;
  }

 private:
  [[nodiscard]] cudaDeviceProp properties() const {
    cudaDeviceProp all{};
    check_cuda(cudaGetDeviceProperties(&all, device_));
    return all;
  }

  int device_;
  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, kMarks> events_ = {};
  std::size_t marks_ = 0;
};

}  // namespace

std::unique_ptr<Gpu> open_gpu(const Device& device) {
  return std::make_unique<CudaGpu>(device.index);
}

}  // namespace mpx::bench
