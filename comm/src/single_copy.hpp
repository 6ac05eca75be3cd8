#pragma once

#include <sys/uio.h>

#include <memory>
#include <string>
#include <vector>

#include "arena.hpp"
#include "opening.hpp"
#include "payload.hpp"

namespace mpx::detail {

// A large allgather on one host. Each rank puts its own slice in its output, and reads the other
// slices from their owners' outputs with process_vm_readv: one copy, where slots take two.
class SingleCopy {
 public:
  // Collective. Returns null on every rank, and says why, unless all ranks want it and a real read
  // of every peer works.
  static std::unique_ptr<SingleCopy> connect(Control& control, Arena& arena, Opening& opening,
                                             Payload& payload, bool wanted, std::string& why_not);

  SingleCopy(Arena& arena, Opening& opening, Payload& payload);

  [[nodiscard]] bool suits(std::size_t least_bytes) const;

  // Returns the flags of all ranks. With kUnreadable, the call has to be run again another way.
  // Each rank's own slice is then in its output already.
  std::uint64_t run();

 private:
  // What a peer reads first.
  struct Directory {
    std::uint64_t token = 0;
    std::byte* first_output = nullptr;
    std::byte* const* outputs = nullptr;  // By segment.
  };
  struct Peer {
    std::int64_t pid;
    Directory* directory;
    std::uint64_t token;
  };

  bool read_from(int owner);
  void add(void* to, const void* from, std::size_t bytes);
  bool flush(int owner);

  Arena& arena_;
  Opening& opening_;
  Payload& payload_;
  const Call& call_;
  Directory directory_;
  std::vector<Peer> peers_;
  std::vector<std::byte*> outputs_;
  std::vector<std::byte*> peer_outputs_;
  Chunk own_;
  std::vector<iovec> local_;
  std::vector<iovec> remote_;
};

}  // namespace mpx::detail
