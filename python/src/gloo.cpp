// PyTorch's Gloo backend as the transport.
//
// A wait in Gloo cannot be interrupted, and one that times out breaks the group. So a thread of
// this transport's waits, with no limit, and the caller waits for that thread. Only PyTorch's
// compiled functions are called, so no signal handler runs in here, and every exception is Gloo's.
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "binding.hpp"
#include "mpx/error.hpp"

namespace mpx::python {
namespace {

using namespace nb::literals;

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = []() noexcept {
    return PyGILState_Ensure();
  }();  // See park_late_threads().
};

Error lost(int peer, const nb::python_error& error) {
  return {ErrorCode::transport, "the connection to rank " + std::to_string(peer) +
                                    " failed: " + nb::str(error.value()).c_str()};
}

// What is called in Python. It needs the GIL.
class Gloo {
 public:
  explicit Gloo(const nb::object& group) : send_(group.attr("send")), recv_(group.attr("recv")) {}

  // Returns the Work.
  template <class Message>
  [[nodiscard]] nb::object start(const Message& message, int tag = 0) const {
    auto* const bytes = const_cast<char*>(static_cast<const char*>(message.data));
    const nb::object memory = nb::steal(PyMemoryView_FromMemory(bytes, message.bytes, PyBUF_WRITE));
    if (!memory) throw nb::python_error();
    nb::list tensors;
    tensors.append(frombuffer_(memory, "dtype"_a = uint8_));
    return (std::is_same_v<Message, Transport::Send> ? send_ : recv_)(tensors, message.peer, tag);
  }

  void wait(const nb::object& work) const { work.attr("wait")(forever_); }

  // Ends every wait on the group with an error, and closes its connections.
  void break_group(int peer) const {
    static char never_written = 0;
    start(Transport::Receive{peer, &never_written, 1}, /*tag=*/1).attr("wait")(an_instant_);
  }

 private:
  nb::object send_;
  nb::object recv_;
  nb::object frombuffer_ = nb::module_::import_("torch").attr("frombuffer");
  nb::object uint8_ = nb::module_::import_("torch").attr("uint8");
  nb::object forever_ = nb::module_::import_("datetime").attr("timedelta")("days"_a = 10'000);
  nb::object an_instant_ = nb::module_::import_("datetime").attr("timedelta")("milliseconds"_a = 1);
};

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(const nb::object& group) {
    if (group.is_none()) return;
    rank_ = nb::cast<int>(group.attr("rank")());
    size_ = nb::cast<int>(group.attr("size")());
    gloo_ = std::make_unique<Gloo>(group);
  }
  GlooTransport(const GlooTransport&) = delete;
  GlooTransport& operator=(const GlooTransport&) = delete;

  ~GlooTransport() override {
    stop_waiter();
    if (aborted_ || !nb::is_alive()) {
      // Its open transfers might never let it be destroyed.
      [[maybe_unused]] const Gloo* const leaked = gloo_.release();
      for (Transfer& transfer : open_) transfer.work.release();
      return;
    }
    const WithGil gil;
    gloo_.reset();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool resumes_waits() const override { return true; }

  // A batch is named for how many transfers there are up to its end.
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    if (!waiter_.joinable()) waiter_ = std::thread([this] { wait_for_each(); });
    {
      const WithGil gil;
      for (const Receive& receive : receives) start(receive);
      for (const Send& send : sends) start(send);
    }
    posted_.notify_one();
    return started_;
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    std::unique_lock lock(mutex_);
    wanted_ = batch;
    progressed_.wait_until(lock, deadline, [&] { return finished_ >= batch || failure_; });
    if (finished_ >= batch) return {};
    if (failure_) throw Error(*failure_);
    return {open_.front().peer};
  }

  bool abort() noexcept override {
    aborted_ = true;
    std::unique_lock lock(mutex_);
    const int peer = open_.empty() || failure_ ? -1 : open_.front().peer;
    stopping_ = true;
    lock.unlock();
    if (peer >= 0) {
      const WithGil gil;
      try {
        gloo_->break_group(peer);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is how it breaks.
      }
    }
    stop_waiter();
    return false;
  }

 private:
  struct Transfer {
    int peer;
    nb::object work;
  };

  template <class Message>
  void start(const Message& message) {
    try {
      Transfer transfer{message.peer, gloo_->start(message)};
      const std::lock_guard lock(mutex_);
      open_.push_back(std::move(transfer));
      ++started_;
    } catch (const nb::python_error& error) {
      throw lost(message.peer, error);
    }
  }

  // No thread asks for the GIL while it holds the mutex.
  void wait_for_each() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return !open_.empty() || stopping_; });
      if (stopping_ || failure_) return;
      lock.unlock();
      finish_open();
      lock.lock();
    }
  }

  void finish_open() {
    const WithGil gil;
    std::unique_lock lock(mutex_);
    while (!open_.empty() && !stopping_ && !failure_) {
      Transfer& oldest = open_.front();
      lock.unlock();
      std::optional<Error> failure;
      try {
        gloo_->wait(oldest.work);
        oldest.work.reset();
      } catch (const nb::python_error& error) {
        failure = lost(oldest.peer, error);
      }
      lock.lock();
      failure_ = failure;
      if (!failure_) open_.pop_front();
      if (failure_ || ++finished_ == wanted_) progressed_.notify_one();
    }
  }

  void stop_waiter() {
    if (!waiter_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_one();
    // It may need the GIL once more.
    std::optional<nb::gil_scoped_release> released;
    if (nb::is_alive() && PyGILState_Check() != 0) released.emplace();
    waiter_.join();
  }

  std::unique_ptr<Gloo> gloo_;
  int rank_ = 0;
  int size_ = 1;
  bool aborted_ = false;
  Batch started_ = 0;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable progressed_;
  std::deque<Transfer> open_;
  Batch finished_ = 0;
  Batch wanted_ = 0;
  std::optional<Error> failure_;
  bool stopping_ = false;
  std::thread waiter_;
};

}  // namespace

std::shared_ptr<Transport> gloo_transport(const nb::object& group) {
  return std::make_shared<GlooTransport>(group);
}

}  // namespace mpx::python
