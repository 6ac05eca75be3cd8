// How NCCL's groups run. Nothing is buffered: a message moves once both of its groups are at the
// front of their streams, and a group finishes when all of its messages have. Messages between two
// ranks match in order, and must be of one size.
//
// With MPX_SIM_FOLDER set, the other ranks are other processes, and messages are files in there.
#pragma once

#include <nccl.h>

#include <optional>

#include "sim/machine.hpp"

namespace mpx::sim {

struct Message;

struct Channel {
  std::deque<std::shared_ptr<Message>> unmatched;  // All sends, or all receives.
  std::vector<std::byte> last;                     // The start of the last message that moved.
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

struct Clique {
  std::string name;
  std::vector<int> devices;                         // By rank. -1 until it has come.
  std::size_t ended = 0;                            // How many ranks have.
  std::map<std::pair<int, int>, Channel> channels;  // From one rank to another.
};

struct Member {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  int device = 0;
  bool aborted = false;
  Mark last_group = {};
};

struct Transfer {
  bool sending;
  int peer;
  std::size_t bytes;
  std::function<std::byte*()> reach;  // Called when the bytes move.
};

const char* folder_between_processes();

// `then` runs once all of the transfers have finished.
void enqueue_group(Queue& queue, const std::shared_ptr<Member>& member,
                   const std::vector<Transfer>& transfers, const std::function<void()>& then);

}  // namespace mpx::sim
