#include "mpx/communicator.hpp"

#include <utility>

#include "comm/feedback_state.hpp"
#include "engine.hpp"
#include "reduce/arguments.hpp"

namespace mpx {
namespace {

using detail::Collective;
using detail::Request;

detail::FeedbackState* state_of(const ErrorFeedback* feedback) {
  return feedback != nullptr ? &detail::FeedbackAccess::state(*feedback) : nullptr;
}

Request reduction(Collective collective, ConstBufferList inputs, BufferList outputs,
                  const ReduceOptions& options) {
  return {.collective = collective,
          .inputs = inputs,
          .outputs = outputs,
          .op = options.op,
          .accum = options.accum,
          .scale = options.scale,
          .wire = options.wire,
          .counts = options.counts,
          .stream = options.stream,
          .status = options.status,
          .feedback = state_of(options.feedback)};
}

template <class T>
std::span<const T> one(const T& buffer) {
  return {&buffer, 1};
}

}  // namespace

struct detail::EngineAccess {
  static Engine& engine(const Communicator& comm) { return *comm.engine_; }
};

bool detail::same_communicator(const Communicator& a, const Communicator& b) {
  return &EngineAccess::engine(a) == &EngineAccess::engine(b);
}

bool detail::keeps_residuals(const Communicator& comm, int owner) {
  const HostLayout& layout = EngineAccess::engine(comm).layout();
  return comm.size() > 1 && layout.steward(layout.host(), owner) == comm.rank();
}

Result detail::submit(const Communicator& comm, const Request& request) {
  return EngineAccess::engine(comm).run(request);
}

Communicator detail::assemble(const Parts& parts, const CommOptions& options) {
  return Communicator(std::make_shared<Engine>(parts, options));
}

Communicator::Communicator(std::shared_ptr<Transport> transport, const CommOptions& options)
    : Communicator(detail::assemble({std::move(transport)}, options)) {}

Communicator::Communicator(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}

int Communicator::rank() const { return engine_->roster().rank; }

int Communicator::size() const { return engine_->roster().size; }

const std::string& Communicator::host(int rank) const {
  if (rank < 0 || rank >= size()) {
    detail::refuse(std::to_string(rank) + " is not a rank from 0 to " + std::to_string(size() - 1));
  }
  return engine_->roster().hosts[rank];
}

Device Communicator::device() const { return engine_->device(); }

Algorithm Communicator::algorithm() const { return engine_->algorithm(); }

std::chrono::duration<double> Communicator::timeout() const { return engine_->roster().timeout; }

std::size_t Communicator::scratch_bytes() const { return engine_->scratch_bytes(); }

Counters Communicator::counters() const { return engine_->counters(); }

Result Communicator::allreduce(const ConstBuffer& input, const Buffer& output,
                               const ReduceOptions& options) const {
  return allreduce(one(input), one(output), options);
}

Result Communicator::allreduce(ConstBufferList inputs, BufferList outputs,
                               const ReduceOptions& options) const {
  return engine_->run(reduction(Collective::allreduce, inputs, outputs, options));
}

Result Communicator::reduce_scatter(const ConstBuffer& input, const Buffer& output,
                                    const ReduceOptions& options) const {
  return reduce_scatter(one(input), one(output), options);
}

Result Communicator::reduce_scatter(ConstBufferList inputs, BufferList outputs,
                                    const ReduceOptions& options) const {
  return engine_->run(reduction(Collective::reduce_scatter, inputs, outputs, options));
}

Result Communicator::allgather(const ConstBuffer& input, const Buffer& output,
                               const GatherOptions& options) const {
  return allgather(one(input), one(output), options);
}

Result Communicator::allgather(ConstBufferList inputs, BufferList outputs,
                               const GatherOptions& options) const {
  return engine_->run({.collective = Collective::allgather,
                       .inputs = inputs,
                       .outputs = outputs,
                       .wire = options.wire,
                       .check_inf = options.check_inf,
                       .counts = options.counts,
                       .stream = options.stream,
                       .status = options.status,
                       .feedback = state_of(options.feedback)});
}

Result Communicator::broadcast(const ConstBuffer& input, const Buffer& output, int root,
                               const BroadcastOptions& options) const {
  return broadcast(one(input), one(output), root, options);
}

Result Communicator::broadcast(ConstBufferList inputs, BufferList outputs, int root,
                               const BroadcastOptions& options) const {
  return engine_->run({.collective = Collective::broadcast,
                       .inputs = inputs,
                       .outputs = outputs,
                       .root = root,
                       .check_inf = options.check_inf,
                       .stream = options.stream,
                       .status = options.status});
}

Result Communicator::barrier(const BarrierOptions& options) const {
  return engine_->run({.collective = Collective::barrier, .stream = options.stream});
}

}  // namespace mpx
