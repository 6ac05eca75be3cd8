// The runtime's ways to share memory: with the host, between devices, and between processes. An
// exported allocation is a file in MPX_SIM_FOLDER, and each import of it is another link to that.
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "sim/fault.hpp"
#include "sim/memory.hpp"
#include "sim/messages.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

using namespace mpx::sim;
namespace fs = std::filesystem;

namespace {

struct Shared {
  std::map<void*, void*> pinned;    // From the host's address to the devices'.
  std::map<void*, fs::path> files;  // Of what is exported or imported.
  std::map<void*, std::vector<std::byte>> managed;
};
Shared& shared() {
  static auto* const only = new Shared;
  return *only;
}

fs::path new_name() {
  static int count = 0;
  if (folder_between_processes() == nullptr) fault("sharing with a process needs MPX_SIM_FOLDER");
  return fs::path(folder_between_processes()) /
         ("memory-" + std::to_string(getpid()) + "-" + std::to_string(count++));
}

void map_file(void* address, const fs::path& path) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, static_cast<off_t>(size_of(address))) != 0)
    fault("cannot make " + path.string());
  back_with_file(address, file);
  close(file);
  shared().files[address] = path;
}

}  // namespace

void mpx::sim::withdraw_export(void* address) {
  const auto file = shared().files.extract(address);
  if (!file) return;
  if (fs::hard_link_count(file.mapped()) > 1)
    fault("memory is freed before its importer has closed it");
  fs::remove(file.mapped());
}

bool mpx::sim::free_managed(void* address) { return shared().managed.erase(address) != 0; }

// A kernel reads it through plain pointers.
cudaError_t cudaMallocManaged(void** address, std::size_t bytes, unsigned /*flags*/) {
  const Entry entry;
  std::vector<std::byte> memory(bytes);
  *address = memory.data();
  shared().managed[*address] = std::move(memory);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* host, std::size_t bytes, unsigned /*flags*/) {
  const Entry entry;
  ++current().counts.allocations;
  shared().pinned[host] = pin(host, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned /*flags*/) {
  const Entry entry;
  *address = shared().pinned.at(host);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* host) {
  const cudaError_t result = cudaDeviceSynchronize();
  const Entry entry;
  release(shared().pinned.extract(host).mapped());
  return result;
}

// Only its attributes are simulated.
cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  const Entry entry;
  *address = pin(nullptr, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  const Entry entry;
  if (machine().hardware.peer_access == PeerAccess::refused) return cudaErrorPeerAccessUnsupported;
  return enable_access(current_index(), peer) ? cudaSuccess : cudaErrorPeerAccessAlreadyEnabled;
}

// Only memory that still holds zeros is exported here, as a new file does.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  const Entry entry;
  const fs::path path = new_name();
  map_file(address, path);
  *handle = {};
  path.filename().string().copy(handle->reserved, sizeof handle->reserved - 1);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  const Entry entry;
  if (machine().hardware.peer_access == PeerAccess::refused) return cudaErrorPeerAccessUnsupported;
  const fs::path link = new_name();
  std::error_code error;
  fs::create_hard_link(link.parent_path() / handle.reserved, link, error);
  if (error) return cudaErrorInvalidValue;
  *address = allocate(fs::file_size(link), kImported);
  map_file(*address, link);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  const Entry entry;
  fs::remove(shared().files.extract(address).mapped());
  release(address);
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
