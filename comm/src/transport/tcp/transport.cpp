// The transport over TCP. It has no thread: bytes move only while a call is in here.
//
// Two ranks connect at their first message, and the higher one dials. A communicator greets its
// peers at set-up, so from then on the end of a peer closes a connection that is being read.
#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "mpx/tcp.hpp"
#include "reduce/arguments.hpp"
#include "reduce/runtime/errors.hpp"
#include "transport/peer_lost.hpp"
#include "transport/tcp/connection.hpp"

namespace mpx {
namespace detail {
namespace {

// Its batches must be waited for in the order in which they were posted, as a Link does.
class TcpTransport final : public Transport {
 public:
  TcpTransport(std::shared_ptr<Listener> listener, std::vector<Address> addresses, int rank)
      : listener_(std::move(listener)),
        addresses_(std::move(addresses)),
        rank_(rank),
        connections_(addresses_.size()),
        stuck_in_(addresses_.size()) {
    open_.reserve(kUsualTransfers);
    awaited_.reserve(kUsualTransfers + Listener::kMostCallers + 1);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(addresses_.size()); }
  [[nodiscard]] bool resumes_waits() const override { return true; }
  [[nodiscard]] std::size_t max_unsized_bytes() const override { return (1U << 31) - 1; }
  [[nodiscard]] bool accepts_user_buffers() const override { return true; }

  // A batch's id is the number of transfers posted up to its end.
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    const auto add = [&](const auto& message, bool is_send) {
      open_.push_back({message.peer, is_send,
                       const_cast<std::byte*>(static_cast<const std::byte*>(message.data)),
                       static_cast<std::uint32_t>(message.bytes)});
    };
    for (const Send& send : sends) add(send, true);
    advance();
    for (const Receive& receive : receives) add(receive, false);
    return closed_ + open_.size();
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    const std::span transfers = std::span(open_).first(batch - closed_);
    const auto done = [&] { return std::ranges::all_of(transfers, &Transfer::done); };
    for (Deadline moved_at = Deadline::clock::now(); !done();) {
      if (lost_) throw PeerLost(*lost_);
      const bool moved = advance();
      if (done() || lost_) continue;
      const Deadline now = Deadline::clock::now();
      if (now >= deadline) return late_among(transfers);
      if (moved) {
        moved_at = now;
      } else if (now - moved_at < kPollFor) {
        std::this_thread::yield();
      } else {
        const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now).count();
        poll(awaited_.data(), awaited_.size(), static_cast<int>(std::min<long>(left, 1000)));
      }
    }
    open_.erase(open_.begin(), open_.begin() + std::ssize(transfers));
    closed_ = batch;
    return {};
  }

  void progress() override { advance(); }

  bool abort() noexcept override {
    listener_->close();
    for (Connection& connection : connections_) connection.socket().close();
    return true;
  }

 private:
  // More than a Link has open, so that no call allocates half way.
  static constexpr std::size_t kUsualTransfers = 1024;
  // Waking from a sleep takes longer than a short message does.
  static constexpr std::chrono::microseconds kPollFor{500};

  static std::vector<int> late_among(std::span<const Transfer> transfers) {
    std::vector<int> late;
    for (const Transfer& transfer : transfers) {
      if (!transfer.done()) late.push_back(transfer.peer);
    }
    return late;
  }

  // One pass over all open transfers. Returns whether any has moved. A failure is kept for the wait
  // that it holds up.
  bool advance() try {
    ++pass_;
    awaited_.clear();
    bool moved = false;
    for (std::size_t i = 0; i < open_.size() && !lost_; ++i) {
      Transfer& transfer = open_[i];
      std::uint64_t& stuck_in = stuck_in_[transfer.peer][transfer.sends ? 1 : 0];
      if (transfer.done() || stuck_in == pass_) continue;
      Connection& connection = connections_[transfer.peer];
      const bool ready = connection.is_ready() || connect(transfer.peer);
      if (ready) {
        moved |= transfer.sends ? connection.send(std::span(open_).subspan(i))
                                : connection.receive(transfer);
      }
      if (transfer.done()) continue;
      stuck_in = pass_;
      const short event = transfer.sends || !ready ? POLLOUT : POLLIN;
      awaited_.push_back({connection.socket().number(), event, 0});
    }
    return moved;
  } catch (const PeerLost& lost) {
    lost_ = lost;
    return false;
  }

  bool connect(int peer) {
    if (peer < rank_) return connections_[peer].dial(peer, addresses_[peer], rank_);
    const auto admit = [&](std::uint32_t caller, Socket& socket) {
      if (std::cmp_greater(caller, rank_) && caller < connections_.size() &&
          !connections_[caller].is_ready())
        connections_[caller].answer(socket);
    };
    if (std::exchange(listened_in_, pass_) != pass_) listener_->poll(admit, awaited_);
    return connections_[peer].is_ready();
  }

  std::shared_ptr<Listener> listener_;
  std::vector<Address> addresses_;
  int rank_;
  std::vector<Connection> connections_;
  std::vector<Transfer> open_;  // Oldest first.
  Batch closed_ = 0;
  std::optional<PeerLost> lost_;

  std::uint64_t pass_ = 0;
  std::uint64_t listened_in_ = 0;
  // By peer and direction: the last pass in which a transfer stopped, and so held up those behind.
  std::vector<std::array<std::uint64_t, 2>> stuck_in_;
  std::vector<pollfd> awaited_;  // What the last pass stopped at.
};

std::shared_ptr<Transport> make_transport(std::shared_ptr<Listener> listener,
                                          std::span<const std::string> texts) {
  std::vector<Address> addresses;
  int rank = -1;
  for (const std::string& text : texts) {
    const auto index = static_cast<int>(addresses.size());
    try {
      addresses.push_back(Address::parse(text));
    } catch (const Error& error) {
      reject("address " + std::to_string(index) + ": " + error.what());
    }
    if (addresses.back().key != listener->address().key) continue;
    if (std::exchange(rank, index) >= 0) reject("this endpoint's address is listed twice");
  }
  if (rank < 0) reject("this endpoint's address is not among the " + std::to_string(texts.size()));
  return std::make_shared<TcpTransport>(std::move(listener), std::move(addresses), rank);
}

}  // namespace
}  // namespace detail

TcpEndpoint::TcpEndpoint(std::string_view interface) try
    : listener_(std::make_shared<detail::Listener>(detail::Address::of_interface(interface))),
      address_(listener_->address().to_text()) {
} catch (...) {
  throw detail::with_subject([] { return "TcpEndpoint"; }, detail::current_error());
}

Communicator TcpEndpoint::connect(std::span<const std::string> addresses,
                                  const CommOptions& options) {
  std::shared_ptr<Transport> transport;
  try {
    if (!listener_) detail::reject("it has been used; make one for each communicator");
    transport = detail::make_transport(std::move(listener_), addresses);
  } catch (...) {
    throw detail::with_subject([] { return "TcpEndpoint::connect"; }, detail::current_error());
  }
  return Communicator(std::move(transport), options);
}

}  // namespace mpx
