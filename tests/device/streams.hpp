// A trainer's own use of CUDA.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "oracle/cuda/check.hpp"
#include "reduce/cuda/runtime.hpp"
#include "support/elements.hpp"

namespace mpx::test {

using oracle::check_cuda;

// It has no order with the default stream.
class SideStream {
 public:
  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }
  operator Stream() const { return get(); }

  void wait() const { check_cuda(cudaStreamSynchronize(get())); }
  void copy(Elements& to, Elements& from) const {
    const Buffer source = from.buffer();
    check_cuda(cudaMemcpyAsync(to.buffer().data, source.data, source.count * size_of(source.dtype),
                               cudaMemcpyDeviceToDevice, get()));
  }

 private:
  detail::gpu::OwnedStream stream_ = detail::gpu::make_stream();
};

class Graph {
 public:
  // Captures what `work` queues on the stream.
  Graph(const SideStream& stream, const std::function<void()>& work) {
    check_cuda(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
    work();
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamEndCapture(stream.get(), &graph));
    check_cuda(cudaGraphInstantiate(&instance_, graph, 0));
    cudaGraphDestroy(graph);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(instance_); }

  void launch(const SideStream& stream) const {
    check_cuda(cudaGraphLaunch(instance_, stream.get()));
  }

 private:
  cudaGraphExec_t instance_ = nullptr;
};

inline Elements repeated(std::size_t count, float value, DType dtype = DType::fp32) {
  return elements_of(dtype, Values(count, value));
}

}  // namespace mpx::test
