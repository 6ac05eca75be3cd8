// What the host hands the peer kernel, and how a rank's region is laid out.
//
// A region starts with the kernel's control words. Then come its slots, each of which holds one
// piece after its multiplier. A block has a slot for each parity, row and sender.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "reduce/device_kernels.hpp"

namespace mpx::detail {

inline constexpr unsigned kMostPeers = 8;  // This rank among them. Each has a warp of a block.
inline constexpr unsigned kMostPeerBlocks = 128;
static_assert(std::size_t{kMostPeers} * kMostPeerBlocks <=
              std::tuple_size_v<decltype(Heartbeat::stalls)>);

struct PeerShape {
  static constexpr std::size_t kControlBytes = std::size_t{128} << 10;
  static constexpr unsigned kSlotHeader = 128;
  enum Row : std::uint8_t { inputs, results };

  unsigned ranks = 1;
  unsigned blocks = 1;
  unsigned slot_bytes = 0;  // Of elements.

  [[nodiscard]] constexpr unsigned slot_stride() const { return kSlotHeader + slot_bytes; }
  // Where a slot's elements start.
  [[nodiscard]] constexpr std::size_t slot(unsigned parity, Row row, unsigned block,
                                           unsigned sender) const {
    return kControlBytes + kSlotHeader +
           std::size_t{((parity * 2 + row) * blocks + block) * ranks + sender} * slot_stride();
  }
  [[nodiscard]] constexpr std::size_t bytes() const { return slot(2, inputs, 0, 0) - kSlotHeader; }
};

// A buffer of a list, or one owner's slice of it. It is cut into pieces, which are numbered through
// all jobs of the launch.
struct PeerJob {
  const std::byte* input;
  std::byte* output;
  std::uint64_t weight;  // The bits of a float, or its address.
  std::uint64_t count : 54;
  std::uint64_t in_width : 4;
  std::uint64_t out_width : 4;
  std::uint64_t weight_is_address : 1;
  std::uint64_t in_norm : 1;
  std::uint32_t end;  // The number after its last piece's.
  DType in;
  DType out;
  DType accum;
};

// Where a call leaves its status. Either may be null.
struct Report {
  StatusData* result = nullptr;
  StatusData* total = nullptr;  // It is added to.
};

struct PeerLaunch {
  static constexpr std::size_t kMostJobs = 96;
  static constexpr std::uint8_t kAll = 0xFF;
  static constexpr std::uint8_t kNobody = 0xFE;

  // The same for all of a communicator's launches:
  std::array<std::byte*, kMostPeers> regions = {};
  StatusData* guard = nullptr;
  Heartbeat* heartbeat = nullptr;
  PeerShape shape = {};
  unsigned rank = 0;
  std::uint32_t first_epoch = 0;

  // Of the call:
  std::uint32_t arguments = 0;  // A hash.
  std::uint64_t tag = 0;        // For a Heartbeat's stalls. Its low 16 bits are 0.
  Report report = {};           // Only the call's last launch has one.
  const float* factor_at = nullptr;
  float factor = 1;
  Op op = Op::sum;
  bool check_inf = false;
  std::uint8_t scatterer = kNobody;  // Who sends inputs to their owners: a rank, or kAll.
  bool one_shot = false;             // Every rank owns every piece.
  bool gathers = false;              // Owners send their results to all.
  // A job's input, or its output, is a slice of `count` elements for each owner.
  bool sliced_input = false;
  bool sliced_output = false;

  // An owner has every `stride`-th piece from its first to its end.
  std::uint8_t stride = 1;
  std::array<std::uint32_t, kMostPeers> firsts = {};
  std::array<std::uint32_t, kMostPeers> ends = {};
  std::uint32_t most_pieces = 0;  // Of any owner.
  std::uint32_t piece_elements = 0;
  std::uint32_t job_count = 0;
  std::array<PeerJob, kMostJobs> jobs = {};

  [[nodiscard]] constexpr unsigned blocks() const {
    return most_pieces == 0 ? 1 : most_pieces < shape.blocks ? most_pieces : shape.blocks;
  }
};

}  // namespace mpx::detail
