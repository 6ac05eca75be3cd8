#include "model.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "support/net.hpp"

namespace train {
namespace {

TEST(ExampleModel, HasTheGradientsThatFiniteDifferencesGive) {
  const Rounding exact = [](auto&&...) {};
  std::vector<Sample> samples(5);
  for (std::size_t i = 0; i < samples.size() * samples[0].size(); ++i)
    samples[i % 5][i / 5] = static_cast<std::uint8_t>(i * i % 7);
  Model model(7, 1);
  model.forward(samples, exact);
  model.backward(samples, 2, exact);
  for (Tensor& tensor : model.tensors()) {
    // Along a random direction that leans towards the gradient, so that the slope is large.
    const std::vector<float> start = tensor.value.values;
    std::vector<float> direction = mpx::test::gaussian(start.size(), 1);
    double slope = 0;
    for (std::size_t i = 0; i < start.size(); ++i) {
      direction[i] = direction[i] / 10 + tensor.gradient.values[i];
      slope += direction[i] * tensor.gradient.values[i] / 2;
    }
    const auto loss_at = [&](double distance) {
      for (std::size_t i = 0; i < start.size(); ++i)
        tensor.value.values[i] = static_cast<float>(start[i] + distance * direction[i]);
      return model.forward(samples, exact);
    };
    const double step = 0.002 / slope;
    EXPECT_NEAR((loss_at(step) - loss_at(-step)) / (2 * step), slope, 0.01 * slope) << tensor.name;
    tensor.value.values = start;
  }
}

}  // namespace
}  // namespace train
