// The numeric contract for one element, written as it reads.
#pragma once

#include <span>
#include <vector>

#include "mpx/op.hpp"
#include "oracle/numbers.hpp"

namespace mpx::oracle {

// One rank's element.
struct Term {
  Code code = 0;
  float multiplier = 1;
};

struct Arithmetic {
  DType in = DType::fp32;
  DType out = DType::fp32;
  Op op = Op::sum;
  DType accum = DType::fp32;
  double scale = 1;
};

// What allreduce and reduce_scatter give. `terms` are in rank order.
Rounded reduced(const Arithmetic& arithmetic, std::span<const Term> terms);

// What allgather and broadcast give.
Rounded copied(DType in, DType out, Term term, bool check_inf);

// The same reduction in fp64, with no rounding to any narrower type.
double reduced_in_fp64(const Arithmetic& arithmetic, std::span<const Term> terms);

}  // namespace mpx::oracle
