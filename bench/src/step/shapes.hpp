// The sets of tensors that `mpx-bench step` trains.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace mpx::bench {

struct Model {
  std::string name;
  std::vector<std::size_t> counts;  // By tensor.

  [[nodiscard]] std::size_t parameters() const;
};

Model flat_model(std::size_t parameters);
// The tensors' sizes differ by at most one.
Model split_model(std::size_t parameters, std::size_t tensors);
// GPT-2 small, with its embedding tied: 148 tensors and 124,439,808 parameters.
Model gpt2_model();

}  // namespace mpx::bench
