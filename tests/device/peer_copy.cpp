#include "device/peer_copy.hpp"

#include "oracle/cuda/check.hpp"
#include "reduce/cuda/runtime.hpp"

namespace mpx::test {
namespace {

using oracle::check_cuda;

class PeerCopy final : public Transport {
 public:
  explicit PeerCopy(std::shared_ptr<Transport> host) : host_(std::move(host)) {}

  [[nodiscard]] int rank() const override { return host_->rank(); }
  [[nodiscard]] int size() const override { return host_->size(); }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    auto* const handle = detail::gpu::handle_of(stream);
    check_cuda(cudaEventRecord(ready_.get(), handle));
    const std::vector<Note> offers = trade(sends, ready_.get(), receives);
    for (std::size_t i = 0; i < receives.size(); ++i) {
      check_cuda(cudaStreamWaitEvent(handle, offers[i].event, 0));
      check_cuda(cudaMemcpyAsync(receives[i].data, offers[i].data, receives[i].bytes,
                                 cudaMemcpyDeviceToDevice, handle));
    }
    check_cuda(cudaEventRecord(copied_.get(), handle));
    for (const Note& receipt : trade(receives, copied_.get(), sends))
      check_cuda(cudaStreamWaitEvent(handle, receipt.event, 0));
    trade(sends, nullptr, receives);  // Now no peer needs this rank's events.
    return 0;
  }

  std::vector<int> wait(Batch /*batch*/, Stream /*stream*/, Deadline /*deadline*/) override {
    return {};
  }

  bool abort() noexcept override { return true; }

 private:
  struct Note {
    const void* data;
    cudaEvent_t event;
  };

  // Gives a note to the peer of each of `to`, and returns one from the peer of each of `from`.
  template <class To, class From>
  std::vector<Note> trade(const To& to, cudaEvent_t event, const From& from) {
    std::vector<Note> given(to.size());
    std::vector<Note> taken(from.size());
    std::vector<Send> sends(to.size());
    std::vector<Receive> receives(from.size());
    for (std::size_t i = 0; i < to.size(); ++i)
      sends[i] = {to[i].peer, &(given[i] = {to[i].data, event}), sizeof(Note)};
    for (std::size_t i = 0; i < from.size(); ++i)
      receives[i] = {from[i].peer, &taken[i], sizeof(Note)};
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
    if (host_->wait(host_->post(sends, receives, {}), {}, deadline).empty()) return taken;
    host_->abort();
    throw std::runtime_error("a peer never posted");
  }

  std::shared_ptr<Transport> host_;
  detail::gpu::OwnedEvent ready_ = detail::gpu::make_event();
  detail::gpu::OwnedEvent copied_ = detail::gpu::make_event();
};

}  // namespace

std::shared_ptr<Transport> peer_copy_transport(std::shared_ptr<Transport> host) {
  return std::make_shared<PeerCopy>(std::move(host));
}

}  // namespace mpx::test
