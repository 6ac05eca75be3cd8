#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "mpx/transport.hpp"

namespace mpx::oracle {

// Transports for ranks that are threads, as strict as the interface allows. Nothing is buffered,
// sizes must match exactly, a receive's memory is poisoned when it is posted, and bytes move only
// when one end waits. Only a receive of 512 to `unsized` bytes takes a shorter message.
class ThreadNetwork {
 public:
  // The last two are what a transport's max_unsized_bytes() and accepts_user_buffers() give.
  explicit ThreadNetwork(int size, std::size_t unsized = 0, bool any_memory = false)
      : size_(size), unsized_(unsized), any_memory_(any_memory), wakers_(size) {}

  // The network must outlive it.
  std::shared_ptr<Transport> transport(int rank, const std::string& host = "one-host");

 private:
  class Endpoint;
  struct Message {
    int from;
    int to;
    const void* source = nullptr;
    void* target = nullptr;
    std::size_t sent_bytes = 0;
    std::size_t expected_bytes = 0;
    bool delivered = false;
  };
  // Messages from one rank to another of which only one end has been posted.
  using Unmatched = std::deque<std::shared_ptr<Message>>;

  int size_;
  std::size_t unsized_;
  bool any_memory_;
  std::mutex mutex_;
  std::vector<std::condition_variable> wakers_;
  std::map<std::pair<int, int>, Unmatched> unmatched_;
};

}  // namespace mpx::oracle
