#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "mpx/mpx.hpp"
#include "oracle/trial.hpp"

namespace mpx::test {

// Expects `call` to throw an Error with `code`, and returns its text.
std::string error_of(ErrorCode code, const std::function<void()>& call);

// Collective. Runs a problem, and expects the contract's bits in all of this rank's output, the
// contract's flag, and nothing else written.
void expect_right(const Communicator& comm, const oracle::Problem& problem);
// The same for a trial that has been run, and gave this flag.
void expect_right(oracle::Trial& trial, bool flag);

// Collective. A small and a large allreduce.
void expect_usable(const Communicator& comm);

}  // namespace mpx::test
