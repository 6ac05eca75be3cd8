#include "model.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

namespace train {
namespace {

using mpx::TensorRole;

constexpr std::size_t kEmbedding = 16;
constexpr std::size_t kHidden = 192;
constexpr std::size_t kLayers = 3;

Matrix product(const Matrix& a, const Matrix& b) {
  Matrix result(a.rows, b.columns);
  for (std::size_t i = 0; i < a.rows; ++i) {
    const float* x = a.row(i);
    float* sum = result.row(i);
    std::size_t k = 0;
    for (; k + 4 <= a.columns; k += 4) {
      const std::array<const float*, 4> y = {b.row(k), b.row(k + 1), b.row(k + 2), b.row(k + 3)};
      const std::array<float, 4> f = {x[k], x[k + 1], x[k + 2], x[k + 3]};
      for (std::size_t j = 0; j < b.columns; ++j)
        sum[j] += f[0] * y[0][j] + f[1] * y[1][j] + f[2] * y[2][j] + f[3] * y[3][j];
    }
    for (; k < a.columns; ++k) {
      for (std::size_t j = 0; j < b.columns; ++j) sum[j] += x[k] * b.row(k)[j];
    }
  }
  return result;
}

Matrix transposed(const Matrix& a) {
  Matrix result(a.columns, a.rows);
  for (std::size_t i = 0; i < a.rows; ++i) {
    for (std::size_t j = 0; j < a.columns; ++j) result.row(j)[i] = a.row(i)[j];
  }
  return result;
}

void add(const float* from, std::size_t count, float* to) {
  for (std::size_t i = 0; i < count; ++i) to[i] += from[i];
}

std::string layer_name(std::size_t layer) { return "layer" + std::to_string(layer); }

}  // namespace

Model::Model(std::size_t vocabulary, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto add_tensor = [&](const std::string& name, std::size_t rows, std::size_t columns,
                              double range) {
    tensors_.push_back({name, {rows, columns}, {rows, columns}});
    for (float& x : tensors_.back().value.values)
      x = static_cast<float>((static_cast<double>(random()) * 0x1p-63 - 1) * range);
  };
  add_tensor("embedding", vocabulary, kEmbedding, 1);
  const std::array<std::size_t, kLayers + 1> widths = {kContext * kEmbedding, kHidden, kHidden,
                                                       vocabulary};
  for (std::size_t layer = 0; layer < kLayers; ++layer) {
    add_tensor(layer_name(layer) + ".weight", widths[layer], widths[layer + 1],
               std::sqrt(3.0 / static_cast<double>(widths[layer])));
    add_tensor(layer_name(layer) + ".bias", 1, widths[layer + 1], 0);
  }
}

double Model::forward(std::span<const Sample> samples, const Rounding& round) {
  Matrix x(samples.size(), kContext * kEmbedding);
  for (std::size_t i = 0; i < samples.size(); ++i) {
    for (std::size_t j = 0; j < kContext; ++j)
      std::copy_n(tensors_[0].value.row(samples[i][j]), kEmbedding, x.row(i) + j * kEmbedding);
  }

  inputs_.clear();
  weights_.clear();
  for (std::size_t layer = 0; layer < kLayers; ++layer) {
    round(layer_name(layer) + ".input", TensorRole::forward, inputs_.emplace_back(std::move(x)));
    round(layer_name(layer) + ".weight", TensorRole::forward,
          weights_.emplace_back(tensors_[1 + 2 * layer].value));
    x = product(inputs_[layer], weights_[layer]);
    for (std::size_t i = 0; i < x.rows; ++i)
      add(tensors_[2 + 2 * layer].value.row(0), x.columns, x.row(i));
    if (layer + 1 == kLayers) break;
    for (float& value : x.values) value = std::max(value, 0.0F);
  }

  double loss = 0;
  for (std::size_t i = 0; i < x.rows; ++i) {
    const std::span logits(x.row(i), x.columns);
    const float most = *std::max_element(logits.begin(), logits.end());
    const float target = logits[samples[i].back()] - most;
    double total = 0;
    for (float& value : logits) total += value = std::exp(value - most);
    for (float& value : logits) value /= static_cast<float>(total);
    loss += std::log(total) - target;
  }
  probabilities_ = std::move(x);
  return loss;
}

void Model::backward(std::span<const Sample> samples, float factor, const Rounding& round) {
  Matrix slope = probabilities_;
  for (std::size_t i = 0; i < slope.rows; ++i) slope.row(i)[samples[i].back()] -= 1;
  for (float& value : slope.values) value *= factor;

  for (Tensor& tensor : tensors_)
    std::fill(tensor.gradient.values.begin(), tensor.gradient.values.end(), 0.0F);
  for (std::size_t layer = kLayers; layer-- > 0;) {
    round(layer_name(layer) + ".output.grad", TensorRole::gradient, slope);
    tensors_[1 + 2 * layer].gradient = product(transposed(inputs_[layer]), slope);
    for (std::size_t i = 0; i < slope.rows; ++i)
      add(slope.row(i), slope.columns, tensors_[2 + 2 * layer].gradient.row(0));
    slope = product(slope, transposed(weights_[layer]));
    for (std::size_t i = 0; layer > 0 && i < slope.values.size(); ++i)
      slope.values[i] = inputs_[layer].values[i] > 0 ? slope.values[i] : 0;
  }

  for (std::size_t i = 0; i < slope.rows; ++i) {
    for (std::size_t j = 0; j < kContext; ++j)
      add(slope.row(i) + j * kEmbedding, kEmbedding, tensors_[0].gradient.row(samples[i][j]));
  }
}

}  // namespace train
