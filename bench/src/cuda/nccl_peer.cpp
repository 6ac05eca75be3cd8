#include "baselines/nccl_peer.hpp"

#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "job/job.hpp"
#include "oracle/cuda/check.hpp"

namespace mpx::bench {
namespace {

void* find(const char* name) {
  const char* const path = std::getenv("MPX_NCCL");
  const char* const file = path != nullptr && *path != '\0' ? path : "libnccl.so.2";
  // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): it only finds what is loaded.
  static void* const library = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) throw std::runtime_error(std::string("cannot find NCCL's ") + name);
  return function;
}

// Each use looks its function up once.
#define MPX_NCCL(function)                                                              \
  [] {                                                                                  \
    static const auto found = reinterpret_cast<decltype(&(function))>(find(#function)); \
    return found;                                                                       \
  }()

void check(ncclResult_t result) {
  if (result != ncclSuccess)
    throw std::runtime_error(std::string("NCCL: ") + MPX_NCCL(ncclGetErrorString)(result));
}

class BlockingNccl final : public NcclPeer {
 public:
  explicit BlockingNccl(const Job& job) {
    ncclUniqueId id{};
    if (job.is_first()) check(MPX_NCCL(ncclGetUniqueId)(&id));
    const std::string bytes =
        job.first_text(job.is_first() ? std::string(id.internal, sizeof id.internal) : "");
    std::copy(bytes.begin(), bytes.end(), id.internal);
    int version = 0;
    int device = 0;
    cudaDeviceProp properties{};
    check(MPX_NCCL(ncclGetVersion)(&version));
    oracle::check_cuda(cudaGetDevice(&device));
    oracle::check_cuda(cudaGetDeviceProperties(&properties, device));
    has_fp8_ = !job.any(version < NCCL_VERSION(2, 24, 0) || properties.major < 9);

    const Job::Watchdog watchdog(job);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    check(MPX_NCCL(ncclCommInitRankConfig)(&comm_, job.size(), id, job.rank(), &config));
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
      return check(
          MPX_NCCL(ncclAllGather)(input.data, output.data, bytes, ncclUint8, comm_, handle));
    if (collective == oracle::Collective::broadcast)
      return check(
          MPX_NCCL(ncclBroadcast)(input.data, output.data, bytes, ncclUint8, root, comm_, handle));
    const auto reduce = collective == oracle::Collective::allreduce ? MPX_NCCL(ncclAllReduce)
                                                                    : MPX_NCCL(ncclReduceScatter);
    const ncclRedOp_t own = op == Op::sum    ? ncclSum
                            : op == Op::mean ? ncclAvg
                            : op == Op::max  ? ncclMax
                                             : ncclMin;
    check(reduce(input.data, output.data, output.count, type_of(input.dtype).value(), own, comm_,
                 handle));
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

std::unique_ptr<NcclPeer> connect_nccl_peer(const Job& job) {
  return std::make_unique<BlockingNccl>(job);
}

}  // namespace mpx::bench
