#include "sim/machine.hpp"

#include <utility>

#include "sim/graphs.hpp"

namespace mpx::sim {

bool Mark::reached() const { return !queue || queue->finished >= position; }

bool Mark::advance() const {
  if (reached()) return true;
  if (queue->running) return false;  // It waits, through others, for itself.
  queue->running = true;
  while (!reached() && queue->operations.front()()) {
    queue->operations.pop_front();
    ++queue->finished;
    ++machine().operations_finished;
  }
  queue->running = false;
  return reached();
}

Mark Queue::add(std::function<bool()> operation) {
  operations.push_back(std::move(operation));
  return end();
}

void Queue::wait_for(const Mark& mark) {
  if (!mark.reached() && mark.queue.get() != this) add([mark] { return mark.advance(); });
}

Machine& machine() {
  static auto* const only = new Machine;
  return *only;
}

int& current_index() {
  thread_local int index = 0;
  return index;
}

bool& has_context() {
  thread_local bool has = false;
  return has;
}

Device& current() { return machine().devices[current_index()]; }

std::shared_ptr<Queue> make_queue(int device) {
  std::vector<std::weak_ptr<Queue>>& queues = machine().devices[device].queues;
  std::erase_if(queues, [](const std::weak_ptr<Queue>& queue) { return queue.expired(); });
  auto queue = std::make_shared<Queue>(device);
  queues.push_back(queue);
  return queue;
}

Entry::Entry(std::string_view function) : lock_(machine().mutex) {
  has_context() = true;
  ++current().counts.calls;
  auto& failures = current().failures;
  const auto planned = failures.find(function);
  if (planned == failures.end() || planned->second.second-- > 0) return;
  failure_ = planned->second.first;
  failures.erase(planned);
}

void Entry::block_until(const std::function<bool()>& holds) {
  for (std::uint64_t before = machine().operations_finished; !holds();) {
    // Not every change comes with a notice.
    if (std::exchange(before, machine().operations_finished) == machine().operations_finished)
      machine().changed.wait_for(lock_, std::chrono::milliseconds(1));
  }
}

void Entry::block_until(const Mark& mark) {
  const auto is_before = [&](std::uint64_t kernel) { return kernel <= mark.position; };
  if (mark.queue && std::erase_if(mark.queue->kernels, is_before) != 0) ++current().counts.waits;
  block_until([&] { return mark.advance(); });
}

CUstream_st& stream_of(cudaStream_t handle) {
  if (handle != nullptr) return *handle;
  std::shared_ptr<CUstream_st>& legacy = current().legacy_stream;
  if (!legacy) legacy = std::make_shared<CUstream_st>(CUstream_st{make_queue(current_index())});
  return *legacy;
}

void submit(CUstream_st& stream, std::function<void(Queue&)> enqueue) {
  if (!stream.capture) return enqueue(*stream.queue);
  stream.capture->add(stream.lane, [enqueue = std::move(enqueue)](
                                       Queue& queue, Replay& /*replay*/) { enqueue(queue); });
}

Counts counts() {
  const Entry entry(Entry::no_context);
  const Counts all = current().counts;
  current().counts.nccl_peers = 0;
  return all;
}

void set_hardware(const Hardware& hardware) {
  const Entry entry;
  machine().hardware = hardware;
}

void fail_call(const std::string& function, int code, int skip) {
  const Entry entry;
  current().failures[function] = {code, skip};
}

void skip_kernels(bool skip) {
  const Entry entry;
  current().skips_kernels = skip;
}

void break_network(int code) {
  const Entry entry;
  current().network_error = code;
}

std::shared_ptr<void> hold_group(int skip) {
  const Entry entry;
  auto gate = std::make_shared<bool>();
  current().groups_before_gate = skip;
  current().gate = gate;
  return gate;
}

std::shared_ptr<void> hold(cudaStream_t stream) {
  const Entry entry;
  auto gate = std::make_shared<bool>();
  stream_of(stream).queue->add([held = std::weak_ptr(gate)] { return held.expired(); });
  return gate;
}

}  // namespace mpx::sim
