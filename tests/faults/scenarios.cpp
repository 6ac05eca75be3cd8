#include "faults/scenarios.hpp"

#include <gtest/gtest.h>

#include <array>

#include "oracle/thread_network.hpp"

namespace mpx::test {
namespace {

using Floats = std::vector<float>;

Buffer buffer_of(Floats& values) { return {values.data(), values.size()}; }

// first, first + step, ...
Floats ramp(std::size_t count, int first, int step) {
  Floats values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(first + step * static_cast<int>(i));
  return values;
}

// With both betas at 0, each step takes exactly the learning rate, 1, off each weight.
struct Trainer {
  Trainer(const Communicator& comm, const Communicator& all)
      : adam(comm, parameters(),
             {.lr = 1,
              .beta1 = 0,
              .beta2 = 0,
              .eps = 1e-30,
              .weight_decay = 0,
              .max_grad_norm = 1e6,
              .state = StateFormat::fp32}),
        scaler(all, {.init_scale = 4}) {}
  explicit Trainer(const Communicator& comm) : Trainer(comm, comm) {}

  std::vector<Parameter> parameters() {
    return {{"a weight with a long name", buffer_of(weights), buffer_of(gradient)},
            {"bias", buffer_of(bias), {gradient.data(), bias.size()}}};
  }
  void train(int steps) {
    for (step = 0; step < steps; ++step) adam.step(scaler);
  }
  void expect_step(int expected) const {
    EXPECT_EQ(weights, ramp(weights.size(), -expected, 1));
    EXPECT_EQ(bias, ramp(bias.size(), -expected, 2));
    EXPECT_EQ(adam.step_count(1), expected);
    EXPECT_EQ(scaler.stats().steps, expected);
  }

