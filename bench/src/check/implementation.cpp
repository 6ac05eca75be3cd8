#include "check/implementation.hpp"

#include "baselines/baselines.hpp"
#include "job/report.hpp"
#include "job/verdict.hpp"

namespace mpx::bench {

using oracle::Findings;
using oracle::Problem;
using oracle::Trial;

Implementation::Implementation(Job& job, Impl impl, const Communicator& comm)
    : job_(job), impl_(impl), comm_(comm) {
  if (impl == Impl::nccl) job.nccl();
}

std::string Implementation::name() const {
  return impl_ == Impl::mpx ? algorithm_of(comm_) : impl_ == Impl::mpi ? "mpi" : "nccl";
}

std::string Implementation::lacks(const oracle::Case& subject) const {
  if (impl_ != Impl::nccl || job_.nccl().reduces_in(subject.dtype)) return {};
  return "NCCL does not sum " + std::string(to_string(subject.dtype)) + " here";
}

std::vector<Problem> Implementation::problems(const oracle::Case& subject,
                                              std::uint64_t seed) const {
  // Enough for several rounds of every algorithm. Other accumulators than fp32 use smaller
  // sizes, since the fp32 cases already cover the communication.
  const std::size_t several_rounds = std::size_t{job_.gpu() != nullptr ? 36U : 2U} << 20;
  const std::size_t bytes = subject.accum == DType::fp32 ? several_rounds : std::size_t{256} << 10;
  std::vector<Problem> all = impl_ == Impl::mpx
                                 ? oracle::suite(subject, job_.size(), seed, bytes)
                                 : oracle::plain_sums(subject, job_.size(), seed, several_rounds);
  for (Problem& problem : all) problem.memory = job_.memory();
  return all;
}

bool Implementation::run(const Trial& trial) const {
  if (impl_ == Impl::mpx) return trial.run(comm_);
  const Job::Watchdog watchdog(job_);
  if (impl_ == Impl::mpi) {
    mpi_sum(trial.input(0), trial.output(0), job_.comm());
  } else {
    job_.gpu()->time([&] {
      job_.nccl().run(oracle::Collective::allreduce, trial.input(0), trial.output(0), Op::sum, 0,
                      job_.stream());
    });
  }
  return false;
}

Findings Implementation::examine(Trial& trial, std::uint64_t seed) const {
  trial.reset();
  const bool flag = run(trial);
  Findings findings = impl_ == Impl::mpx ? judge(job_, trial, flag) : judge_loosely(job_, trial);
  if (findings.mismatches > 0) {
    findings.first = job_.whereabouts(comm_) + ", " + findings.first + " [" +
                     describe(trial.problem()) +
                     (impl_ == Impl::mpx ? "; algorithm " : "; --impl ") + name() + "; --seed " +
                     std::to_string(seed) + "]";
  }
  return findings;
}

}  // namespace mpx::bench
