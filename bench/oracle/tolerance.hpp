// The verdict of mscclpp's checker, which operators know. It is looser than the contract.
#pragma once

#include <optional>

#include "oracle/trial.hpp"

namespace mpx::oracle {

// Whether mscclpp has a tolerance for sums of this type in this accumulator.
bool has_mscclpp_tolerance(DType dtype, DType accum);

// The elements that lie outside mscclpp's tolerance around a sum taken in rank order. Nothing if
// mscclpp has no tolerance for the problem's types, options or data.
std::optional<Findings> by_mscclpp_tolerance(Trial& trial, Trial::Scope scope);

}  // namespace mpx::oracle
