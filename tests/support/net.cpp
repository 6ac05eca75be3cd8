#include "support/net.hpp"

#include <cmath>
#include <functional>
#include <string_view>

#include "oracle/problem.hpp"
#include "support/world.hpp"

namespace mpx::test {

Values gaussian(std::size_t count, std::uint64_t seed) {
  Values values(count);
  for (std::size_t i = 0; i < count; ++i) {
    // The sum of eight uniform bytes, and a little more that keeps it from being zero.
    std::uint64_t bits = oracle::mix(seed, i);
    float sum = 0.25F - 8 * 127.5F;
    for (; bits != 0; bits >>= 8) sum += static_cast<float>(bits & 0xFF);
    values[i] = sum / 209;
  }
  return values;
}

Net::Net(const std::vector<std::size_t>& counts, DType weight_type, DType gradient_type) {
  for (const std::size_t count : counts) {
    weights.emplace_back(weight_type, count);
    gradients.emplace_back(gradient_type, count);
  }
}

std::vector<Parameter> Net::parameters() {
  std::vector<Parameter> list;
  list.reserve(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i)
    list.push_back(
        {std::string("p").append(std::to_string(i)), weights[i].buffer(), gradients[i].buffer()});
  return list;
}

void Net::randomize_weights() {
  for (std::size_t i = 0; i < weights.size(); ++i) set_weights(i, gaussian(weights[i].size(), ~i));
}

void Net::randomize_gradients(std::uint64_t seed) {
  for (std::size_t i = 0; i < gradients.size(); ++i)
    set_gradient(i, gaussian(gradients[i].size(), oracle::mix(seed, i)));
}

Values state_of(const ShardedAdamW& adam, std::size_t parameter, StateKind kind) {
  Elements state(DType::fp32, adam.parameters()[parameter].value.count);
  adam.gather_state(parameter, kind, state.buffer());
  return state.values();
}

std::vector<std::uint64_t> fingerprint(const ShardedAdamW& adam) {
  std::vector<std::uint64_t> hashes;
  const auto add = [&](const ConstBuffer& buffer) {
    const Bytes bytes = bytes_of(buffer);
    hashes.push_back(
        std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  };
  for (std::size_t i = 0; i < adam.parameters().size(); ++i) {
    const Parameter& parameter = adam.parameters()[i];
    const AdamWOptions& options = adam.options();
    const bool amsgrad = parameter.group.empty()
                             ? options.amsgrad
                             : options.groups.at(parameter.group).amsgrad.value_or(options.amsgrad);
    add(parameter.value);
    for (int kind = 0; kind < (amsgrad ? 4 : 3); ++kind)
      add({state_of(adam, i, static_cast<StateKind>(kind)).data(), parameter.value.count});
    hashes.push_back(adam.step_count(i));
  }
  return hashes;
}

void train(const Communicator& comm, Net& net, ShardedAdamW& adam, int first, int end,
           LossScaler* scaler) {
  for (int step = first; step < end; ++step) {
    net.randomize_gradients(step);
    const float factor = comm.rank() != 0 ? 0
                                          : static_cast<float>(comm.size()) *
                                                (scaler != nullptr ? scaler->scale() : 1);
    for (std::size_t i = 0; i < net.gradients.size(); ++i)
      adam.set_gradient(i, net.gradients[i].buffer().times(factor));
    scaler != nullptr ? adam.step(*scaler) : adam.step();
  }
}

std::vector<std::uint64_t> varied_run(const std::function<void()>& before_step,
                                      const std::function<void()>& after_step) {
  std::vector<std::uint64_t> all;
  World{1}.run([&](const Communicator& comm) {
    for (const StateFormat state : all_state_formats()) {
      for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
        Net net({2500, 37}, dtype);
        net.randomize_weights();
        ShardedAdamW adam(
            comm, net.parameters(),
            {.amsgrad = dtype == DType::fp16,
             .state = state,
             .block_size = dtype == DType::bf16 ? 128U : 32U,
             .master = state >= StateFormat::mxfp8 ? MasterFormat::remainder : MasterFormat::fp32});
        for (int step = 0; step < 20; ++step) {
          Values gradient = gaussian(2500, step);
          for (int i = 0; i < 2500; ++i)
            gradient[i] = i % 5 == 0 ? 0
                                     : std::ldexp(gradient[i], (i < 256   ? -125
                                                                : i < 512 ? -66
                                                                : i < 640 ? 50
                                                                          : 0) -
                                                                   i % 3 * (i % 17));
          net.set_gradient(0, gradient);
          net.set_gradient(1, gaussian(37, step));
          net.weights[0].set(step * 101, 0);
          before_step();
          EXPECT_TRUE(adam.step().applied());
          after_step();
        }
        for (const std::uint64_t hash : fingerprint(adam)) all.push_back(hash);
      }
    }
  });
  return all;
}

}  // namespace mpx::test
