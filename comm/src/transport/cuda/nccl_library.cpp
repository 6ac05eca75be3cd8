#include "transport/cuda/nccl_library.hpp"

#include <dlfcn.h>

#include <mutex>
#include <optional>

#include "mpx/error.hpp"
#include "transport/nccl.hpp"

namespace mpx::detail {
namespace {

// Older ones can crash or hang after a group on a communicator that does not block.
constexpr int kOldestVersion = NCCL_VERSION(2, 27, 0);

std::optional<Nccl> loaded;

std::string version_text(int version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

void* open_library(const std::string& path) {
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
  if (void* library = dlopen(path.empty() ? "libnccl.so.2" : path.c_str(), kFlags)) return library;
  const std::string cause = dlerror();
  if (void* library = path.empty() ? dlopen(MPX_NCCL_AT_BUILD, kFlags) : nullptr) return library;
  throw Error(ErrorCode::device, "cannot load NCCL: " + cause + "; MPX_NCCL can name the file");
}

Nccl find_functions(void* library) {
  Nccl nccl{};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function != nullptr) return;
    throw Error(ErrorCode::device, std::string("the NCCL library has no ") + name + "; mpx needs " +
                                       version_text(kOldestVersion) + " or later");
  };
  find(nccl.get_version, "ncclGetVersion");
  find(nccl.get_error_string, "ncclGetErrorString");
  find(nccl.get_last_error, "ncclGetLastError");
  find(nccl.get_unique_id, "ncclGetUniqueId");
  find(nccl.comm_init_rank_config, "ncclCommInitRankConfig");
  find(nccl.comm_get_async_error, "ncclCommGetAsyncError");
  find(nccl.comm_finalize, "ncclCommFinalize");
  find(nccl.comm_destroy, "ncclCommDestroy");
  find(nccl.comm_abort, "ncclCommAbort");
  find(nccl.group_start, "ncclGroupStart");
  find(nccl.group_end, "ncclGroupEnd");
  find(nccl.send, "ncclSend");
  find(nccl.recv, "ncclRecv");
  return nccl;
}

}  // namespace

void Nccl::check(ncclResult_t result, const char* function) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  std::string message = std::string(function) + ": " + get_error_string(result);
  const char* const detail = get_last_error(nullptr);
  if (detail != nullptr && *detail != '\0') message.append(" (").append(detail).append(")");
  throw Error(ErrorCode::transport, message);
}

const Nccl& nccl() { return *loaded; }

std::string load_nccl(const std::string& path) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Nccl found = loaded ? *loaded : find_functions(open_library(path));
  int version = 0;
  found.check(found.get_version(&version), "ncclGetVersion");
  if (version < kOldestVersion) {
    throw Error(ErrorCode::device, "NCCL is version " + version_text(version) + ", but mpx needs " +
                                       version_text(kOldestVersion) + " or later");
  }
  if (!loaded) loaded = found;
  return version_text(version);
}

}  // namespace mpx::detail
