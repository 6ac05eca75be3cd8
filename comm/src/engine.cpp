#include "engine.hpp"

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "reduce/arguments.hpp"
#include "shm_mailbox.hpp"
#include "shm_opening.hpp"
#include "transport_mailbox.hpp"
#include "transport_opening.hpp"

namespace mpx::detail {
namespace {

Roster roster_of(const Transport* transport, const Settings& settings) {
  if (transport == nullptr) refuse("set-up: the transport is null");
  const int rank = transport->rank();
  const int size = transport->size();
  if (rank < 0 || rank >= size) {
    refuse("set-up: the transport is rank " + std::to_string(rank) + " of " + std::to_string(size));
  }
  return {rank, size, settings.timeout, {}};
}

std::unique_ptr<Mailbox> make_mailbox(Link& link, Arena* arena, const Tuning& tuning) {
  if (arena != nullptr) return std::make_unique<ShmMailbox>(*arena, tuning.first_sequence);
  std::vector<int> everyone(link.roster().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return std::make_unique<TransportMailbox>(link, std::move(everyone), tuning.transport_slot_bytes);
}

bool all_equal(const std::vector<std::string>& texts) {
  return std::equal(texts.begin() + 1, texts.end(), texts.begin());
}

// The exception being handled, as an Error. Any other comes from a transport or from memory.
Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::system, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::transport, error.what()};
  }
}

}  // namespace

Engine::Path::Path(const Call& call, Link& link, Arena* arena, const Tuning& tuning)
    : status(reinterpret_cast<StatusData*>(link.allocate(sizeof(StatusData)))),
      payload(call, link.kernels(), status, tuning.streaming_bytes),
      mailbox(make_mailbox(link, arena, tuning)),
      direct(payload, *mailbox, /*relay=*/arena == nullptr && call.size > 2) {
  if (arena == nullptr) {
    doubling.emplace(payload, link,
                     parcel_capacity(tuning.doubling_bytes, 1, tuning.doubling_bytes));
  }
}

template <class Name, class Action>
void Engine::guarded(const Name& name, const Action& action) {
  std::optional<Error> refusal;
  try {
    refusal = action();
  } catch (const std::exception&) {
    const Error error = current_error();
    if (arena_) arena_->give_up(error.code());
    host_link_.abort();
    if (device_link_) device_link_->abort();
    failure_ = name() + ": " + error.what();
    throw Error(error.code(), failure_);
  }
  if (refusal) throw Error(refusal->code(), name() + ": " + refusal->what());
}

Engine::Engine(const Parts& parts, const CommOptions& options)
    : settings_(Settings::resolve(options)),
      tuning_(parts.tuning),
      roster_(roster_of(parts.host.get(), settings_)),
      call_(roster_.rank, roster_.size),
      host_link_(parts.host, host_kernels(), roster_),
      control_(host_link_),
      device_kernels_(parts.device_kernels),
      calls_(tuning_.first_sequence) {
  settings_.log = settings_.log && roster_.rank == 0;
  guarded([] { return std::string("set-up"); }, [&] { return connect(parts); });
}

std::optional<Error> Engine::connect(const Parts& parts) {
  std::vector<std::string> protocols;
  for (const std::uint64_t protocol : control_.gather(tuning_.protocol))
    protocols.push_back(std::to_string(protocol));
  if (!all_equal(protocols)) {
    return Error(ErrorCode::mismatch,
                 "the ranks run different versions of mpx; their protocol differs: " +
                     values_by_rank(protocols));
  }
  roster_.hosts = control_.gather_text(parts.host->host());
  const std::string faults = faults_by_rank(control_.gather_text(settings_.fault));
  if (!faults.empty()) return Error(ErrorCode::invalid_argument, faults);
  const auto algorithms = control_.gather_text(std::string(to_string(settings_.algorithm)));
  if (!all_equal(algorithms)) {
    return Error(ErrorCode::mismatch,
                 "algorithm (MPX_ALGORITHM) differs: " + values_by_rank(algorithms));
  }
  if (settings_.algorithm == Algorithm::shm && !all_equal(roster_.hosts)) {
    return Error(ErrorCode::invalid_argument,
                 "algorithm shm needs all ranks on one host, but " + values_by_rank(roster_.hosts));
  }
  connect_host();
  if (parts.device) {
    device_link_.emplace(parts.device, *device_kernels_, roster_);
    device_.emplace(call_, *device_link_, nullptr, tuning_);
  }
  return std::nullopt;
}

