#include "baselines/baselines.hpp"
#include "data/array.hpp"
#include "mpx/local.hpp"

namespace mpx::bench {
namespace {

using oracle::Collective;
using oracle::Trial;

// NCCL's reduction in the type `work`, with passes before and after it where those are needed.
std::function<void(const Trial&)> reduction_in(DType work, const oracle::BufferSpec& spec, Job& job,
                                               NcclTuning tuning = NcclTuning::usual) {
  const bool converts = spec.in != work || spec.out != work;
  const Array scratch(converts ? spec.count : 1, work, job.gpu());
  NcclPeer* const nccl = &job.nccl(tuning);
  const Stream stream = job.stream();
  const std::size_t rank = job.rank();
  return [=](const Trial& trial) {
    ConstBuffer input = trial.input(0);
    const Buffer& output = trial.output(0);
    if (input.dtype != work) {
      convert(input, scratch.all(), {stream});
      input = scratch.all();
    }
    const Collective collective = trial.problem().collective;
    const std::size_t first =
        is_sliced(collective) ? rank * output.count : 0;  // NCCL's form in place.
    const Buffer result = output.dtype != work ? scratch.part(first, output.count) : output;
    nccl->run(collective, input, result, trial.problem().op, 0, stream);
    if (output.dtype != work) convert(result, output, {stream});
  };
}

// The owner converts, if need be, and NCCL copies.
std::function<void(const Trial&)> copy_by_nccl(Job& job) {
  return [nccl = &job.nccl(), stream = job.stream(), rank = job.rank()](const Trial& trial) {
    const oracle::Problem& problem = trial.problem();
    ConstBuffer input = trial.input(0);
    const Buffer& output = trial.output(0);
    const std::size_t offset =
        is_sliced(problem.collective) ? rank * input.count * size_of(output.dtype) : 0;
    const Buffer own{static_cast<std::byte*>(output.data) + offset, input.count, output.dtype,
                     Memory::device};
    if (input.data != nullptr && input.dtype != own.dtype) convert(input, own, {stream});
    if (input.data == nullptr || input.dtype != own.dtype) input = own;
    nccl->run(problem.collective, input, output, Op::sum, problem.root, stream);
  };
}

}  // namespace

std::vector<Contender> nccl_baselines(const std::shared_ptr<Trials>& trials, Job& job) {
  const oracle::Problem& problem = trials->front().problem();
  const oracle::BufferSpec& spec = problem.buffers[0];
  if (!reduces(problem.collective)) return {{"nccl", trials, copy_by_nccl(job)}};
  std::vector<Contender> all;
  if (job.nccl().reduces_in(spec.in)) {
    all.push_back({"nccl", trials, reduction_in(spec.in, spec, job)});
    all.push_back({"nccl_pinned", trials, reduction_in(spec.in, spec, job, NcclTuning::pinned)});
  }
  if (is_float(spec.in) && spec.in != DType::fp32)
    all.push_back({"nccl_widened", trials, reduction_in(DType::fp32, spec, job)});
  return all;
}

}  // namespace mpx::bench
