#include "baselines/nccl_peer.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include "cuda/nccl.hpp"
#include "job/job.hpp"
#include "oracle/cuda/check.hpp"

namespace mpx::bench {
namespace {

// NCCL reads these two as each communicator is made.
class PinnedVariables {
 public:
  PinnedVariables() {
    for (auto& [name, value] : others_) swap(name, value);
  }
  PinnedVariables(const PinnedVariables&) = delete;
  PinnedVariables& operator=(const PinnedVariables&) = delete;
  ~PinnedVariables() {
    for (auto& [name, value] : others_) swap(name, value);
  }

 private:
  static void swap(const char* name, std::optional<std::string>& value) {
    const char* const set = std::getenv(name);
    std::optional before = set != nullptr ? std::optional<std::string>(set) : std::nullopt;
    value ? setenv(name, value->c_str(), 1) : unsetenv(name);
    value = std::move(before);
  }

  std::array<std::pair<const char*, std::optional<std::string>>, 2> others_ = {
      {{"NCCL_ALGO", "ring;allreduce:tree"}, {"NCCL_PROTO", "Simple"}}};
};

class BlockingNccl final : public NcclPeer {
 public:
  BlockingNccl(const Job& job, NcclTuning tuning) {
    ncclUniqueId id{};
    if (job.is_first()) check_nccl(MPX_NCCL(ncclGetUniqueId)(&id));
    const std::string bytes =
        job.first_text(job.is_first() ? std::string(id.internal, sizeof id.internal) : "");
    std::copy(bytes.begin(), bytes.end(), id.internal);
    int version = 0;
    int device = 0;
    cudaDeviceProp properties{};
    check_nccl(MPX_NCCL(ncclGetVersion)(&version));
    oracle::check_cuda(cudaGetDevice(&device));
    oracle::check_cuda(cudaGetDeviceProperties(&properties, device));
    has_fp8_ = !job.any(version < NCCL_VERSION(2, 24, 0) || properties.major < 9);

    const Job::Watchdog watchdog(job);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    std::optional<PinnedVariables> variables;
    if (tuning == NcclTuning::pinned) {
      variables.emplace();
      config.minCTAs = config.maxCTAs = 1;
    }
    check_nccl(MPX_NCCL(ncclCommInitRankConfig)(&comm_, job.size(), id, job.rank(), &config));
  }
  BlockingNccl(const BlockingNccl&) = delete;
  BlockingNccl& operator=(const BlockingNccl&) = delete;
  // After a failure it might wait for good, and the job is about to end.
  ~BlockingNccl() override {
    if (std::uncaught_exceptions() == 0) MPX_NCCL(ncclCommDestroy)(comm_);
  }

  [[nodiscard]] bool reduces_in(DType dtype) const override { return type_of(dtype).has_value(); }

  void run(oracle::Collective collective, const ConstBuffer& input, const Buffer& output, Op op,
           int root, Stream stream) override {
    auto* const handle = static_cast<cudaStream_t>(stream.handle);
    const std::size_t bytes = input.count * size_of(input.dtype);
    if (collective == oracle::Collective::allgather)
      return check_nccl(
          MPX_NCCL(ncclAllGather)(input.data, output.data, bytes, ncclUint8, comm_, handle));
    if (collective == oracle::Collective::broadcast)
      return check_nccl(
          MPX_NCCL(ncclBroadcast)(input.data, output.data, bytes, ncclUint8, root, comm_, handle));
    const auto reduce = collective == oracle::Collective::allreduce ? MPX_NCCL(ncclAllReduce)
                                                                    : MPX_NCCL(ncclReduceScatter);
    const ncclRedOp_t own = op == Op::sum    ? ncclSum
                            : op == Op::mean ? ncclAvg
                            : op == Op::max  ? ncclMax
                                             : ncclMin;
    check_nccl(reduce(input.data, output.data, output.count, type_of(input.dtype).value(), own,
                      comm_, handle));
  }

 private:
  [[nodiscard]] std::optional<ncclDataType_t> type_of(DType dtype) const {
    switch (dtype) {
      case DType::fp32: return ncclFloat32;
      case DType::fp16: return ncclFloat16;
      case DType::bf16: return ncclBfloat16;
      case DType::int32: return ncclInt32;
      case DType::uint8: return ncclUint8;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
      case DType::e4m3fn: return has_fp8_ ? std::optional(ncclFloat8e4m3) : std::nullopt;
      case DType::e5m2: return has_fp8_ ? std::optional(ncclFloat8e5m2) : std::nullopt;
#endif
      default: return std::nullopt;
    }
  }

  ncclComm_t comm_ = nullptr;
  bool has_fp8_ = false;
};

}  // namespace

std::unique_ptr<NcclPeer> connect_nccl_peer(const Job& job, NcclTuning tuning) {
  return std::make_unique<BlockingNccl>(job, tuning);
}

}  // namespace mpx::bench
