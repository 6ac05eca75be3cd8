#include "support/deferred_device.hpp"

#include <sys/mman.h>

#include <functional>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

namespace mpx::test {
namespace {

using detail::host_kernels;
using detail::StatusData;

class DeferredKernels final : public detail::Kernels {
 public:
  void enqueue(std::function<void()> work) { queue_.push_back(std::move(work)); }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    blocks_.emplace_back(host_kernels().allocate(bytes), bytes);
    protect(PROT_NONE);
    return blocks_.back().first;
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    enqueue([=] { host_kernels().copy(to, from, bytes, {}); });
  }

  void store(float* to, Multiplier multiplier, Stream /*stream*/) override {
    enqueue([=] { host_kernels().store(to, multiplier, {}); });
  }

  void reduce(const detail::Reduction& reduction, Stream /*stream*/) override {
    const std::vector sources(reduction.sources.begin(), reduction.sources.end());
    enqueue([sources, job = reduction]() mutable {
      job.sources = sources;
      host_kernels().reduce(job, {});
    });
  }

  void convert(const detail::Conversion& conversion, Stream /*stream*/) override {
    enqueue([=] { host_kernels().convert(conversion, {}); });
  }

  void measure(const detail::Measurement& measurement, Stream /*stream*/) override {
    enqueue([=] { host_kernels().measure(measurement, {}); });
  }

  void saturate(const detail::Saturation& saturation, Stream /*stream*/) override {
    enqueue([=] { host_kernels().saturate(saturation, {}); });
  }

  void clear(StatusData* status, Stream /*stream*/) override {
    enqueue([=] { host_kernels().clear(status, {}); });
  }

  void merge(StatusData* into, const StatusData* from, Stream /*stream*/) override {
    enqueue([=] { host_kernels().merge(into, from, {}); });
  }

  StatusData read(const StatusData* status, Stream /*stream*/) override {
    protect(PROT_READ | PROT_WRITE);
    for (const auto& work : std::exchange(queue_, {})) work();
    const StatusData result = *status;
    protect(PROT_NONE);
    return result;
  }

 private:
  void protect(int access) const {
    for (const auto& [memory, bytes] : blocks_) mprotect(memory.get(), bytes, access);
  }

  std::vector<std::function<void()>> queue_;
  std::vector<std::pair<std::shared_ptr<std::byte>, std::size_t>> blocks_;
};

class DeferredTransport final : public Transport {
 public:
  DeferredTransport(std::shared_ptr<Transport> wire, std::shared_ptr<DeferredKernels> stream)
      : wire_(std::move(wire)), stream_(std::move(stream)) {}

  [[nodiscard]] int rank() const override { return wire_->rank(); }
  [[nodiscard]] int size() const override { return wire_->size(); }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    stream_->enqueue([this, batch = ++last_, out = std::vector(sends.begin(), sends.end()),
                      in = std::vector(receives.begin(), receives.end())] {
      started_[batch] = wire_->post(out, in, {});
    });
    return last_;
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    stream_->enqueue([this, batch, deadline] {
      if (!wire_->wait(started_.at(batch), {}, deadline).empty()) {
        throw std::runtime_error("the device is stuck");
      }
      started_.erase(batch);
    });
    return {};
  }

  bool abort() noexcept override { return wire_->abort(); }

 private:
  std::shared_ptr<Transport> wire_;
  std::shared_ptr<DeferredKernels> stream_;
  Batch last_ = 0;
  std::map<Batch, Batch> started_;
};

}  // namespace

void add_deferred_device(detail::Parts& parts, std::shared_ptr<Transport> wire) {
  const auto kernels = std::make_shared<DeferredKernels>();
  parts.device = std::make_shared<DeferredTransport>(std::move(wire), kernels);
  parts.device_kernels = kernels;
}

}  // namespace mpx::test
