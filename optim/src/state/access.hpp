// An optimizer's state as fp32 values, a whole parameter at a time. What reads or writes values
// waits for the device.
#pragma once

#include "state/optimizer.hpp"

namespace mpx::detail {

// Collective.
void gather_state(Optimizer& optimizer, std::size_t parameter, StateKind kind,
                  const Buffer& output);

// Throws unless the parameter's type can hold these masters, of its elements from `first` on.
void check_masters(std::span<const float> values, std::size_t first, const Parameter& parameter,
                   ErrorCode code);

void set_state(Optimizer& optimizer, std::size_t parameter, StateKind kind,
               const ConstBuffer& values);
void set_step_count(Optimizer& optimizer, std::size_t parameter, std::int64_t steps);
// For the ranks to agree that they have the same options, and have set the same state.
void describe(Fingerprint& fingerprint, const Optimizer& optimizer);

inline std::size_t moment_of(StateKind kind) { return static_cast<std::size_t>(kind) - 1; }

// Throws an Error unless these are values that the moment can have.
void check_moment(std::span<const float> values, StateKind kind);

}  // namespace mpx::detail
