// The whole API as a trainer uses it, built against the installed package.
#include <cstdint>
#include <cstdio>
#include <mpx/mpi.hpp>
#include <mpx/mpx.hpp>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  mpx::CommOptions comm_options;
  comm_options.timeout = std::chrono::seconds(60);
  mpx::Communicator comm = mpx::from_mpi(MPI_COMM_WORLD, comm_options);

  const double loss_scale = 4;
  const std::size_t count = std::size_t{8} * comm.size();
  std::vector<std::uint16_t> gradients(count, 0x4100);  // 8
  std::vector<float> master(8);
  std::vector<std::uint16_t> values(count);
  mpx::Buffer grads{gradients.data(), count, mpx::DType::bf16};
  const mpx::Buffer shard{master.data(), master.size(), mpx::DType::fp32};
  const mpx::Buffer weights{values.data(), count, mpx::parse_dtype("bf16")};

  mpx::ReduceOptions options;
  options.op = mpx::Op::mean;
  options.accum = mpx::DType::fp32;
  options.scale = 1.0 / loss_scale;
  options.wire = mpx::parse_wire("exact");
  const bool overflow = comm.allreduce(grads, grads, options).found_inf();
  comm.reduce_scatter(grads, shard, options);
  comm.allgather(shard, weights);
  comm.broadcast(weights, /*root=*/0);
  comm.barrier();

  mpx::LossScalerOptions scaler_options;
  scaler_options.init_scale = 65536;
  scaler_options.growth_interval = 2000;
  mpx::LossScaler scaler(comm, scaler_options);

  std::vector<mpx::Parameter> parameters = {{"layer0.weight", weights, grads}};
  mpx::AdamWOptions adam_options;
  adam_options.lr = 1e-3;
  adam_options.weight_decay = 0.01;
  adam_options.max_grad_norm = 1.0;
  adam_options.state = mpx::parse_state_format("fp8");
  mpx::ShardedAdamW adam(comm, parameters, adam_options);
  const mpx::StepResult step = adam.step(scaler);
  mpx::save_checkpoint("run/latest", adam, scaler);
  adam.step();
  mpx::load_checkpoint("run/latest", adam, scaler);

  bool caught = false;
  try {
    comm.broadcast(weights, -1);
  } catch (const mpx::Error& error) {
    caught = error.code() == mpx::ErrorCode::invalid_argument;
  }
  MPI_Finalize();
  // One step takes a weight from 0.5 to 0.499, which is 0.498 in bf16.
  const bool right = !overflow && caught && step.applied() && step.grad_norm() > 0 &&
                     master[0] == 0.5F && values.back() == 0x3EFF;
  std::puts(right ? "right" : "wrong");
  return right ? 0 : 1;
}
