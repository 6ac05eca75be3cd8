// Where the suites keep their buffers. The same tests are linked into programs for the host, for a
// real GPU and for the simulated one.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "mpx/device.hpp"
#include "mpx/transport.hpp"

namespace mpx::test {

struct Target {
  Memory memory = Memory::host;
  // NCCL refuses ranks that share a GPU.
  enum Nccl : std::uint8_t { with_enough_gpus, always, never } nccl = with_enough_gpus;
  // Makes a device transport on a host one.
  std::function<std::shared_ptr<Transport>(std::shared_ptr<Transport>)> transport_without_nccl;
};

// It changes only while no world runs.
inline Target& target() {
  static Target only;
  return only;
}

inline bool on_device() { return target().memory == Memory::device; }

// Returns work(), which runs on host memory.
template <class Work>
auto on_host(const Work& work) {
  struct Restore {
    Memory memory;
    ~Restore() { target().memory = memory; }
  } const restore{std::exchange(target().memory, Memory::host)};
  return work();
}

}  // namespace mpx::test
