// A character-level language model: embeddings of the last symbols, two hidden layers with ReLU,
// and a softmax. It computes in fp32, on operands that are first rounded as a GPU's would be.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "mpx/fp8_scaler.hpp"

namespace train {

inline constexpr std::size_t kContext = 12;

// The context, and then the symbol to predict.
using Sample = std::array<std::uint8_t, kContext + 1>;

struct Matrix {
  Matrix(std::size_t height, std::size_t width)
      : rows(height), columns(width), values(height * width) {}

  float* row(std::size_t index) { return values.data() + index * columns; }
  [[nodiscard]] const float* row(std::size_t index) const {
    return values.data() + index * columns;
  }

  std::size_t rows;
  std::size_t columns;
  std::vector<float> values;
};

struct Tensor {
  std::string name;
  Matrix value;
  Matrix gradient;
};

// Rounds an operand of a linear layer, in place.
using Rounding =
    std::function<void(const std::string& name, mpx::TensorRole role, Matrix& operand)>;

class Model {
 public:
  Model(std::size_t vocabulary, std::uint64_t seed);

  std::vector<Tensor>& tensors() { return tensors_; }

  // The sum of the samples' losses, in nats.
  double forward(std::span<const Sample> samples, const Rounding& round);

  // Call it after forward(). Sets the gradients of that sum of losses, times `factor`.
  void backward(std::span<const Sample> samples, float factor, const Rounding& round);

 private:
  std::vector<Tensor> tensors_;  // The embedding, and then each layer's weight and bias.
  // What forward() leaves for backward().
  std::vector<Matrix> inputs_;
  std::vector<Matrix> weights_;
  Matrix probabilities_{0, 0};
};

}  // namespace train
