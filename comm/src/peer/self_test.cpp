// A GPU may report peer access that then loses writes, as behind an IOMMU that is set up wrongly.
// So a communicator tries each use of the regions once before it trusts them.
#include <atomic>
#include <thread>

#include "mpx/error.hpp"
#include "peer/peers.hpp"

namespace mpx::detail {
namespace {

using Codes = std::vector<std::uint16_t>;  // Of bf16.

// With pieces this small, a call of a few kilobytes uses every slot of a block.
constexpr unsigned kSlotBytes = 512;
constexpr std::size_t kSlice = 2 * kSlotBytes / sizeof(std::uint16_t) + 8;

// Finite, of both signs, and close enough in size that the order of a sum shows.
Codes input_of(int rank, std::size_t count) {
  Codes codes(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t mixed = (i * kMostPeers + rank + 1) * 0x9E3779B97F4A7C15 >> 48;
    codes[i] = static_cast<std::uint16_t>((mixed & 0x8FFF) | 0x3000);
  }
  return codes;
}

Codes sum_of(const std::vector<Codes>& inputs) {
  std::vector<Source> sources;
  sources.reserve(inputs.size());
  for (const Codes& input : inputs) sources.push_back({input.data(), DType::bf16});
  Codes sum(inputs[0].size());
  StatusData status;
  host_kernels().reduce({.sources = sources,
                         .out = DType::bf16,
                         .sinks = {sum.data()},
                         .count = sum.size(),
                         .status = &status},
                        {});
  return sum;
}

struct Trial {
  const char* name;
  Collective collective;  // A barrier is followed by a read of the next rank's channel.
  bool one_shot;
  std::size_t input_count;
  Codes expected;
};

std::vector<Trial> trials_for(int rank, const std::vector<Codes>& inputs) {
  const std::size_t count = inputs[0].size();
  const Codes sum = sum_of(inputs);
  const auto slice = [](const Codes& codes, std::size_t index) {
    const std::span part = std::span(codes).subspan(index * kSlice, kSlice);
    return Codes(part.begin(), part.end());
  };
  Codes gathered;
  for (const Codes& input : inputs)
    std::ranges::copy(slice(input, 0), std::back_inserter(gathered));
  const Codes& next = inputs[(rank + 1) % inputs.size()];
  return {{"a one-shot allreduce", Collective::allreduce, true, kSlice, slice(sum, 0)},
          {"a two-shot allreduce", Collective::allreduce, false, count, sum},
          {"a reduce_scatter", Collective::reduce_scatter, false, count, slice(sum, rank)},
          {"an allgather", Collective::allgather, false, kSlice, gathered},
          {"a broadcast", Collective::broadcast, false, count, inputs[0]},
          {"a read after a barrier", Collective::barrier, false, 0, slice(next, 0)}};
}

// Returns whether the work had finished in time. Otherwise it was told to give up.
bool wait_for(const Sequence& work, Heartbeat& heartbeat, std::chrono::nanoseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!work.done() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  const bool in_time = work.done();
  std::atomic_ref(heartbeat.give_up).store(1);
  work.wait();
  return in_time;
}

}  // namespace

void Peers::test(std::chrono::nanoseconds limit) {
  const std::size_t count = kSlice * size();
  std::vector<Codes> inputs(size());
  for (int rank = 0; rank < size(); ++rank) inputs[rank] = input_of(rank, count);
  const std::vector<Trial> trials = trials_for(index(), inputs);

  // A guard, a result, the input, and an output for each trial.
  const std::size_t bytes = count * sizeof(std::uint16_t);
  const auto part = [&](std::size_t index) { return test_memory_.get() + index * bytes; };
  auto* const statuses = reinterpret_cast<StatusData*>(part(0));
  kernels_.upload(part(1), inputs[index()].data(), bytes);
  const std::shared_ptr own_stream = make_own_stream(kernels_.device());
  const Stream stream(own_stream.get());
  const std::unique_ptr<Sequence> work = kernels_.make_sequence();

  const PeerShape shape = std::exchange(launch_.shape, {launch_.shape.ranks, 1, kSlotBytes});
  launch_.guard = statuses;
  launch_.heartbeat = test_heartbeat_->on_device;
  Call call(index(), size());
  const Fault fault = attempt([&] {
    for (std::size_t i = 0; i < trials.size(); ++i) {
      const Trial& trial = trials[i];
      if (trial.collective == Collective::barrier) {
        kernels_.copy(channel_of(index()), part(1), kSlice * sizeof(std::uint16_t), stream);
        barrier(stream);
        kernels_.copy(part(2 + i), channel_of((index() + 1) % size()),
                      kSlice * sizeof(std::uint16_t), stream);
        continue;
      }
      const ConstBuffer input{part(1), trial.input_count, DType::bf16, Memory::device};
      const Buffer output{part(2 + i), trial.expected.size(), DType::bf16, Memory::device};
      call.assign({.collective = trial.collective,
                   .inputs = std::span(&input, 1),
                   .outputs = std::span(&output, 1),
                   .stream = stream});
      one_shot_bytes_ = trial.one_shot ? bytes : 0;
      run(call, {.result = statuses + 1});
    }
    kernels_.flush();
  });
  launch_.shape = shape;
  one_shot_bytes_ = tuning_.peer_one_shot_bytes;
  work->leave(stream);
  const bool in_time = wait_for(*work, *test_heartbeat_, limit);
  if (fault) throw Error(*fault);

  StatusData guard;
  kernels_.download(&guard, statuses, sizeof guard);
  if (!in_time || guard.failed != 0)
    throw Error(ErrorCode::timeout, "a peer's signal did not come");
  for (std::size_t i = 0; i < trials.size(); ++i) {
    Codes got(trials[i].expected.size());
    kernels_.download(got.data(), part(2 + i), got.size() * sizeof(std::uint16_t));
    if (got != trials[i].expected)
      throw Error(ErrorCode::device, std::string(trials[i].name) + " gave wrong bits");
  }
}

}  // namespace mpx::detail
