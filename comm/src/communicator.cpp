#include "mpx/communicator.hpp"

#include <utility>

#include "comm/agreement.hpp"
#include "comm/feedback_state.hpp"
#include "engine/engine.hpp"
#include "reduce/arguments.hpp"
#include "reduce/runtime/device_status.hpp"
#include "reduce/runtime/errors.hpp"
#include "reduce/runtime/profiler.hpp"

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

Result start(const Communicator& comm, const Request& request, bool async) try {
  if (!async || detail::memory_of(request.inputs, request.outputs) == Memory::device)
    return detail::submit(comm, request);
  const detail::ProfiledRange range(detail::range_name(request.collective, /*deferred=*/true));
  auto task = [request, inputs = detail::copy_of(request.inputs),
               outputs = std::vector(request.outputs.begin(), request.outputs.end()),
               counts = std::vector(request.counts.begin(), request.counts.end()),
               feedback = request.feedback != nullptr ? request.feedback->shared_from_this()
                                                      : nullptr](const Communicator& own) {
    Request kept = request;
    kept.inputs = inputs;
    kept.outputs = outputs;
    kept.counts = counts;
    kept.feedback = feedback.get();
    kept.status = nullptr;
    return detail::submit(own, kept).found_inf();
  };
  std::shared_ptr<detail::Pending> outcome = detail::defer(comm, std::move(task));
  if (request.status != nullptr) detail::StatusAccess::add(*request.status, outcome);
  return detail::ResultAccess::of(std::move(outcome));
} catch (const std::bad_alloc&) {
  detail::fail_collectively(to_string(request.collective), comm);
}

[[noreturn]] void refuse_with(const Communicator& comm, ErrorCode code, std::string_view reason) {
  const detail::Fault fault = detail::attempt([&] { throw Error(code, std::string(reason)); });
  detail::agree(comm, {.operation = {}, .fault = fault});
  throw Error(*fault);  // The engine has thrown already.
}

}  // namespace

struct detail::EngineAccess {
  static Engine& engine(const Communicator& comm) { return *comm.engine_; }
  static Communicator handle(std::shared_ptr<Engine> engine) {
    return Communicator(std::move(engine));
  }
};

bool detail::same_communicator(const Communicator& a, const Communicator& b) {
  return &EngineAccess::engine(a) == &EngineAccess::engine(b);
}

bool detail::keeps_residuals(const Communicator& comm, int owner) {
  const Topology& topology = EngineAccess::engine(comm).topology();
  return comm.size() > 1 && topology.proxy(topology.host(), owner) == comm.rank();
}

const detail::Group& detail::group_of(const Communicator& comm) {
  return EngineAccess::engine(comm).group();
}

Result detail::submit(const Communicator& comm, const Request& request) {
  try {
    return EngineAccess::engine(comm).run(request);
  } catch (const std::bad_alloc&) {
    throw out_of_memory();  // For the message of another error.
  }
}

bool detail::has_failed(const Communicator& comm) {
  return EngineAccess::engine(comm).has_failed();
}

void detail::fail_collectively(std::string_view what, const Communicator& comm,
                               const Communicator* wider) {
  Engine& first = EngineAccess::engine(comm);
  Engine& second = EngineAccess::engine(wider != nullptr ? *wider : comm);
  const auto abandon = [&] {
    first.abandon(what);
    second.abandon(what);
  };
  try {
    throw;
  } catch (const Error&) {
    if (first.ran_out_of_memory() || second.ran_out_of_memory()) abandon();
    throw;
  } catch (const std::bad_alloc&) {
    abandon();
  } catch (const std::length_error&) {
    abandon();
  }
  throw with_subject([&] { return what; }, out_of_memory());
}

std::shared_ptr<detail::Pending> detail::defer(const Communicator& comm,
                                               std::function<bool(const Communicator&)> task) {
  Engine& engine = EngineAccess::engine(comm);
  const Communicator borrowed = EngineAccess::handle({std::shared_ptr<Engine>(), &engine});
  return engine.defer([borrowed, task = std::move(task)] {
    try {
      return task(borrowed);
    } catch (const std::bad_alloc&) {
      fail_collectively("an asynchronous call", borrowed);
    }
  });
}

