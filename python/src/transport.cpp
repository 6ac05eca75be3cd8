#include <utility>

#include "binding.hpp"
#include "mpx/error.hpp"

namespace mpx::python {
namespace {

template <class Message>
nb::list list_of(std::span<const Message> messages) {
  nb::list list;
  for (const Message& message : messages) {
    auto* const bytes = const_cast<char*>(static_cast<const char*>(message.data));
    const nb::object memory = nb::steal(PyMemoryView_FromMemory(bytes, message.bytes, PyBUF_WRITE));
    if (!memory) throw nb::python_error();
    list.append(nb::make_tuple(message.peer, memory));
  }
  return list;
}

// Any thread may call it.
template <class Call>
auto in_python(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    const nb::str text = nb::str("{}: {}").format(error.type().attr("__name__"), error.value());
    throw Error(ErrorCode::transport, text.c_str());
  }
}

class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(nb::object object)
      : object_(std::move(object)),
        rank_(nb::cast<int>(object_.attr("rank"))),
        size_(nb::cast<int>(object_.attr("size"))) {}
  PythonTransport(const PythonTransport&) = delete;
  PythonTransport& operator=(const PythonTransport&) = delete;

  ~PythonTransport() override {
    if (aborted_ || !nb::is_alive()) {
      object_.release();  // Its open transfers might never let it be destroyed.
      return;
    }
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    return in_python(
        [&] { return nb::cast<Batch>(object_.attr("post")(list_of(sends), list_of(receives))); });
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    const std::chrono::duration<double> left = deadline - Deadline::clock::now();
    return in_python(
        [&] { return nb::cast<std::vector<int>>(object_.attr("wait")(batch, left.count())); });
  }

  bool abort() noexcept override {
    aborted_ = true;
    return false;
  }

 private:
  nb::object object_;
  int rank_;
  int size_;
  bool aborted_ = false;
};

}  // namespace

std::shared_ptr<Transport> transport_of(nb::object object) {
  return std::make_shared<PythonTransport>(std::move(object));
}

}  // namespace mpx::python
