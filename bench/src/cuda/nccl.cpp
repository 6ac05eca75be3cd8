#include "cuda/nccl.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>

#include "calls/primitives.hpp"

namespace mpx::bench {
namespace {

// Where mpx looks, in its order.
void* open_nccl() {
  const char* const path = std::getenv("MPX_NCCL");
  // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the user names the library.
  if (path != nullptr && *path != '\0') return dlopen(path, RTLD_NOW);
  void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  return library != nullptr ? library : dlopen(MPX_NCCL_AT_BUILD, RTLD_NOW);
}

void settle(ncclComm_t comm) {
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress; check_nccl(state))
    check_nccl(MPX_NCCL(ncclCommGetAsyncError)(comm, &state));
}

}  // namespace

void* find_in_nccl(const char* name) {
  static void* const library = open_nccl();
  if (library == nullptr) throw std::runtime_error("cannot load NCCL; MPX_NCCL can name the file");
  void* const function = dlsym(library, name);
  if (function == nullptr) throw std::runtime_error(std::string("cannot find NCCL's ") + name);
  return function;
}

void check_nccl(ncclResult_t result) {
  if (result != ncclSuccess && result != ncclInProgress)
    throw std::runtime_error(std::string("NCCL: ") + MPX_NCCL(ncclGetErrorString)(result));
}

std::function<void()> nccl_group_to_self(const Buffer& from, const Buffer& to, Stream stream,
                                         bool blocking) {
  ncclUniqueId id{};
  check_nccl(MPX_NCCL(ncclGetUniqueId)(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking ? 1 : 0;
  ncclComm_t made = nullptr;
  check_nccl(MPX_NCCL(ncclCommInitRankConfig)(&made, 1, id, 0, &config));
  const std::shared_ptr<ncclComm> comm(
      made, blocking ? MPX_NCCL(ncclCommDestroy) : MPX_NCCL(ncclCommAbort));
  settle(made);
  return [=] {
    auto* const handle = static_cast<cudaStream_t>(stream.handle);
    check_nccl(MPX_NCCL(ncclGroupStart)());
    check_nccl(MPX_NCCL(ncclSend)(from.data, from.count, ncclUint8, 0, comm.get(), handle));
    check_nccl(MPX_NCCL(ncclRecv)(to.data, to.count, ncclUint8, 0, comm.get(), handle));
    check_nccl(MPX_NCCL(ncclGroupEnd)());
    if (!blocking) settle(comm.get());
  };
}

}  // namespace mpx::bench
