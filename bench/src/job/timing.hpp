// How a call is timed.
//
// A sum in place changes its input, and would soon reach inf. So every timed call gets a buffer of
// its own, freshly filled with random, finite data, as a backward pass would leave it. A sample is
// one call on each of several such buffers, between a barrier and a reading of the clock. On a
// GPU it is between two CUDA events.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "job/job.hpp"
#include "job/median.hpp"
#include "job/settings.hpp"
#include "oracle/trial.hpp"

namespace mpx::bench {

using Trials = std::vector<oracle::Trial>;

// `copies` trials of a problem, each with other data.
std::shared_ptr<Trials> make_trials(oracle::Problem problem, int rank, std::size_t copies);

// How many calls make up a sample of this size: enough to hide the barrier, and few enough to
// stay in cache.
std::size_t calls_per_sample(std::size_t bytes);

struct Contender {
  std::string name;
  std::shared_ptr<Trials> trials;  // Contenders with the same problem share them.
  std::function<void(const oracle::Trial&)> call;
  bool has_result = true;  // Whether its output is the problem's result.
  bool has_deadline = false;
};

double time_on_host(const std::function<void()>& work);

// Collective. This rank's seconds for `work`, which all ranks start together.
double time_between_barriers(const Job& job, bool has_deadline, const std::function<void()>& work);

// Collective. This rank's seconds per call, in one sample.
double take_sample(const Job& job, const Contender& contender);

// Collective. Each contender's seconds per call in each sample, over the ranks as `average` says.
// The contenders take turns, in rotating order, so that drift hits them alike.
std::vector<std::vector<double>> race(const Job& job,
                                      const std::vector<std::function<double()>>& samplers,
                                      const Schedule& schedule);
std::vector<std::vector<double>> race(const Job& job, const std::vector<Contender>& contenders,
                                      const Schedule& schedule);

}  // namespace mpx::bench
