#pragma once

#include <memory>
#include <utility>

#include "mpx/transport.hpp"

namespace mpx::test {

// Passes everything on to another transport, for a test to change one thing.
class Forwarding : public Transport {
 public:
  explicit Forwarding(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  [[nodiscard]] std::string host() const override { return inner_->host(); }
  [[nodiscard]] std::size_t max_unsized_bytes() const override {
    return inner_->max_unsized_bytes();
  }
  [[nodiscard]] bool accepts_user_buffers() const override {
    return inner_->accepts_user_buffers();
  }
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    return inner_->post(sends, receives, stream);
  }
  std::vector<int> wait(Batch batch, Stream stream, Deadline deadline) override {
    return inner_->wait(batch, stream, deadline);
  }
  bool abort() noexcept override { return inner_->abort(); }

 private:
  std::shared_ptr<Transport> inner_;
};

}  // namespace mpx::test