void Engine::connect_host() {
  std::string why_not;
  if (settings_.algorithm == Algorithm::doubling || settings_.algorithm == Algorithm::direct) {
    why_not = "algorithm " + std::string(to_string(settings_.algorithm)) + " is forced";
  } else if (!all_equal(roster_.hosts)) {
    why_not = "the ranks are on several hosts";
  } else {
    arena_ = Arena::connect(control_, host_link_, tuning_, why_not);
  }
  host_.emplace(call_, host_link_, arena_.get(), tuning_);
  const std::string ranks = std::to_string(roster_.size) + " ranks use ";
  if (!arena_) {
    settings_.explain(ranks + "the transport, not shared memory: " + why_not);
    opening_ = std::make_unique<TransportOpening>(host_link_, *host_->doubling,
                                                  tuning_.transport_rider_bytes);
    return;
  }
  settings_.explain(ranks + "shared memory, " + std::to_string(arena_->region_bytes()) +
                    " bytes each");
  opening_ = std::make_unique<ShmOpening>(*arena_, host_->payload, tuning_.first_sequence);
}

Algorithm Engine::algorithm() const {
  if (arena_) return Algorithm::shm;
  return settings_.algorithm == Algorithm::shm ? Algorithm::automatic : settings_.algorithm;
}

std::size_t Engine::scratch_bytes() const {
  return host_link_.allocated_bytes() + (device_link_ ? device_link_->allocated_bytes() : 0) +
         (arena_ ? arena_->region_bytes() : 0);
}

Result Engine::run(const Request& request) {
  if (busy_.exchange(true, std::memory_order_acquire)) {
    refuse(std::string(to_string(request.collective)) +
           ": another thread is in a call on this communicator; give each thread its own");
  }
  const auto leave = [](std::atomic<bool>* busy) { busy->store(false, std::memory_order_release); };
  const std::unique_ptr<std::atomic<bool>, decltype(leave)> entered(&busy_, leave);

  ++calls_;
  const auto name = [&] {
    return std::string(to_string(request.collective)) + " #" + std::to_string(calls_);
  };
  if (!failure_.empty()) {
    throw Error(ErrorCode::aborted, name() + ": the communicator failed earlier, in " + failure_);
  }
  StatusData found;
  guarded(name, [&] { return attempt(request, found); });
  if (request.status != nullptr) {
    StatusData& total = StatusAccess::data(*request.status);
    total.found_inf |= found.found_inf;
    total.sum_of_squares += found.sum_of_squares;
  }
  return Result(found.found_inf != 0);
}

std::optional<Error> Engine::attempt(const Request& request, StatusData& found) {
  if (arena_) arena_->check_nobody_gave_up();
  const std::string fault = check(request);
  Header header{.refused = 1};
  bool riding = false;
  if (fault.empty()) {
    signature_.assign(call_);
    header = {.hash = signature_.hash()};
    host_->payload.clear_status();
    riding = call_.memory == Memory::host && settings_.algorithm != Algorithm::direct &&
             opening_->board();
  }
  if (opening_->exchange(header, riding).refused != 0) {
    Error error = signature_.explain(control_, fault);
    if (error.code() == ErrorCode::transport) throw Error(error);
    return error;
  }
  Path& path = call_.memory == Memory::host ? *host_ : *device_;
  const Route route = riding ? Route::rider : choose(path);
  if (settings_.log) explain(route);
  if (!riding) transfer(path, route);
  found = path.payload.read_status();
  return std::nullopt;
}

// Takes the request as the current call. Returns what is invalid in it, if anything.
std::string Engine::check(const Request& request) {
  try {
    call_.assign(request);
  } catch (const Error& error) {
    return error.what();
  }
  if (call_.memory == Memory::device && !device_) {
    return "the buffers are in device memory, but this communicator has no device";
  }
  return {};
}

Engine::Route Engine::choose(const Path& path) const {
  if (!path.doubling || settings_.algorithm == Algorithm::direct) return Route::direct;
  if (settings_.algorithm == Algorithm::doubling) return Route::doubling;
  return path.doubling->beats_direct() ? Route::doubling : Route::direct;
}

// Afterwards the path's status holds the flag of all ranks.
void Engine::transfer(Path& path, Route route) {
  path.payload.clear_status();
  if (route == Route::doubling) {
    path.doubling->run();
    return;
  }
  path.direct.run();
  if (call_.collective != Collective::reduce_scatter) return;
  // Other ranks hold the rest of the result.
  if (path.doubling) {
    path.doubling->share_status();
  } else {
    const Header own{.found_inf = path.payload.read_status().found_inf != 0 ? 1U : 0U};
    path.status->found_inf = opening_->exchange(own, false).found_inf;
  }
}

void Engine::explain(Route route) {
  static constexpr std::array kRoutes = {"rides with the header", "goes by recursive doubling",
                                         "goes by direct exchange"};
  const auto index = static_cast<std::size_t>(route);
  const std::uint32_t bit =
      1U << (static_cast<std::size_t>(call_.collective) * kRoutes.size() + index);
  if ((std::exchange(explained_, explained_ | bit) & bit) != 0) return;
  std::size_t elements = 0;
  for (const Segment& segment : call_.segments) elements += segment.count;
  settings_.explain(std::string(to_string(call_.collective)) + " #" + std::to_string(calls_) +
                    " of " + std::to_string(elements) + " elements is the first that " +
                    kRoutes.at(index));
}

}  // namespace mpx::detail
