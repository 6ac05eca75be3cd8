#pragma once

#include <functional>
#include <memory>
#include <string>

#include "mpx/op.hpp"
#include "oracle/problem.hpp"

namespace mpx::bench {

class Job;

enum class NcclTuning : std::uint8_t {
  usual,
  // For bits that do not change with the size: one channel, the Simple protocol, and the tree where
  // there is one.
  pinned,
};

// NCCL's own collectives, on a communicator of their own that blocks, as nccl-tests runs them.
class NcclPeer {
 public:
  virtual ~NcclPeer() = default;

  // Whether NCCL reduces in this type on these GPUs.
  [[nodiscard]] virtual bool reduces_in(DType dtype) const = 0;

  // Collective. The buffers have one type.
  virtual void run(oracle::Collective collective, const ConstBuffer& input, const Buffer& output,
                   Op op, int root, Stream stream) = 0;
};

// Collective.
std::unique_ptr<NcclPeer> connect_nccl_peer(const Job& job, NcclTuning tuning);

}  // namespace mpx::bench
