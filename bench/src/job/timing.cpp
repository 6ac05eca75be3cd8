#include "job/timing.hpp"

#include <algorithm>
#include <chrono>

namespace mpx::bench {

double time_on_host(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::shared_ptr<Trials> make_trials(oracle::Problem problem, int rank, std::size_t copies) {
  auto trials = std::make_shared<Trials>();
  trials->reserve(copies);
  for (std::size_t copy = 0; copy < copies; ++copy) {
    problem.buffers[0].seed = oracle::mix(problem.buffers[0].count, copy);
    trials->emplace_back(problem, rank);
  }
  return trials;
}

std::size_t calls_per_sample(std::size_t bytes) {
  return std::clamp<std::size_t>((std::size_t{256} << 10) / std::max<std::size_t>(bytes, 1), 1, 64);
}

double time_between_barriers(const Job& job, bool has_deadline, const std::function<void()>& work) {
  // The first waits for the slowest rank. Ranks leave the second at nearly the same moment.
  job.barrier();
  std::optional<Job::Watchdog> watchdog;
  if (!has_deadline) watchdog.emplace(job);
  job.barrier();
  const double seconds = job.gpu() != nullptr ? job.gpu()->time(work) : time_on_host(work);
  watchdog.reset();
  // A rank that went on to refill would take memory bandwidth from one that is still being timed.
  job.barrier();
  return seconds;
}

double take_sample(const Job& job, const Contender& contender) {
  for (oracle::Trial& trial : *contender.trials) trial.reset();
  const double seconds = time_between_barriers(job, contender.has_deadline, [&] {
    for (const oracle::Trial& trial : *contender.trials) contender.call(trial);
  });
  return seconds / static_cast<double>(contender.trials->size());
}

std::vector<std::vector<double>> race(const Job& job, const std::vector<Contender>& contenders,
                                      const Schedule& schedule) {
  std::vector<std::function<double()>> samplers;
  samplers.reserve(contenders.size());
  for (const Contender& contender : contenders)
    samplers.emplace_back([&] { return take_sample(job, contender); });
  return race(job, samplers, schedule);
}

std::vector<std::vector<double>> race(const Job& job,
                                      const std::vector<std::function<double()>>& samplers,
                                      const Schedule& schedule) {
  std::vector<std::vector<double>> times(samplers.size());
  for (int sample = 0; sample < schedule.warmups + schedule.iterations; ++sample) {
    for (std::size_t turn = 0; turn < samplers.size(); ++turn) {
      const std::size_t i = (turn + sample) % samplers.size();
      const double seconds = samplers[i]();
      if (sample >= schedule.warmups) times[i].push_back(seconds);
    }
  }
  for (std::vector<double>& samples : times) {
    for (double& seconds : samples) {
      if (schedule.average == Average::mean) seconds /= job.size();
      if (schedule.average == Average::first_rank && !job.is_first()) seconds = 0;
    }
    job.reduce(samples, schedule.average == Average::min   ? MPI_MIN
                        : schedule.average == Average::max ? MPI_MAX
                                                           : MPI_SUM);
  }
  return times;
}

}  // namespace mpx::bench
