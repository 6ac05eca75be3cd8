// Tensors for an optimizer to train, with made-up gradients.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "mpx/mpx.hpp"
#include "support/elements.hpp"

namespace mpx::test {

// Roughly Gaussian, and a function of the seed alone.
Values gaussian(std::size_t count, std::uint64_t seed);

// Parameter i is named `p<i>`. All start at zero.
struct Net {
  explicit Net(const std::vector<std::size_t>& counts, DType weight_type = DType::fp32,
               DType gradient_type = DType::fp32);

  std::vector<Parameter> parameters();
  void set_weights(std::size_t parameter, const Values& values) {
    weights[parameter].assign(values);
  }
  void set_gradient(std::size_t parameter, const Values& values) {
    gradients[parameter].assign(values);
  }
  [[nodiscard]] Values weights_of(std::size_t parameter) const {
    return weights[parameter].values();
  }
  void randomize_weights();
  void randomize_gradients(std::uint64_t seed);

  std::vector<Elements> weights;
  std::vector<Elements> gradients;
};

// These are collective.
Values state_of(const ShardedAdamW& adam, std::size_t parameter, StateKind kind);

// A hash of every bit of each parameter's weights, master, moments and step count.
std::vector<std::uint64_t> fingerprint(const ShardedAdamW& adam);

// Takes steps `first` up to `end`. Rank 0 has all of the gradient, so that on 1, 2 or 4 ranks the
// mean is exactly the same.
void train(const Communicator& comm, Net& net, ShardedAdamW& adam, int first, int end,
           LossScaler* scaler = nullptr);

// The fingerprints of training in every format and type of weights, with blocks near both ends of
// the range beside ordinary ones.
std::vector<std::uint64_t> varied_run(
    const std::function<void()>& before_step = [] {},
    const std::function<void()>& after_step = [] {});

}  // namespace mpx::test
