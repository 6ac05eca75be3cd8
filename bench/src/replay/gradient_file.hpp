#pragma once

#include <span>
#include <string>
#include <vector>

#include "optim/file.hpp"
#include "optim/safetensors.hpp"

namespace mpx::bench {

// With its control characters as escapes, so that a name from a file stays within its line.
std::string printable(std::string_view text);

// One rank's gradients in a safetensors file. Every fault is an Error that names the file.
class GradientFile {
 public:
  explicit GradientFile(const std::string& path);

  // By name, those that are not floats among them.
  [[nodiscard]] const detail::TensorTable& tensors() const { return tensors_; }
  static bool holds_floats(const detail::TensorEntry& tensor);

  // Elements of a float tensor from `first` on, exactly.
  void read(const detail::TensorEntry& tensor, std::size_t first, std::span<double> values);

 private:
  detail::File file_;
  std::size_t data_start_ = 0;
  detail::TensorTable tensors_;
  std::vector<float> stored_;
  std::vector<float> widened_;
};

}  // namespace mpx::bench