void detail::cancel(const Communicator& comm) { EngineAccess::engine(comm).cancel(); }

std::vector<ConstBuffer> detail::copy_of(ConstBufferList buffers) {
  std::vector<ConstBuffer> copy(buffers.size());
  for (std::size_t i = 0; i < copy.size(); ++i) copy[i] = buffers[i];
  return copy;
}

Communicator detail::assemble(const Parts& parts, const CommOptions& options) {
  // A forked child has none of the threads, the shared memory and the MPI that it would release.
  const auto destroy = [](const Engine* engine) {
    if (engine->is_at_home()) delete engine;
  };
  std::shared_ptr<Engine> engine;
  try {
    engine = {new Engine(parts, options), destroy};
  } catch (const std::bad_alloc&) {
    if (!parts.host) throw out_of_memory();
    withdraw_from_setup(*parts.host, options);
  } catch (...) {
    throw current_error();
  }
  engine->set_up(parts);
  return EngineAccess::handle(std::move(engine));
}

Communicator::Communicator(std::shared_ptr<Transport> transport, const CommOptions& options)
    : Communicator(detail::assemble({std::move(transport)}, options)) {}

Communicator::Communicator(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}

int Communicator::rank() const { return engine_->group().rank; }

int Communicator::size() const { return engine_->group().size; }

const std::string& Communicator::host(int rank) const {
  detail::check_rank("", rank, size());
  return engine_->group().hosts[rank];
}

Device Communicator::device() const { return engine_->device(); }

Algorithm Communicator::algorithm() const { return engine_->algorithm(); }

void Communicator::set_timeout(std::chrono::duration<double> timeout) const {
  engine_->set_timeout(detail::checked_timeout(timeout.count()));
}

void Communicator::abort() const { engine_->abort(); }

std::chrono::duration<double> Communicator::timeout() const { return engine_->group().timeout; }

std::chrono::duration<double> Communicator::warn_after() const { return engine_->warn_after(); }

std::size_t Communicator::scratch_bytes() const { return engine_->scratch_bytes(); }

Counters Communicator::counters() const { return engine_->counters(); }

void Communicator::drain() const { engine_->drain(); }

Result Communicator::allreduce(ConstBufferList inputs, BufferList outputs,
                               const ReduceOptions& options) const {
  return start(*this, reduction(Collective::allreduce, inputs, outputs, options), options.async);
}

Result Communicator::reduce_scatter(ConstBufferList inputs, BufferList outputs,
                                    const ReduceOptions& options) const {
  return start(*this, reduction(Collective::reduce_scatter, inputs, outputs, options),
               options.async);
}

Result Communicator::allgather(ConstBufferList inputs, BufferList outputs,
                               const GatherOptions& options) const {
  return start(*this,
               {.collective = Collective::allgather,
                .inputs = inputs,
                .outputs = outputs,
                .wire = options.wire,
                .check_inf = options.check_inf,
                .counts = options.counts,
                .stream = options.stream,
                .status = options.status,
                .feedback = state_of(options.feedback)},
               options.async);
}

Result Communicator::broadcast(ConstBufferList inputs, BufferList outputs, int root,
                               const BroadcastOptions& options) const {
  return start(*this,
               {.collective = Collective::broadcast,
                .inputs = inputs,
                .outputs = outputs,
                .root = root,
                .check_inf = options.check_inf,
                .stream = options.stream,
                .status = options.status},
               options.async);
}

Result Communicator::barrier(const BarrierOptions& options) const {
  return detail::submit(*this, {.collective = Collective::barrier, .stream = options.stream});
}

void Communicator::refuse(std::string_view reason) const {
  refuse_with(*this, ErrorCode::invalid_argument, reason.empty() ? "the caller refused" : reason);
}

void Communicator::refuse_for_memory(std::string_view reason) const {
  refuse_with(*this, ErrorCode::system, reason.empty() ? "out of memory" : reason);
}

}  // namespace mpx
