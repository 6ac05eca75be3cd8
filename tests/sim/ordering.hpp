// Weak memory between devices. What a kernel stores in a peer's memory may land at once, or be held
// back until a release covers it. The peer goes on reading the old bytes until it has acquired that
// release. A release covers a thread's own stores, and its block's from before the last barrier.
// An acquire holds for its thread, and for the block from the next barrier on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "sim/control.hpp"

namespace mpx::sim {

// What one block has stored and seen.
class View {
 public:
  View() = default;
  // `sent` counts the bytes that it stores in peers' memory.
  View(int device, PeerAccess access, long* sent);

  // For an access of the running thread, at an offset in the address space. They return the bytes.
  std::byte* for_store(std::size_t offset, std::size_t bytes);
  [[nodiscard]] const std::byte* for_load(std::size_t offset) const;

  void signal(int owner, std::size_t offset, std::uint64_t value, bool releases);
  void acquire(std::size_t offset);
  void pass_barrier();
  void finish();

  [[nodiscard]] const std::set<int>& peers() const { return peers_; }

 private:
  struct Store {
    std::size_t offset;
    std::size_t bytes;  // 0 if it has landed.
    unsigned thread;
    unsigned barriers;
    alignas(16) std::array<std::byte, 16> value;
  };
  struct Acquired {
    unsigned thread;
    int writer;
    std::uint64_t time;
  };

  void release(bool all);

  int device_ = 0;
  PeerAccess access_ = PeerAccess::works;
  long* sent_ = nullptr;
  bool eager_ = false;
  unsigned barriers_ = 0;
  std::vector<Store> unreleased_;
  std::map<int, std::uint64_t> seen_;  // By writer, the time of the last release acquired.
  std::vector<Acquired> acquired_;     // Since the last barrier.
  std::set<int> peers_;                // Those that it has signalled.
};

// For a thread. Others may run before each returns.
std::uint64_t load_atomically(const std::uint64_t* address, bool acquires, bool system_scope);
void store_atomically(std::uint64_t* address, std::uint64_t value, bool releases,
                      bool system_scope);

// For memory that is freed.
void forget_stores(std::size_t offset, std::size_t bytes);

}  // namespace mpx::sim
