// NCCL's own collectives, for mpx-bench to compare with. Like NCCL's, they round at every hop.
#include <algorithm>
#include <cstring>

#include "sim/fault.hpp"
#include "sim/memory.hpp"
#include "sim/nccl.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

using namespace mpx::sim;

namespace {

using Parts = std::vector<std::vector<std::byte>>;  // By rank.

template <class Use>
auto with_type(ncclDataType_t type, const Use& use) {
  switch (type) {
    case ncclUint8: return use(std::uint8_t{0});
    case ncclInt32: return use(0);
    case ncclFloat16: return use(__half());
    case ncclBfloat16: return use(__nv_bfloat16());
    case ncclFloat32: return use(0.0F);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
    case ncclFloat8e4m3: return use(__nv_fp8_e4m3());
    case ncclFloat8e5m2: return use(__nv_fp8_e5m2());
#endif
    default: fault("that type of NCCL's is not simulated");
  }
}

std::size_t bytes_in(std::size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto value) { return sizeof value; });
}

void reduce(Parts& parts, ncclDataType_t type, ncclRedOp_t op, void* to) {
  with_type(type, [&]<class T>(T /*value*/) {
    auto* const result = reinterpret_cast<T*>(bytes_of(to, parts[0].size()));
    const float share = op == ncclAvg ? 1 / static_cast<float>(parts.size()) : 1;
    for (std::size_t i = 0; i < parts[0].size() / sizeof(T); ++i) {
      const auto term = [&](std::size_t rank) {
        return static_cast<float>(reinterpret_cast<T*>(parts[rank].data())[i]) * share;
      };
      result[i] = static_cast<T>(term(0));
      for (std::size_t rank = 1; rank < parts.size(); ++rank) {
        const auto sum = static_cast<float>(result[i]);
        result[i] = static_cast<T>(op == ncclMax   ? std::max(sum, term(rank))
                                   : op == ncclMin ? std::min(sum, term(rank))
                                                   : sum + term(rank));
      }
    }
  });
}

// Rank r gets from each rank, or from `root` alone, the `bytes` at `from + r * stride` there.
ncclResult_t exchange(const void* from, std::size_t bytes, std::size_t stride, int root,
                      ncclComm_t comm, cudaStream_t stream,
                      const std::function<void(Parts&)>& finish) {
  const Entry entry;
  const int ranks = static_cast<int>(comm->member->clique->devices.size());
  const int rank = comm->member->rank;
  const auto parts = std::make_shared<Parts>(ranks, std::vector<std::byte>(bytes));
  const auto part_for = [=](int peer) {
    return bytes_of(static_cast<const std::byte*>(from) + peer * stride, bytes);
  };
  const auto gives = [=](int peer) { return root < 0 || peer == root; };
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank && gives(rank))
      transfers.push_back({true, peer, bytes, [=] { return part_for(peer); }});
    if (peer != rank && gives(peer))
      transfers.push_back({false, peer, bytes, [=] { return (*parts)[peer].data(); }});
  }
  return add_to_group(*comm, stream, transfers, [=] {
    if (gives(rank)) std::memcpy((*parts)[rank].data(), part_for(rank), bytes);
    finish(*parts);
  });
}

}  // namespace

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return exchange(from, bytes_in(count, type), 0, -1, comm, stream,
                  [=](Parts& parts) { reduce(parts, type, op, to); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_in(count, type);
  return exchange(from, bytes, bytes, -1, comm, stream,
                  [=](Parts& parts) { reduce(parts, type, op, to); });
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return exchange(from, bytes_in(count, type), 0, -1, comm, stream, [=](Parts& parts) {
    std::byte* next = bytes_of(to, parts.size() * parts[0].size());
    for (const std::vector<std::byte>& part : parts)
      next = std::copy(part.begin(), part.end(), next);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return exchange(from, bytes_in(count, type), 0, root, comm, stream, [=](Parts& parts) {
    std::copy(parts[root].begin(), parts[root].end(), bytes_of(to, parts[root].size()));
  });
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
