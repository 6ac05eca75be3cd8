// NCCL's communicators, groups, sends and receives.
#include "sim/nccl.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "sim/fault.hpp"
#include "sim/memory.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

using namespace mpx::sim;

namespace {

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  std::vector<Transfer> transfers;
  std::function<void()> then;
  ncclResult_t error = ncclSuccess;
};
thread_local Group group;
thread_local std::string last_error;

// The library loads NCCL from the file that this names.
[[gnu::constructor]] void stand_in_for_nccl() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&stand_in_for_nccl), &self);
  setenv("MPX_NCCL", self.dli_fname, 1);
}

ncclComm& alive(ncclComm_t comm) {
  if (comm == nullptr || comm->ended) fault("an NCCL communicator is used after its end");
  return *comm;
}

ncclResult_t refuse(ncclResult_t code, const std::string& why) {
  last_error = why;
  return code;
}

// Most calls on a communicator that does not block return before they have taken effect.
ncclResult_t begin(ncclComm& comm, const std::function<void()>& effect) {
  comm.polls_left = comm.blocking ? 0 : static_cast<int>(++comm.calls % 4);
  if (comm.polls_left == 0) {
    effect();
    return ncclSuccess;
  }
  comm.in_progress = effect;
  return ncclInProgress;
}

ncclResult_t end_group() {
  const Group ended = std::exchange(group, {});
  if (ended.error != ncclSuccess || ended.comm == nullptr) return ended.error;
  ++current().counts.groups;
  return begin(*ended.comm, [ended] {
    submit(*ended.stream, [ended, token = ended.comm->token](Queue& queue) {
      enqueue_group(queue, ended.comm->member, ended.transfers, ended.then);
    });
  });
}

ncclResult_t connection_state(ncclComm& comm) {
  const std::vector<int>& devices = comm.member->clique->devices;
  if (folder_between_processes() == nullptr && std::count(devices.begin(), devices.end(), -1) != 0)
    return ncclInProgress;
  const std::set<int> distinct(devices.begin(), devices.end());
  if (folder_between_processes() == nullptr && distinct.size() != devices.size())
    return refuse(ncclInvalidUsage, "two ranks are on one GPU");
  comm.connected = true;
  return ncclSuccess;
}

// It waits until no graph refers to the communicator.
void end(Entry& entry, ncclComm& comm) {
  comm.ended = true;
  ++comm.member->clique->ended;
  machine().changed.notify_all();
  entry.block_until([&] { return comm.token.use_count() == 1; });
}

ncclResult_t transfer(const char* function, bool sending, const void* data, std::size_t count,
                      ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  const Entry entry(function);
  if (entry.failure() != 0)
    return group.error = refuse(static_cast<ncclResult_t>(entry.failure()), "injected");
  if (type != ncclUint8) fault("only bytes are sent here");
  return add_to_group(alive(comm), stream,
                      {{sending, peer, count, [=] { return bytes_of(data, count); }}});
}

}  // namespace

ncclResult_t mpx::sim::add_to_group(ncclComm& comm, cudaStream_t handle,
                                    const std::vector<Transfer>& transfers,
                                    const std::function<void()>& then) {
  CUstream_st& stream = stream_of(handle);
  if (!comm.connected || comm.in_progress)
    fault("NCCL is called before its last call has finished");
  if (stream.queue->device != comm.member->device) fault("NCCL is given another device's stream");
  if (group.comm != nullptr && (group.comm != &comm || group.stream != &stream || then))
    fault("only groups of sends and receives on one stream are simulated");
  for (const Transfer& one : transfers) {
    if (one.peer < 0 || one.peer >= std::ssize(comm.member->clique->devices))
      fault("there is no such peer");
    if (!comm.peers.insert(one.peer).second) continue;
    if (stream.capture) fault("NCCL has to connect during a capture");
    ++current().counts.allocations;
  }
  group.comm = &comm;
  group.stream = &stream;
  group.transfers.insert(group.transfers.end(), transfers.begin(), transfers.end());
  group.then = then;
  return group.depth == 0 ? end_group() : ncclSuccess;
}

ncclResult_t ncclGetVersion(int* version) {
  const Entry entry;
  *version = machine().hardware.nccl_version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  thread_local std::string text;
  return (text = "simulated NCCL error " + std::to_string(result)).c_str();
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Entry entry("ncclGetUniqueId");
  static int made = 0;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%d.%d", getpid(), made++);
  return static_cast<ncclResult_t>(entry.failure());
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Entry entry("ncclCommInitRankConfig");
  if (entry.failure() != 0) return refuse(static_cast<ncclResult_t>(entry.failure()), "injected");
  static auto* const cliques = new std::map<std::string, std::shared_ptr<Clique>>;
  static auto* const comms = new std::deque<ncclComm>;
  std::shared_ptr<Clique>& clique = (*cliques)[id.internal];
  if (!clique)
    clique = std::make_shared<Clique>(Clique{id.internal, std::vector<int>(ranks, -1), 0, {}});
  clique->devices.at(rank) = current_index();
  *comm = &comms->emplace_back();
  (*comm)->member = std::make_shared<Member>(Member{clique, rank, current_index()});
  (*comm)->blocking = config->blocking != 0;
  if (!(*comm)->blocking) return ncclInProgress;
  if (folder_between_processes() == nullptr && ranks > 1)
    fault("ranks that are threads must not block in NCCL");
  return connection_state(**comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Entry entry(Entry::no_context);
  ncclComm& comm = alive(handle);
  if (comm.in_progress && --comm.polls_left == 0) std::exchange(comm.in_progress, {})();
  const int broken = machine().devices[comm.member->device].network_error;
  *state = broken != 0        ? refuse(static_cast<ncclResult_t>(broken), "the network is down")
           : !comm.connected  ? connection_state(comm)
           : comm.in_progress ? ncclInProgress
                              : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  const Entry entry;
  ncclComm& comm = alive(handle);
  if (!comm.member->last_group.reached()) fault("NCCL is finalized with work on the device");
  return begin(comm, [] {});
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  Entry entry;
  ncclComm& comm = alive(handle);
  if (comm.in_progress || !comm.member->last_group.reached())
    fault("NCCL is destroyed while it is busy");
  end(entry, comm);
  // It is collective over a host's ranks.
  const Clique& clique = *comm.member->clique;
  entry.block_until([&] {
    return folder_between_processes() != nullptr || clique.ended == clique.devices.size();
  });
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  Entry entry;
  ncclComm& comm = alive(handle);
  if (comm.blocking) fault("only a communicator that does not block can be aborted safely");
  comm.member->aborted = true;
  comm.in_progress = {};
  end(entry, comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Entry entry("ncclGroupEnd");
  if (group.depth == 0) fault("an NCCL group ends that never started");
  if (entry.failure() != 0)
    group.error = refuse(static_cast<ncclResult_t>(entry.failure()), "injected");
  return --group.depth == 0 ? end_group() : ncclSuccess;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return transfer("ncclSend", true, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return transfer("ncclRecv", false, data, count, type, peer, comm, stream);
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
