#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "job/json.hpp"

namespace mpx::bench {

// Short messages between the ranks that do not pass through MPI, so that they work while a rank is
// stuck in it. They are UDP datagrams over IPv4, with a key of the job's. Some may be lost.
class Mailbox {
 public:
  // Collective over MPI_COMM_WORLD.
  Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(cards_.size()); }
  [[nodiscard]] std::string host(int rank) const { return cards_[rank].host.data(); }
  // Whether a test message from each rank reached the next.
  [[nodiscard]] bool works() const { return works_; }

  // It adds "from", with this rank.
  void send(int to, Json message) const;
  [[nodiscard]] std::optional<Json> receive(std::chrono::milliseconds within) const;

 private:
  struct Card {
    std::array<char, 65> host;
    std::uint64_t key;  // Only rank 0's is used.
    std::uint16_t port;
    std::array<std::uint32_t, 8> addresses;  // Until the first 0.
  };

  void exchange(const Card& own);

  int rank_ = 0;
  int socket_ = -1;
  std::vector<Card> cards_;
  bool works_ = false;
};

}  // namespace mpx::bench
