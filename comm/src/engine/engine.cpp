#include "engine/engine.hpp"

#include <xxhash.h>

#include <utility>

#include "comm/feedback_state.hpp"
#include "reduce/arguments.hpp"
#include "reduce/runtime/errors.hpp"
#include "reduce/runtime/profiler.hpp"
#include "reduce/runtime/waiting.hpp"

namespace mpx::detail {
namespace {

Group group_on(const Transport* transport, const Settings& settings) {
  if (transport == nullptr) reject("set-up: the transport is null");
  const int rank = transport->rank();
  const int size = transport->size();
  if (rank < 0 || rank >= size)
    reject("set-up: the transport is rank " + std::to_string(rank) + " of " + std::to_string(size));
  return {rank, size, settings.timeout, {}};
}

void describe(Fingerprint& fingerprint, const Agreement& agreement, const Call& call) {
  if (!agreement.operation.empty()) {
    fingerprint.add("the call", agreement.operation);
    fingerprint.add("whether a second communicator takes part", agreement.wider);
  }
  if (agreement.describe) agreement.describe(fingerprint);
  call.describe(fingerprint);
}

// A call that raises the flag leaves the residuals as they were, unless an optimizer sees to that.
void settle_feedback(const Call& call, const Workspace& workspace) {
  if (call.feedback == nullptr || !call.lossy()) return;
  FeedbackState& state = *call.feedback;
  state.mark_used();
  if (!call.ownership.empty()) return;
  workspace.kernels.copy_if_flagged(state.now(), state.before(), state.count() * sizeof(float),
                                    workspace.status, call.stream);
}

}  // namespace

template <class Name, class Action>
Fault Engine::guarded(const Name& name, const Action& action) try {
  Fault refusal = action();
  next_ = Next::header;
  monitor_.finish_call();
  history_.note_return();
  return refusal;
} catch (const Withdrawn&) {
  fail(name, /*all_hear=*/true);
} catch (...) {
  fail(name, /*all_hear=*/false);
}

template <class Name>
void Engine::fail(const Name& name, bool all_hear) {
  const Error error = current_error();
  if (!all_hear && error.code() == ErrorCode::system && next_ != Next::data &&
      host_link_.is_idle()) {
    if (next_ == Next::check_in)
      withdraw(host_link_.transport(), check_in_memory(), group_.timeout);
    all_hear = next_ == Next::check_in || handshake_->withdraw(group_.timeout);
  }
  // First, since the launcher may end the job as soon as another rank has heard.
  failure_ = recorded(with_subject(name, error));
  // A rank that stopped waiting would not pass a withdrawal on.
  all_hear ? monitor_.leave() : monitor_.give_up(error.code());
  host_link_.abort();
  failed_with_ = static_cast<int>(error.code());
  if (context_) context_->watchdog().fail(*failure_);
  throw Error(*failure_);
}

Error Engine::recorded(const Error& error) noexcept try {
  const std::string addition = history_.note_error(error);
  return addition.empty() ? error : Error(error.code(), error.what() + addition);
} catch (const std::bad_alloc&) {
  return error;
}

auto Engine::enter(std::string_view what) {
  home_.check();
  const auto leave = [](std::atomic<bool>* busy) { busy->store(false, std::memory_order_release); };
  using Entered = std::unique_ptr<std::atomic<bool>, decltype(leave)>;
  if (worker_.in_task()) return Entered();
  if (busy_.exchange(true, std::memory_order_acquire)) {
    reject(std::string(what) +
           ": another thread is in a call on this communicator, or a signal handler has come in "
           "the middle of one; give each thread its own");
  }
  return Entered(&busy_);
}

Engine::Engine(const Parts& parts, const CommOptions& options)
    : settings_(Settings::resolve(options, parts.tuning)),
      group_(group_on(parts.host.get(), settings_)),
      history_(group_, settings_.history_dir),
      waits_(group_, settings_, history_),
      monitor_(group_),
      host_link_(parts.host, group_, counters_, settings_.tuning.window, monitor_, waits_),
      control_(host_link_),
      call_(group_.rank, group_.size),
      calls_(settings_.tuning.first_sequence) {
  if (group_.rank != 0) settings_.log = std::min(settings_.log, LogLevel::warn);
}

void Engine::set_up(const Parts& parts) {
  const auto name = [] { return "set-up"; };
  const Fault refusal = guarded(name, [&] {
    Fault fault = connect(parts);
    control_.check_in();
    return fault;
  });
  if (refusal) throw with_subject(name, *refusal);
  counters_ = {};
  waits_.reset();
  history_.start(id_);
}

Counters Engine::counters() const {
  const auto traffic = [](const Traffic& own) {
    return Traffic{read_counter(own.messages), read_counter(own.bytes)};
  };
  return {read_counter(counters_.calls) + worker_.pushed(), traffic(counters_.within_host),
          traffic(counters_.between_hosts), waits_.total()};
}

Algorithm Engine::algorithm() const {
  const Algorithm asked = settings_.algorithm;
  if (asked == Algorithm::peer && context_) return asked;
  if (host_->resources().all_share_memory && asked != Algorithm::two_level) return Algorithm::shm;
  return asked == Algorithm::shm || asked == Algorithm::peer ? Algorithm::automatic : asked;
}

std::size_t Engine::scratch_bytes() const {
  const std::size_t on_host = host_link_.allocated_bytes() + (arena_ ? arena_->region_bytes() : 0);
  if (!context_) return on_host;
  return on_host + context_->link().allocated_bytes() +
         (context_->peers() != nullptr ? context_->peers()->region_bytes() : 0);
}

std::shared_ptr<Pending> Engine::defer(Worker::Task task) {
  const auto entered = enter("an asynchronous call");
  const bool background = host_link_.transport().works_in_background();
  if (!background && !std::exchange(logged_inline_, true)) {
    settings_.write_log(
        "asynchronous calls finish before they return, since the transport does not work in the "
        "background; MPI needs MPI_THREAD_MULTIPLE");
  }
  return worker_.push(std::move(task), background);
}

void Engine::drain() {
  if (!is_at_home() || worker_.drain()) return;
  cancel();
  throw interrupted();
}

void Engine::cancel() {
  monitor_.give_up(ErrorCode::aborted);
  worker_.join();
}

void Engine::abort() {
  if (!is_at_home()) return;
  monitor_.give_up(ErrorCode::aborted);
  if (context_) context_->watchdog().fail({ErrorCode::aborted, "when it was aborted"});
}

void Engine::set_timeout(std::chrono::nanoseconds timeout) {
  const auto entered = enter("set_timeout");
  drain();
  std::atomic_ref(group_.timeout).store(timeout);  // The watchdog reads it.
}

void Engine::abandon(std::string_view what) noexcept try {
  const auto entered = enter(what);
  drain();
  if (failure_) return;
  guarded([&] { return what; }, []() -> Fault { throw out_of_memory(); });
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller throws its own.
}

Result Engine::run(const Request& request) {
  const auto entered = enter(to_string(request.collective));
  const ProfiledRange range(range_name(request.collective));
  drain();
  ++calls_;
  if (!worker_.is_first_in_task()) advance(counters_.calls, 1);  // That one counted when deferred.
  const bool refuses = request.agreement != nullptr && request.agreement->operation.empty();
  const auto name = [&] {
    return std::string(refuses ? "call" : to_string(request.collective)) + " #" +
           std::to_string(calls_);
  };
  if (failure_) {
    throw Error(ErrorCode::aborted,
                name() + ": the communicator failed earlier, in " + failure_->what());
  }
  Result result;
  const Fault refusal = guarded(name, [&] { return attempt(request, result); });
  if (!refusal) return result;
  Error error = request.agreement == nullptr || refuses
                    ? with_subject(name, *refusal)
                    : with_subject([&] { return request.agreement->operation; }, *refusal);
  if (error.code() == ErrorCode::mismatch || out_of_step_) error = recorded(error);
  if (out_of_step_) throw OutOfStep(error);
  throw Error(error);
}

Fault Engine::attempt(const Request& request, Result& result) {
  if (context_) context_->check_working();
  monitor_.check();
  static const Agreement kNone;
  const Agreement& agreement = request.agreement != nullptr ? *request.agreement : kNone;
  const std::string_view operation = agreement.operation;
  const Fault invalid = agreement.fault ? Fault() : check(request, call_);
  const Call& call = call_;
  // The other ranks may then queue a call with no handshake, even if this one's buffers say that
  // they are on the host. They would take the next call's messages for its own.
  const bool unchecked = context_ && !settings_.check_arguments && operation.empty();

  Header header;
  if (!operation.empty())
    header.operation = XXH3_64bits(operation.data(), operation.size()) + agreement.wider;
  if (agreement.changes != nullptr) header.changes = *agreement.changes;
  if (const Fault& fault = invalid ? invalid : agreement.fault) {
    history_.note_refusal(calls_, request.collective);
    if (unchecked)
      reject(std::string(fault->what()) +
             "; with check_arguments off, that fails the communicator");
    header.objections = invalid ? Header::kInvalid : Header::kDisputed;
    next_ = Next::data;
    return explain(handshake_->exchange(header), agreement, invalid);
  }

  const bool on_device = is_for_device(call);
  if (!call.planned) {
    choice_ = &(on_device ? device_ : host_)->select(call);
    call_.algorithm = choice_->name;
    choice_->algorithm->reserve(call);
    fingerprint_.clear();
    describe(fingerprint_, agreement, call);
    call_.arguments = fingerprint_.hash();
    call_.planned = call.is_plain() && !on_device;
  }
  history_.note_call(calls_, call);
  CollectiveAlgorithm& algorithm = *choice_->algorithm;
  packing_->plan(!on_device && !call.lossy() && call.blocks != 0 &&
                 call.bytes(Encoding::input) >= settings_.tuning.packing_bytes);
  header.arguments = call.arguments;
  if (!unchecked || call.memory == Memory::host) {
    *host_->resources().workspace.status = {};
    next_ = Next::data;
    const Header merged = algorithm.start(call, *handshake_, header);
    if (!merged.is_clear()) return explain(merged, agreement, invalid);
  }
  if (settings_.log == LogLevel::info) log(call, *choice_);
  try {
    result = on_device ? queue_on_device(call, algorithm) : run_on_host(call, algorithm);
  } catch (const Stopped& stopped) {
    return explain(stopped.merged, agreement, invalid);
  }
  return std::nullopt;
}

// Why the handshake has stopped a call. Nothing, if the caller only has to plan it again.
Fault Engine::explain(const Header& merged, const Agreement& agreement, const Fault& invalid) {
  if (agreement.changes != nullptr && merged.changes != 0 &&
      (merged.objections & ~Header::kDisputed) == 0) {
    *agreement.changes = merged.changes;
    return std::nullopt;
  }
  next_ = Next::check_in;
  out_of_step_ = (merged.objections & Header::kOutOfStep) != 0;
  Fault error = control_.compare(
      {agreement.operation, invalid ? invalid : agreement.fault,
       [&](Fingerprint& fingerprint) { describe(fingerprint, agreement, call_); }});
  control_.check_in();
  if (error) return error;
  throw Error(ErrorCode::transport,
              "the ranks' arguments agree, so a header was damaged in transit");
}

bool Engine::is_for_device(const Call& call) const {
  return call.memory == Memory::device || (context_ && call.collective == Collective::barrier);
}

// Makes `call` from the request. Returns what is invalid in it, if anything.
Fault Engine::check(const Request& request, Call& call) {
  try {
    if (const auto lost = worker_.take_lost_error())
      reject("nobody waited for an asynchronous call that failed: " + *lost);
    call.assign(request);
    const bool on_device = is_for_device(call);
    if (on_device && !context_) {
      reject(
          "the buffers are in device memory, but this communicator has no device; make it with "
          "Device::cuda() in its options");
    }
    if (on_device) context_->check_arguments(call);
    if (call.feedback != nullptr && call.lossy())
      call.plan.fit_feedback(call, *topology_, on_device ? device() : Device::cpu());
  } catch (const Error& error) {
    // The feedback may have found no memory.
    if (error.code() != ErrorCode::invalid_argument && error.code() != ErrorCode::system) throw;
    return error;
  }
  return std::nullopt;
}

Result Engine::run_on_host(const Call& call, CollectiveAlgorithm& algorithm) {
  StatusData& status = *host_->resources().workspace.status;
  packing_->start();
  if (algorithm.run(call).flag_is_partial)
    status.found_inf = handshake_->share_flag(status.found_inf != 0) ? 1 : 0;
  if (packing_->finish(*handshake_, group_.rank) && settings_.log == LogLevel::info) {
    settings_.write_log(packing_->is_chosen()
                            ? "large calls are packed between hosts, which is faster"
                            : "large calls are no longer packed between hosts");
  }
  settle_feedback(call, host_->resources().workspace);
  if (call.status != nullptr) StatusAccess::add(*call.status, status);
  return Result(status.found_inf != 0);
}

Result Engine::queue_on_device(const Call& call, CollectiveAlgorithm& algorithm) {
  Resources& resources = device_->resources();
  context_->watchdog().name_call(call.collective, calls_);
  return context_->queue(call.status, call.stream, [&](const Report& report) {
    resources.report = report;
    if (algorithm.reports()) return static_cast<void>(algorithm.run(call));
    context_->begin(resources.workspace.status, call.stream);
    // Over NCCL, a rank that aborts may leave its peers with old bytes and no error. The epoch
    // shows that of one short message from a peer. After more, each rank confirms in a new epoch
    // that it saw the call through, which also gives a reduce_scatter its flag.
    if (!algorithm.run(call).is_confirmed && call.size > 1) {
      context_->watchdog().next_epoch(call.stream);
      resources.share_status(call.stream);
    }
    settle_feedback(call, resources.workspace);
    context_->end(resources.workspace.status, report, call.stream);
  });
}

void Engine::log(const Call& call, Selector::Choice& choice) {
  const auto collective = static_cast<std::size_t>(call.collective);
  if (choice.logged[collective]) return;
  choice.logged.set(collective);
  settings_.write_log(std::string(to_string(call.collective)) + " #" + std::to_string(calls_) +
                      " of " + std::to_string(call.elements()) + " elements" +
                      (is_for_device(call) ? " on the device" : "") +
                      " is the first that goes by " + std::string(choice.name));
}

}  // namespace mpx::detail
