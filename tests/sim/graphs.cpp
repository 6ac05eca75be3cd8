// The runtime's events and graphs.
#include "sim/graphs.hpp"

#include <utility>

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

using namespace mpx::sim;

struct CUgraph_st {
  std::size_t lanes;
  std::vector<Capture::Node> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

thread_local cudaStreamCaptureMode mode_here = cudaStreamCaptureModeGlobal;
thread_local Capture* begun_here = nullptr;

void record(CUevent_st& event, Queue& queue) {
  if (event.timed) {
    event.time = std::make_shared<std::chrono::steady_clock::time_point>();
    queue.add([time = event.time] {
      *time = std::chrono::steady_clock::now();
      return true;
    });
  }
  event.mark = queue.end();
  event.polled = false;
  event.capture.reset();
}

}  // namespace

bool mpx::sim::breaks_capture() {
  if (begun_here == nullptr || mode_here == cudaStreamCaptureModeRelaxed) return false;
  return begun_here->invalid = true;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_index(), (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Entry entry;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  const Entry entry;
  CUstream_st& stream = stream_of(handle);
  if (event->device != stream.queue->device) return cudaErrorInvalidResourceHandle;
  if (flags == cudaEventRecordExternal && !stream.capture) return cudaErrorIllegalState;
  if (flags == cudaEventRecordExternal || !stream.capture) {
    submit(stream, [event](Queue& queue) { record(*event, queue); });
    return cudaSuccess;
  }
  Capture& capture = *stream.capture;
  event->capture = stream.capture;
  event->node = capture.nodes.size();
  event->clock = capture.clocks[stream.lane];
  capture.nodes.push_back({stream.lane, [node = event->node](Queue& queue, Replay& replay) {
                             replay[node] = queue.end();
                           }});
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  const Entry entry;
  CUstream_st& stream = stream_of(handle);
  if (flags == cudaEventWaitExternal && !stream.capture) return cudaErrorIllegalState;
  if (flags == cudaEventWaitExternal || (!stream.capture && !event->capture)) {
    submit(stream, [event](Queue& queue) { queue.wait_for(event->mark); });
    return cudaSuccess;
  }
  if (!event->capture) return event->mark.queue ? cudaErrorStreamCaptureIsolation : cudaSuccess;
  Capture& capture = *event->capture;
  if (capture.ended) return cudaErrorCapturedEvent;
  if (handle == nullptr) return cudaErrorStreamCaptureImplicit;
  if (stream.capture && stream.capture != event->capture) return cudaErrorStreamCaptureMerge;
  if (!stream.capture) {
    stream.capture = event->capture;
    stream.lane = capture.lanes.size();
    capture.lanes.push_back(&stream);
  }
  for (const auto& [lane, count] : event->clock) {
    std::size_t& known = capture.clocks[stream.lane][lane];
    known = std::max(known, count);
  }
  capture.nodes.push_back({stream.lane, [node = event->node](Queue& queue, Replay& replay) {
                             queue.wait_for(replay.at(node));
                           }});
  return cudaSuccess;
}

// Work is not done at the first time of asking.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Entry entry;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  if (event->capture) return cudaErrorCapturedEvent;
  const bool done =
      std::exchange(event->polled, true) ? event->mark.advance() : event->mark.reached();
  return done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Entry entry("cudaEventSynchronize");
  if (entry.failure() != 0) return static_cast<cudaError_t>(entry.failure());
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  if (event->capture) return cudaErrorCapturedEvent;
  entry.block_until(Mark(event->mark));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Entry entry;
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  if (!start->mark.reached() || !end->mark.reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_here);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const Entry entry;
  static unsigned long long captures = 0;
  if (stream == nullptr || stream->capture) return cudaErrorStreamCaptureUnsupported;
  stream->capture = std::make_shared<Capture>();
  stream->capture->id = captures++;
  stream->capture->lanes = {stream};
  stream->lane = 0;
  begun_here = stream->capture.get();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Entry entry;
  const std::shared_ptr<Capture> capture = stream->capture;
  if (!capture || stream->lane != 0) return cudaErrorStreamCaptureUnmatched;
  begun_here = nullptr;
  capture->ended = true;
  bool joined = true;
  for (std::size_t lane = 0; lane < capture->lanes.size(); ++lane) {
    capture->lanes[lane]->capture.reset();
    joined = joined && capture->clocks[0][lane] == capture->clocks[lane][lane];
  }
  if (capture->invalid) return cudaErrorStreamCaptureInvalidated;
  if (!joined) return cudaErrorStreamCaptureUnjoined;
  *graph = new CUgraph_st{capture->lanes.size(), std::move(capture->nodes)};
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* /*count*/) {
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/, std::size_t* /*count*/) {
#endif
  const Entry entry;
  const Capture* const capture = stream_of(handle).capture.get();
  *status = capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (capture != nullptr) *id = capture->id;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *instance = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t handle) {
  const Entry entry;
  Queue& origin = *stream_of(handle).queue;
  std::vector<std::shared_ptr<Queue>> lanes(instance->lanes);
  for (std::shared_ptr<Queue>& lane : lanes) {
    lane = make_queue(origin.device);
    lane->wait_for(origin.end());
  }
  Replay replay;
  for (const Capture::Node& node : instance->nodes) node.enqueue(*lanes[node.lane], replay);
  origin.wait_for(lanes[0]->end());
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const Entry entry;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  const Entry entry;
  delete instance;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
