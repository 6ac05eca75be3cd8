// The passes of the baseline's step.
#pragma once

#include "mpx/buffer.hpp"

namespace mpx::bench {

struct Pass {
  Buffer weights;
  const void* gradients;
  float *master, *first, *second;
  float factor, decay, beta1, beta2, step_size, eps;
};

// The arrays are aligned to 16 bytes.
void add_squares_on_device(const Buffer& gradients, double* total, Stream stream);
void run_pass_on_device(const Pass& pass, Stream stream);

}  // namespace mpx::bench
