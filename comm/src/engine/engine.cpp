#include "engine/engine.hpp"

#include <bit>
#include <utility>

#include "comm/feedback_state.hpp"
#include "reduce/arguments.hpp"
#include "reduce/runtime/errors.hpp"
#include "reduce/runtime/waiting.hpp"

namespace mpx::detail {
namespace {

// NCCL cuts a longer message into parts that travel on their own.
constexpr std::size_t kUnsplitBytes = std::size_t{16} << 10;

Group group_of(const Transport* transport, const Settings& settings) {
  if (transport == nullptr) reject("set-up: the transport is null");
  const int rank = transport->rank();
  const int size = transport->size();
  if (rank < 0 || rank >= size) {
    reject("set-up: the transport is rank " + std::to_string(rank) + " of " + std::to_string(size));
  }
  return {rank, size, settings.timeout, {}};
}

// Of the exception being handled.
bool is_withdrawn() {
  try {
    throw;
  } catch (const Withdrawn&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

template <class Name, class Action>
void Engine::guarded(const Name& name, const Action& action) {
  std::optional<Error> refusal;
  try {
    refusal = action();
  } catch (...) {
    failure_ = with_subject(name, fail());
    if (context_) context_->fail(*failure_);
    throw Error(*failure_);
  }
  next_ = Next::header;
  monitor_.finish_call();
  if (refusal) throw with_subject(name, *refusal);
}

Error Engine::fail() {
  Error error = current_error();
  bool all_hear = is_withdrawn();
  if (!all_hear && error.code() == ErrorCode::system && next_ != Next::data &&
      host_link_.is_idle()) {
    const std::span memory =
        next_ == Next::check_in ? check_in_memory() : handshake_->withdrawal_memory();
    all_hear = !memory.empty();
    if (all_hear) withdraw(host_link_.transport(), memory, group_.timeout);
  }
  // A rank that stopped waiting would not pass a withdrawal on.
  all_hear ? monitor_.leave() : monitor_.give_up(error.code());
  host_link_.abort();
  failed_with_ = static_cast<int>(error.code());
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
    : settings_(Settings::resolve(options)),
      tuning_(parts.tuning),
      group_(group_of(parts.host.get(), settings_)),
      call_(group_.rank, group_.size),
      monitor_(group_),
      host_link_(parts.host, host_kernels(), group_, counters_, tuning_.window, &monitor_),
      control_(host_link_),
      calls_(tuning_.first_sequence) {
  settings_.log = settings_.log && group_.rank == 0;
}

void Engine::set_up(const Parts& parts) {
  guarded([] { return "set-up"; },
          [&] {
            std::optional<Error> refusal = connect(parts);
            control_.check_in();
            return refusal;
          });
  counters_ = {};
}

Device Engine::device() const { return context_ ? context_->device() : Device::cpu(); }

Algorithm Engine::algorithm() const {
  if (!host_->doubling && settings_.algorithm != Algorithm::two_level) return Algorithm::shm;
  return settings_.algorithm == Algorithm::shm ? Algorithm::automatic : settings_.algorithm;
}

std::size_t Engine::scratch_bytes() const {
  return host_link_.allocated_bytes() + (context_ ? context_->link().allocated_bytes() : 0) +
         (arena_ ? arena_->region_bytes() : 0);
}

std::shared_ptr<Pending> Engine::defer(Worker::Task task) {
  const auto entered = enter("an asynchronous call");
  const bool background = host_link_.transport().works_in_background();
  if (!background && !std::exchange(explained_inline_, true)) {
    settings_.explain(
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

void Engine::abandon(std::string_view what) noexcept try {
  const auto entered = enter(what);
  drain();
  if (failure_) return;
  guarded([&] { return what; }, []() -> std::optional<Error> { throw out_of_memory(); });
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller throws its own.
}

Result Engine::run(const Request& request) {
  const auto entered = enter(to_string(request.collective));
  drain();
  ++calls_;
  ++counters_.calls;
  const auto name = [&] {
    return std::string(request.refusal.empty() ? to_string(request.collective) : "call") + " #" +
           std::to_string(calls_);
  };
  if (failure_) {
    throw Error(ErrorCode::aborted,
                name() + ": the communicator failed earlier, in " + failure_->what());
  }
  Result result;
  guarded(name, [&] { return attempt(request, result); });
  return result;
}

std::optional<Error> Engine::attempt(const Request& request, Result& result) {
  if (context_) context_->check_working();
  monitor_.check();
  const std::optional<Error> fault = check(request);
  if (context_ && !settings_.check_arguments) {
    // The other ranks may have queued this call, even if this one's buffers say that they are on
    // the host. They would take the next one's messages for its own.
    if (fault)
      reject(std::string(fault->what()) +
             "; with check_arguments off, that fails the communicator");
    if (call_.memory == Memory::device) {
      result = queue_on_device(request);
      return std::nullopt;
    }
  }
  Header header{.refused = 1};
  bool riding = false;
  if (!fault) {
    signature_.assign(call_);
    header = {.hash = signature_.hash()};
    *host_->status = {};
    riding = call_.memory == Memory::host && !needs_direct() && handshake_->board();
    (is_for_device() ? device_ : host_)->reserve_for(call_);
  }
  next_ = Next::data;
  if (handshake_->exchange(header, riding).refused != 0) {
    next_ = Next::check_in;
    Error error = signature_.explain(control_, fault);
    control_.check_in();
    if (error.code() == ErrorCode::transport) throw Error(error);
    return error;
  }
  if (is_for_device()) {
    result = queue_on_device(request);
  } else {
    result = finish_on_host(riding ? Route::rider : choose(*host_), request);
  }
  return std::nullopt;
}

bool Engine::is_for_device() const {
  return call_.memory == Memory::device || (context_ && call_.collective == Collective::barrier);
}

// Takes the request as the current call. Returns what is invalid in it, if anything.
std::optional<Error> Engine::check(const Request& request) {
  if (!request.refusal.empty()) {
    return Error(request.lacks_memory ? ErrorCode::system : ErrorCode::invalid_argument,
                 std::string(request.refusal));
  }
  try {
    if (const auto lost = worker_.take_lost_error())
      reject("nobody waited for an asynchronous call that failed: " + *lost);
    call_.assign(request);
    if (is_for_device() && !context_) {
      reject(
          "the buffers are in device memory, but this communicator has no device; make it with "
          "Device::cuda() in its options");
    }
    if (is_for_device()) context_->check_arguments(call_, request);
    if (call_.has_feedback && call_.lossy())
      call_.plan.fit_feedback(call_, request, *topology_,
                              is_for_device() ? device() : Device::cpu());
  } catch (const Error& error) {
    // The feedback may have found no memory.
    if (error.code() != ErrorCode::invalid_argument && error.code() != ErrorCode::system) throw;
    return error;
  }
  return std::nullopt;
}

// RecursiveDoubling would encode a value at every level.
bool Engine::needs_direct() const {
  return settings_.algorithm == Algorithm::direct || settings_.algorithm == Algorithm::two_level ||
         call_.lossy();
}

Engine::Route Engine::choose(const DataPath& path) const {
  if (!path.doubling || needs_direct()) return Route::direct;
  if (settings_.algorithm == Algorithm::doubling) return Route::doubling;
  return path.doubling->beats_direct(*topology_) ? Route::doubling : Route::direct;
}

void Engine::settle_feedback(const Request& request, Link& link, const DataPath& path) const {
  if (!call_.has_feedback || !call_.lossy()) return;
  FeedbackState& state = *request.feedback;
  state.mark_used();
  if (!request.first_residuals.empty()) return;
  link.kernels().copy_if_flagged(state.now(), state.before(), state.count() * sizeof(float),
                                 path.status, call_.stream);
}

Result Engine::finish_on_host(Route route, const Request& request) {
  DataPath& path = *host_;
  if (settings_.log) explain(route);
  if (route == Route::doubling) path.doubling->run();
  if (route == Route::direct) path.direct.run();
  if (route == Route::direct && call_.collective == Collective::reduce_scatter) {
    // Other ranks hold the rest of the result.
    if (path.doubling) {
      path.doubling->share_status();
    } else {
      const Header own{.found_inf = path.status->found_inf != 0 ? 1U : 0U};
      path.status->found_inf = handshake_->exchange(own, false).found_inf;
    }
  }
  settle_feedback(request, host_link_, path);
  if (request.status != nullptr) StatusAccess::add(*request.status, *path.status);
  return Result(path.status->found_inf != 0);
}

Result Engine::queue_on_device(const Request& request) {
  DataPath& path = *device_;
  context_->watchdog().name_call(call_.collective, calls_);
  context_->begin(path.status, call_.stream);
  bool one_piece = false;
  if (call_.collective != Collective::barrier) {
    const Route route = choose(path);
    if (settings_.log) explain(route);
    if (route == Route::doubling) {
      // With other numbers of ranks, some get a second message from one peer.
      one_piece = path.doubling->run() && path.doubling->round_bytes() <= kUnsplitBytes &&
                  std::has_single_bit(static_cast<unsigned>(call_.size));
    }
    if (route == Route::direct) path.direct.run();
  }
  // A rank that aborts may leave its peers with old bytes and no error. The epoch shows that of one
  // small message from a peer. After more, each rank confirms under a new epoch that it saw the
  // call through, which also gives a reduce_scatter its flag.
  if (!one_piece && call_.size > 1) {
    context_->watchdog().next_epoch(call_.stream);
    path.direct.share_status();
  }
  settle_feedback(request, context_->link(), path);
  return context_->end(path.status, request.status, call_.stream);
}

void Engine::explain(Route route) {
  static constexpr std::array kRoutes = {"rides with the header", "goes by recursive doubling",
                                         "goes by direct exchange"};
  const auto index = static_cast<std::size_t>(route);
  const std::uint32_t bit = 1U << (static_cast<std::size_t>(call_.collective) * kRoutes.size() +
                                   index + (call_.memory == Memory::device ? 16 : 0));
  if ((std::exchange(explained_, explained_ | bit) & bit) != 0) return;
  std::size_t elements = 0;
  for (const Segment& segment : call_.segments) elements += segment.count;
  settings_.explain(std::string(to_string(call_.collective)) + " #" + std::to_string(calls_) +
                    " of " + std::to_string(elements) + " elements" +
                    (call_.memory == Memory::device ? " on the device" : "") +
                    " is the first that " + kRoutes.at(index) +
                    (route == Route::direct && topology_->hierarchical() ? " in two levels" : ""));
}

}  // namespace mpx::detail
