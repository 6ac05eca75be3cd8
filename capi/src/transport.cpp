// A communicator over the caller's own callbacks.
#include <algorithm>
#include <chrono>

#include "boundary.hpp"
#include "comm/withdrawal.hpp"
#include "mpx/error.hpp"

namespace mpx::capi {
namespace {

class CallbackTransport final : public Transport {
 public:
  explicit CallbackTransport(const mpx_transport_t& callbacks) : c_(callbacks) {}
  CallbackTransport(const CallbackTransport&) = delete;
  CallbackTransport& operator=(const CallbackTransport&) = delete;
  ~CallbackTransport() override {
    if (c_.destroy != nullptr) c_.destroy(c_.context);
  }

  // Separate from the constructor, so that `destroy` is called if it throws.
  void prepare() {
    if (c_.post == nullptr || c_.wait == nullptr) invalid("the transport needs post and wait");
    host_ = c_.host != nullptr ? c_.host : Transport::host();
    late_.reserve(std::max(c_.size, 0));
    messages_.reserve(2 * late_.capacity());
  }

  [[nodiscard]] int rank() const override { return c_.rank; }
  [[nodiscard]] int size() const override { return c_.size; }
  [[nodiscard]] std::string host() const override { return host_; }
  [[nodiscard]] bool works_in_background() const override { return c_.works_in_background != 0; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    messages_.clear();
    for (const Send& send : sends)
      messages_.push_back({const_cast<void*>(send.data), send.bytes, send.peer});
    for (const Receive& receive : receives)
      messages_.push_back({receive.data, receive.bytes, receive.peer});
    Batch batch = 0;
    check("post", c_.post(c_.context, messages_.data(), sends.size(),
                          messages_.data() + sends.size(), receives.size(), &batch));
    return batch;
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    const std::chrono::duration<double> left = deadline - std::chrono::steady_clock::now();
    late_.assign(c_.size, 0);
    const mpx_error_t code = c_.wait(c_.context, batch, std::max(left.count(), 0.0), late_.data());
    if (code != MPX_ERROR_TIMEOUT) {
      check("wait", code);
      return {};
    }
    std::vector<int> peers;
    for (int peer = 0; peer < c_.size; ++peer) {
      if (late_[peer] != 0) peers.push_back(peer);
    }
    if (peers.empty())
      throw Error(ErrorCode::timeout, "the transport timed out, and named no peer");
    return peers;
  }

  bool abort() noexcept override {
    return c_.abort != nullptr && c_.abort(c_.context) == MPX_SUCCESS;
  }

  void progress() override {
    if (c_.progress != nullptr) c_.progress(c_.context);
  }

 private:
  void check(const char* callback, mpx_error_t code) const {
    if (code == MPX_SUCCESS) return;
    const char* why = c_.last_error != nullptr ? c_.last_error(c_.context) : nullptr;
    throw Error(ErrorCode::transport, "the transport's " + std::string(callback) + " failed: " +
                                          (why != nullptr ? why : "code " + std::to_string(code)));
  }

  mpx_transport_t c_;
  std::string host_;
  std::vector<mpx_message_t> messages_;
  std::vector<std::uint8_t> late_;
};

}  // namespace
}  // namespace mpx::capi

using namespace mpx;
using namespace mpx::capi;

mpx_error_t mpx_comm_create(const mpx_transport_t* transport, const mpx_comm_options_t* options,
                            mpx_comm_t* comm) {
  return guarded(__func__, [&] {
    store_if_wanted(comm, nullptr);
    const mpx_transport_t given = read_struct(transport, MPX_TRANSPORT_INIT, "transport");
    std::shared_ptr<CallbackTransport> callbacks;
    try {
      callbacks = std::make_shared<CallbackTransport>(given);
      callbacks->prepare();
    } catch (const std::bad_alloc&) {
      if (given.post == nullptr || given.wait == nullptr) throw;
      std::optional<CallbackTransport> on_stack;
      detail::withdraw_from_setup(callbacks ? *callbacks : on_stack.emplace(given), {});
    }
    connect(options, comm,
            [&](const CommOptions& chosen) { return Communicator(callbacks, chosen); });
  });
}