  Floats weights = ramp(400, 0, 1);
  Floats bias = ramp(3, 0, 2);
  Floats gradient = Floats(400, 4);
  std::int32_t step = 0;
  std::int32_t own = 0;
  std::vector<NamedBuffer> buffers = {{"step", {&step, 1, DType::int32}},
                                      {"own", {&own, 1, DType::int32}, true}};
  ShardedAdamW adam;
  LossScaler scaler;
};

// Rank r gives (r + 1) * i.
Floats input_of(const Communicator& comm, std::size_t count) {
  return ramp(count, 0, comm.rank() + 1);
}
int sum_of_ranks(const Communicator& comm) { return comm.size() * (comm.size() + 1) / 2; }

void set_up(Rank& rank) {
  std::optional<Communicator> comm;
  if (!rank.under_fault([&] { comm = rank.connect(); })) return;
  Floats values = input_of(*comm, 2000);
  if (!rank.under_fault([&] { comm->allreduce(buffer_of(values)); })) return;
  EXPECT_EQ(values, ramp(2000, 0, sum_of_ranks(*comm)));
}

template <bool kAsync>
void allreduce(Rank& rank) {
  const Communicator comm = rank.connect();
  // One that is eager, and a list that takes several rounds.
  Floats small = input_of(comm, 5);
  std::array large = {input_of(comm, 1500), input_of(comm, 70), input_of(comm, 300)};
  const std::array list = {buffer_of(large[0]), buffer_of(large[1]), buffer_of(large[2])};
  if (!rank.under_fault([&] {
        comm.allreduce(buffer_of(small), {.async = kAsync}).wait();
        comm.allreduce(list, {.async = kAsync}).wait();
      }))
    return;
  EXPECT_EQ(small, ramp(5, 0, sum_of_ranks(comm)));
  for (const Floats& sum : large) EXPECT_EQ(sum, ramp(sum.size(), 0, sum_of_ranks(comm)));
}

void reduce_scatter(Rank& rank) {
  const Communicator comm = rank.connect();
  Floats input = input_of(comm, 600 * comm.size());
  Floats output(600);
  if (!rank.under_fault([&] { comm.reduce_scatter(buffer_of(input), buffer_of(output)); })) return;
  EXPECT_EQ(output, ramp(600, 600 * comm.rank() * sum_of_ranks(comm), sum_of_ranks(comm)));
}

void allgather(Rank& rank) {
  const Communicator comm = rank.connect();
  Floats input = ramp(600, 600 * comm.rank(), 1);
  Floats output(600 * comm.size());
  if (!rank.under_fault([&] { comm.allgather(buffer_of(input), buffer_of(output)); })) return;
  EXPECT_EQ(output, ramp(output.size(), 0, 1));
}

void broadcast_and_barrier(Rank& rank) {
  const Communicator comm = rank.connect();
  Floats values = input_of(comm, 1500);
  if (!rank.under_fault([&] {
        comm.broadcast(buffer_of(values), 1);
        comm.barrier();
      }))
    return;
  EXPECT_EQ(values, ramp(1500, 0, 2));
}

void compare(Rank& rank) {
  const Communicator comm = rank.connect();
  Floats values(100, comm.rank() == 1 ? 1 : 0);
  std::optional<Difference> found;
  if (!rank.under_fault([&] { found = comm.compare(buffer_of(values)); })) return;
  EXPECT_EQ(found.value_or(Difference()).outlier_ranks,
            (comm.size() == 2 ? std::vector{0, 1} : std::vector{1}));
}

void mistake(Rank& rank) {
  const Communicator comm = rank.connect();
  Floats values(5 + comm.rank());
  rank.under_fault([&] {
    try {
      comm.allreduce(buffer_of(values));
      ADD_FAILURE() << "the counts differ";
    } catch (const Error& error) {
      if (error.code() != ErrorCode::mismatch) throw;
    }
  });
}

void construction(Rank& rank) {
  const Communicator comm = rank.connect();
  Floats weights = input_of(comm, 400);
  std::vector<Parameter> list = {{"weights", buffer_of(weights)}};
  const AdamWOptions options;
  if (!rank.under_fault([&] {
        const LossScaler scaler(comm);
        const ShardedAdamW adam(comm, std::move(list), options);
      }))
    return;
  EXPECT_EQ(weights, ramp(400, 0, 1));
}

void take_step(Rank& rank, Trainer& run, bool overlapped) {
  const std::array<std::size_t, 1> first = {1};
  if (rank.under_fault([&] {
        if (overlapped) run.adam.reduce_async(first, run.scaler);
        run.adam.step(run.scaler);
      }))
    return run.expect_step(1);
  // A step that was applied in part must not pass for the one before.
  if (run.weights != ramp(400, 0, 1) && run.weights != ramp(400, -1, 1)) {
    EXPECT_THROW(run.adam.set_state(0, StateKind::first_moment, buffer_of(run.gradient)), Error);
  }
}

template <bool kOverlapped>
void step(Rank& rank) {
  Trainer run(rank.connect());
  take_step(rank, run, kOverlapped);
}

void step_as_planned(Rank& rank) {
  Trainer run(rank.connect());
  run.train(1);
  if (rank.under_fault([&] { run.adam.step(run.scaler); })) run.expect_step(2);
}

void step_under_a_wider_scaler(Rank& rank) {
  const Communicator all = rank.connect();
  Trainer run(rank.connect_pair(), all);
  take_step(rank, run, false);
}

void save(Rank& rank) {
  Trainer run(rank.connect());
  run.train(2);
  if (!rank.under_fault(
          [&] { save_checkpoint(rank.directory, run.adam, run.scaler, run.buffers); }))
    return;
  EXPECT_EQ(load_step(rank.directory), 2);
}

void load(Rank& rank) {
  Trainer run(rank.connect());
  if (!rank.under_fault(
          [&] { load_checkpoint(rank.directory, run.adam, run.scaler, run.buffers); }))
    return;
  run.expect_step(1);
  EXPECT_EQ(run.step, 1);
}

}  // namespace

const std::vector<Scenario>& all_scenarios() {
  static const std::vector<Scenario> kAll = {
      {"set_up", set_up},
      {"allreduce", allreduce<false>},
      {"asynchronous_allreduce", allreduce<true>},
      {"reduce_scatter", reduce_scatter},
      {"allgather", allgather},
      {"broadcast_and_barrier", broadcast_and_barrier},
      {"compare", compare},
      {"mistake", mistake},
      {"construction", construction},
      {"step", step<false>},
      {"step_as_planned", step_as_planned},
      {"overlapped_step", step<true>},
      {"step_under_a_wider_scaler", step_under_a_wider_scaler},
      {"save", save, true},
      {"load", load, true}};
  return kAll;
}

void save_step(const std::filesystem::path& directory, int step) {
  oracle::ThreadNetwork network(1);
  Trainer run(Communicator(network.transport(0), {.algorithm = Algorithm::direct}));
  run.train(step);
  // Saves of different steps differ in size, too.
  const Floats padding(step);
  run.buffers.push_back({"padding", {const_cast<float*>(padding.data()), padding.size()}});
  save_checkpoint(directory, run.adam, run.scaler, run.buffers);
}

int load_step(const std::filesystem::path& directory) {
  oracle::ThreadNetwork network(1);
  Trainer run(Communicator(network.transport(0), {.algorithm = Algorithm::direct}));
  load_checkpoint(directory, run.adam, run.scaler, run.buffers);
  run.expect_step(run.step);
  return run.step;
}

}  // namespace mpx::test
