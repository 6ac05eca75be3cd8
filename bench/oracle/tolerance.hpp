// The verdict of mscclpp's checker, which operators know. It is looser than the contract.
#pragma once

#include <optional>

#include "oracle/trial.hpp"

namespace mpx::oracle {

// How many elements of this rank's share lie outside mscclpp's tolerance around a sum taken in
// rank order. Nothing if mscclpp has no tolerance for the problem's types, options or data.
std::optional<std::uint64_t> outside_mscclpp_tolerance(Trial& trial);

}  // namespace mpx::oracle
