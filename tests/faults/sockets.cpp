#include "faults/sockets.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <stdexcept>
#include <utility>

namespace mpx::test {

class Sockets::Endpoint final : public Transport {
 public:
  Endpoint(std::vector<int> ends, int rank, std::string host)
      : ends_(std::move(ends)), rank_(rank), host_(std::move(host)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(ends_.size()); }
  [[nodiscard]] std::string host() const override { return host_; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    for (const Send& s : sends) check(send(ends_[s.peer], s.data, s.bytes, MSG_NOSIGNAL), s.bytes);
    batches_.emplace_back(receives.begin(), receives.end());
    return 0;
  }

  // It has no deadline, so the sweep's own must end a rank that waits for a live peer.
  std::vector<int> wait(Batch /*batch*/, Stream /*stream*/, Deadline /*deadline*/) override {
    for (const Receive& r : batches_.front())
      check(recv(ends_[r.peer], r.data, r.bytes, MSG_WAITALL), r.bytes);
    batches_.pop_front();
    return {};
  }

  bool abort() noexcept override { return true; }

 private:
  static void check(ssize_t moved, std::size_t bytes) {
    if (std::cmp_not_equal(moved, bytes)) throw std::runtime_error("the connection is closed");
  }

  std::vector<int> ends_;
  int rank_;
  std::string host_;
  std::deque<std::vector<Receive>> batches_;
};

Sockets::Sockets(int size) : ends_(size, std::vector<int>(size, -1)) {
  for (int rank = 0; rank < size; ++rank) {
    for (int peer = 0; peer < rank; ++peer) {
      std::array<int, 2> pair{};
      if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) != 0) throw std::runtime_error("socket");
      ends_[rank][peer] = pair[0];
      ends_[peer][rank] = pair[1];
    }
  }
}

void Sockets::close_all_but(int rank) {
  for (int other = 0; other < std::ssize(ends_); ++other) {
    for (int& end : ends_[other]) {
      if (other != rank && end >= 0) close(std::exchange(end, -1));
    }
  }
}

std::shared_ptr<Transport> Sockets::transport(int rank, const std::string& host) {
  close_all_but(rank);
  return std::make_shared<Endpoint>(ends_[rank], rank, host);
}

}  // namespace mpx::test
