#include "step/shapes.hpp"

#include <numeric>

namespace mpx::bench {

std::size_t Shapes::parameters() const {
  return std::accumulate(counts.begin(), counts.end(), std::size_t{0});
}

Shapes flat_model(std::size_t parameters) { return {"flat", {parameters}}; }

Shapes split_model(std::size_t parameters, std::size_t tensors) {
  Shapes model{"split", std::vector(tensors, parameters / tensors)};
  for (std::size_t i = 0; i < parameters % tensors; ++i) ++model.counts[i];
  return model;
}

Shapes gpt2_model() {
  constexpr std::size_t kWidth = 768;
  Shapes model{"gpt2", {50257 * kWidth, 1024 * kWidth}};
  const auto layer_norm = [&] { model.counts.insert(model.counts.end(), {kWidth, kWidth}); };
  const auto linear = [&](std::size_t in, std::size_t out) {
    model.counts.insert(model.counts.end(), {in * out, out});
  };
  for (int layer = 0; layer < 12; ++layer) {
    layer_norm();
    linear(kWidth, 3 * kWidth);
    linear(kWidth, kWidth);
    layer_norm();
    linear(kWidth, 4 * kWidth);
    linear(4 * kWidth, kWidth);
  }
  layer_norm();
  return model;
}

}  // namespace mpx::bench
