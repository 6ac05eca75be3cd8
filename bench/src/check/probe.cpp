#include "check/probe.hpp"

#include <algorithm>
#include <cmath>

#include "job/timing.hpp"
#include "job/verdict.hpp"
#include "mpx/error.hpp"

namespace mpx::bench {
namespace {

constexpr int kSamples = 8;

Communicator connect(Job& own, const Communicator& world, const CheckSettings& settings,
                     const Group& group) {
  CommOptions options = settings.comm;
  options.algorithm = settings.algorithms.front();
  options.device = world.device();
  // Simulated hosts, whose names have a '#', must stay separate within the group.
  const auto on_first_host = [&](int rank) { return world.host(rank) == world.host(group[0]); };
  if (world.host(group[0]).find('#') != std::string::npos)
    options.ranks_per_host = static_cast<int>(std::ranges::count_if(group, on_first_host));
  if (options.algorithm == Algorithm::shm && !std::ranges::all_of(group, on_first_host))
    options.algorithm = Algorithm::automatic;
  return own.connect(options);
}

std::string title_of(const Job& job, const Group& group, const Communicator& world) {
  std::string members;
  for (const int rank : group)
    members += (members.empty() ? "rank " : ", rank ") + std::to_string(job.in_run(rank)) + " on " +
               world.host(rank);
  return "in the test of " + members + ", which it numbers from 0: ";
}

double quickest(const Job& own, const Implementation& implementation, std::size_t bytes) {
  oracle::Trial trial({.ranks = own.size(),
                       .buffers = {{.count = bytes / sizeof(float), .period = 127}},
                       .memory = own.memory()},
                      own.rank());
  double best = INFINITY;
  // Slow calls vary little, so sampling stops after about half a second.
  for (int sample = 0; sample < kSamples && (sample < 2 || best * sample < 0.5); ++sample) {
    own.barrier();
    const double seconds = time_on_host([&] { implementation.run(trial); });
    best = std::min(best, own.reduced(seconds, MPI_MAX));
  }
  return best;
}

// All of `job` meets after each pass, so that the timeout of idle ranks need only cover one pass.
ProbeResult examine(const Job& job, Job& own, const Communicator& comm,
                    const CheckSettings& settings) {
  const Implementation implementation(own, settings.impl, comm);
  oracle::Findings findings;
  for (std::uint64_t seed = settings.seed; seed - settings.seed < settings.iterations; ++seed) {
    for (const oracle::Case& subject : settings.cases) {
      if (!implementation.lacks(subject).empty()) continue;
      for (const oracle::Problem& problem : implementation.problems(subject, seed)) {
        oracle::Trial trial(problem, own.rank());
        findings.merge(implementation.examine(trial, seed));
      }
    }
    job.rest();
  }
  findings = combine(own, findings);
  return {findings.mismatches, quickest(own, implementation, probe_bytes(own)), findings.first};
}

}  // namespace

std::size_t probe_bytes(const Job& job) {
  return std::size_t{job.gpu() != nullptr ? 64U : 4U} << 20;
}

void measure_bandwidth(const Job& job, const Implementation& implementation, Report& report) {
  if (!report.wants_bandwidth()) return;
  const double share = 2.0 * (job.size() - 1) / job.size();
  const std::string series = "fp32 allreduce by " + implementation.name();
  for (std::size_t bytes = probe_bytes(job) >> 12; bytes <= probe_bytes(job); bytes *= 4) {
    const double algbw = static_cast<double>(bytes) / quickest(job, implementation, bytes) / 1e9;
    report.add_bandwidth(series, bytes, share * algbw,
                         series + " of " + std::to_string(bytes) + " bytes");
  }
}

std::vector<ProbeResult> probe(const Job& job, const Communicator& world,
                               const CheckSettings& settings, const std::vector<Group>& groups) {
  const auto has_this_rank = [&](const Group& group) {
    return std::ranges::count(group, job.rank()) != 0;
  };
  const auto mine = std::ranges::find_if(groups, has_this_rank);
  const auto index = static_cast<std::size_t>(mine - groups.begin());
  std::vector<std::uint64_t> mismatches(groups.size());
  std::vector<double> seconds(groups.size());
  std::string first;
  if (mine != groups.end()) {
    Job own(job, &world, *mine);
    ProbeResult result;
    try {
      result = examine(job, own, connect(own, world, settings, *mine), settings);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::timeout && error.code() != ErrorCode::transport) throw;
      throw Error(error.code(), title_of(job, *mine, world) + error.what());
    }
    mismatches[index] = result.mismatches;
    seconds[index] = result.seconds;
    first = result.first;
  } else {
    for (std::uint64_t pass = 0; pass < settings.iterations; ++pass) job.rest();
  }
  job.rest();
  job.reduce(mismatches, MPI_MAX);
  job.reduce(seconds, MPI_MAX);
  std::vector<ProbeResult> results;
  results.reserve(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i) {
    results.push_back({mismatches[i], seconds[i],
                       mismatches[i] > 0 ? job.first_text(i == index ? first : "") : ""});
  }
  return results;
}

}  // namespace mpx::bench
