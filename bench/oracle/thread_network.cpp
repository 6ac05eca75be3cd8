#include "oracle/thread_network.hpp"

#include <cstring>
#include <stdexcept>

namespace mpx::oracle {

class ThreadNetwork::Endpoint final : public Transport {
 public:
  Endpoint(ThreadNetwork& network, int rank, std::string host)
      : network_(network), rank_(rank), host_(std::move(host)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return network_.size_; }
  [[nodiscard]] std::string host() const override { return host_; }
  [[nodiscard]] std::size_t max_unsized_bytes() const override { return network_.unsized_; }
  [[nodiscard]] bool accepts_user_buffers() const override { return network_.any_memory_; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    const std::lock_guard lock(network_.mutex_);
    auto& batch = batches_[++last_batch_];
    for (const Send& send : sends) {
      Message& message = *batch.emplace_back(match(rank_, send.peer, send.bytes));
      message.source = send.data;
      message.sent_bytes = send.bytes;
    }
    for (const Receive& receive : receives) {
      Message& message = *batch.emplace_back(match(receive.peer, rank_, receive.bytes));
      message.target = std::memset(receive.data, 0xEE, receive.bytes);
      message.expected_bytes = receive.bytes;
    }
    return last_batch_;
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    std::unique_lock lock(network_.mutex_);
    std::vector<int> late;
    network_.wakers_[rank_].wait_until(lock, deadline, [&] {
      late.clear();
      for (const auto& message : batches_.at(batch)) {
        if (!deliver(*message)) late.push_back(message->from + message->to - rank_);
      }
      return late.empty();
    });
    if (late.empty()) batches_.erase(batch);
    return late;
  }

  bool abort() noexcept override {
    const std::lock_guard lock(network_.mutex_);
    for (const auto& [id, batch] : batches_) {
      for (const auto& message : batch) {
        if (message->from == rank_) message->source = nullptr;
        if (message->to == rank_) message->target = nullptr;
      }
    }
    return true;
  }

 private:
  std::shared_ptr<Message> match(int from, int to, std::size_t bytes) {
    if (from == to || bytes == 0) throw std::logic_error("an empty message, or one to oneself");
    Unmatched& queue = network_.unmatched_[{from, to}];
    const bool sending = from == rank_;
    if (queue.empty() || (queue.front()->sent_bytes != 0) == sending) {
      return queue.emplace_back(std::make_shared<Message>(Message{from, to}));
    }
    auto message = queue.front();
    queue.pop_front();
    network_.wakers_[sending ? to : from].notify_all();
    return message;
  }

  bool deliver(Message& message) const {
    if (message.delivered) return true;
    if (message.source == nullptr || message.target == nullptr) return false;
    if (message.expected_bytes >= 512 && message.expected_bytes <= network_.unsized_
            ? message.sent_bytes > message.expected_bytes
            : message.sent_bytes != message.expected_bytes) {
      throw std::logic_error("sent " + std::to_string(message.sent_bytes) + " bytes, but " +
                             std::to_string(message.expected_bytes) + " were expected");
    }
    std::memcpy(message.target, message.source, message.sent_bytes);
    return message.delivered = true;
  }

  ThreadNetwork& network_;
  int rank_;
  std::string host_;
  Batch last_batch_ = 0;
  std::map<Batch, std::vector<std::shared_ptr<Message>>> batches_;
};

std::shared_ptr<Transport> ThreadNetwork::transport(int rank, const std::string& host) {
  return std::make_shared<Endpoint>(*this, rank, host);
}

}  // namespace mpx::oracle
