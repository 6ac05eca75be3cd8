#include "baselines/baselines.hpp"

#include <array>
#include <climits>
#include <cstring>

#include "mpx/local.hpp"

namespace mpx::bench {
namespace {

using oracle::Collective;
using oracle::Problem;
using oracle::Trial;

MPI_Datatype mpi_type(DType dtype) {
  if (dtype == DType::fp32) return MPI_FLOAT;
  if (dtype == DType::int32) return MPI_INT32_T;
  return size_of(dtype) == 2 ? MPI_UINT16_T : MPI_UINT8_T;
}

// MPI passes a user op no context.
struct {
  DType dtype = DType::fp32;
  Op op = Op::sum;
} user_op_context;

// Adds in fp32 and rounds, as a ring does at every hop. It uses mpx's own SIMD kernel, so that the
// comparison is of the collectives and not of the arithmetic.
// NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature.
void user_function(void* in, void* in_out, int* count, MPI_Datatype* /*type*/) {
  const Buffer sum{in_out, static_cast<std::size_t>(*count), user_op_context.dtype};
  const std::array<ConstBuffer, 2> terms = {ConstBuffer{in, sum.count, sum.dtype}, sum};
  reduce_local(terms, sum, user_op_context.op);
}

MPI_Op mpi_op(DType dtype, Op op) {
  if (dtype == DType::fp32 || !is_float(dtype)) {
    return op == Op::max ? MPI_MAX : op == Op::min ? MPI_MIN : MPI_SUM;
  }
  static MPI_Op user_op = MPI_OP_NULL;
  // Unless it is declared commutative, Open MPI drops its fast algorithms.
  if (user_op == MPI_OP_NULL) MPI_Op_create(user_function, /*commute=*/1, &user_op);
  user_op_context = {dtype, op == Op::mean ? Op::sum : op};
  return user_op;
}

void mpi_reduce(const Problem& problem, const ConstBuffer& input, const Buffer& output,
                MPI_Comm comm = MPI_COMM_WORLD) {
  const void* from = input.data == output.data ? MPI_IN_PLACE : input.data;
  const auto collective =
      problem.collective == Collective::allreduce ? MPI_Allreduce : MPI_Reduce_scatter_block;
  collective(from, output.data, static_cast<int>(output.count), mpi_type(output.dtype),
             mpi_op(output.dtype, problem.op), comm);
}

// MPI's reduction in the type `work`, with passes before and after it where those are needed.
std::function<void(const Trial&)> reduction_in(DType work, const Problem& problem) {
  const oracle::BufferSpec& spec = problem.buffers[0];
  const bool widens = spec.in != work;
  const bool narrows = spec.out != work;
  const float factor = problem.op == Op::mean ? 1 / static_cast<float>(problem.ranks) : 1;
  const auto scratch =
      std::make_shared<std::vector<std::byte>>(widens || narrows ? spec.count * size_of(work) : 0);
  return [=](const Trial& trial) {
    ConstBuffer input = trial.input(0);
    const Buffer& output = trial.output(0);
    if (widens) {
      const Buffer wide{scratch->data(), input.count, work};
      convert(input, wide);
      input = wide;
    }
    const Buffer result = narrows ? Buffer{scratch->data(), output.count, work} : output;
    mpi_reduce(trial.problem(), input, result);
    if (narrows || factor != 1) convert(result.times(factor), output);
  };
}

// The owner converts, if need be, and MPI copies.
void mpi_copy(const Trial& trial, int rank) {
  const Problem& problem = trial.problem();
  const ConstBuffer& input = trial.input(0);
  const Buffer& output = trial.output(0);
  const bool gathers = problem.collective == Collective::allgather;
  const std::size_t offset = gathers ? rank * input.count * size_of(output.dtype) : 0;
  const Buffer own{static_cast<std::byte*>(output.data) + offset, input.count, output.dtype};
  if (input.data != nullptr && (input.data != own.data || input.dtype != own.dtype))
    convert(input, own);
  const int count = static_cast<int>(own.count);
  if (gathers) {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, output.data, count, mpi_type(own.dtype),
                  MPI_COMM_WORLD);
  } else {
    MPI_Bcast(output.data, count, mpi_type(own.dtype), problem.root, MPI_COMM_WORLD);
  }
}

std::vector<Contender> mpi_baselines(const std::shared_ptr<Trials>& trials, int rank) {
  const Problem& problem = trials->front().problem();
  const oracle::BufferSpec& spec = problem.buffers[0];
  std::vector<Contender> all;

  const auto add_fp32_sum = [&](const char* name, std::size_t count) {
    Problem other = problem;
    other.op = Op::sum;
    other.wire = Wire::exact;
    other.accum = other.buffers[0].in = other.buffers[0].out = DType::fp32;
    other.buffers[0].count = is_sliced(problem.collective) ? count - count % problem.ranks : count;
    if (count > INT_MAX || other.buffers[0].count == 0) return;
    all.push_back(
        {name, make_trials(other, rank, trials->size()), reduction_in(DType::fp32, other)});
  };
  const bool narrow = is_float(spec.in) && spec.in != DType::fp32;
  if (spec.count <= INT_MAX && reduces(problem.collective)) {
    all.push_back(
        {narrow ? "mpi_user_op" : "mpi_builtin_op", trials, reduction_in(spec.in, problem)});
    if (narrow) all.push_back({"mpi_widened", trials, reduction_in(DType::fp32, problem)});
  }
  if (reduces(problem.collective) && spec.in != DType::fp32) {
    add_fp32_sum("mpi_fp32_same_bytes", spec.count * size_of(spec.in) / sizeof(float));
    if (size_of(spec.in) != sizeof(float)) add_fp32_sum("mpi_fp32_same_count", spec.count);
  }
  if (spec.count <= INT_MAX && !reduces(problem.collective)) {
    all.push_back({problem.collective == Collective::allgather ? "mpi_allgather" : "mpi_bcast",
                   trials, [rank](const Trial& trial) { mpi_copy(trial, rank); }});
  }

  return all;
}

}  // namespace

void mpi_sum(const ConstBuffer& input, const Buffer& output, MPI_Comm comm) {
  mpi_reduce({}, input, output, comm);
}

std::vector<Contender> baselines(const std::shared_ptr<Trials>& trials, Job& job) {
  Gpu* const gpu = job.gpu();
  std::vector<Contender> all =
      gpu != nullptr ? nccl_baselines(trials, job) : mpi_baselines(trials, job.rank());
  const Problem& problem = trials->front().problem();
  const oracle::BufferSpec& spec = problem.buffers[0];
  Problem copy{.ranks = problem.ranks, .buffers = {spec}, .memory = problem.memory};
  copy.buffers[0].out = spec.in;
  const std::size_t bytes = spec.count * size_of(spec.in);
  all.push_back({"memcpy", make_trials(copy, job.rank(), trials->size()),
                 [gpu, bytes](const Trial& trial) {
                   if (gpu != nullptr)
                     return gpu->copy(trial.output(0).data, trial.input(0).data, bytes);
                   std::memcpy(trial.output(0).data, trial.input(0).data, bytes);
                 },
                 /*has_result=*/false});
  return all;
}

}  // namespace mpx::bench
