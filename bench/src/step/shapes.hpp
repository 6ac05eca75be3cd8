// The sets of tensors that `mpx-bench step` trains.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace mpx::bench {

struct Shapes {
  std::string name;
  std::vector<std::size_t> counts;  // By tensor.

  [[nodiscard]] std::size_t parameters() const;
};

Shapes flat_model(std::size_t parameters);
// The tensors' sizes differ by at most one.
Shapes split_model(std::size_t parameters, std::size_t tensors);
// GPT-2 small, with its embedding tied: 148 tensors and 124,439,808 parameters.
Shapes gpt2_model();

}  // namespace mpx::bench
