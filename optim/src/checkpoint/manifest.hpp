// What a checkpoint's manifest says, and its JSON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mpx/checkpoint.hpp"
#include "scaler/scaler_core.hpp"
#include "state/options.hpp"
#include "state/partition.hpp"

namespace mpx::detail {

inline constexpr int kCheckpointVersion = 1;

// Each tensor, and each file's header, has a checksum for every piece of this many bytes.
inline constexpr std::size_t kPieceBytes = std::size_t{1} << 20;
using Checksums = std::vector<std::uint64_t>;
std::uint64_t checksum(std::span<const std::byte> bytes);
std::string hex(std::uint64_t value);

struct StoredParameter {
  std::string name;
  std::size_t count = 0;
  std::string group;
  StateFormat state = StateFormat::fp32;
  std::int64_t steps = 0;
  std::vector<Part> parts = {};  // In order. An owner is an index of Manifest::shards.
  // A checkpoint of the first release has neither.
  std::optional<DType> dtype = {};
  std::optional<std::vector<std::size_t>> shape = {};
};

// Calls visit(stored part, first, count) for each piece of the elements from `begin` to `end`.
template <class Visit>
void for_each_overlap(const StoredParameter& parameter, std::size_t begin, std::size_t end,
                      const Visit& visit) {
  auto part = std::partition_point(parameter.parts.begin(), parameter.parts.end(),
                                   [&](const Part& p) { return p.first + p.count <= begin; });
  for (; part != parameter.parts.end() && part->first < end; ++part) {
    const std::size_t first = std::max(begin, part->first);
    visit(*part, first, std::min(end, part->first + part->count) - first);
  }
}

struct StoredBuffer {
  std::string name;
  DType dtype = DType::uint8;
  bool per_rank = false;
  std::vector<std::size_t> counts = {};  // In each shard that has it: all, or the first alone.
};

struct StoredShard {
  std::string file;
  std::size_t bytes = 0;
  std::size_t header_bytes = 0;  // Including the length prefix.
  Checksums header = {};
  std::map<std::string, Checksums, std::less<>> tensors = {};
};

struct Manifest {
  AdamWOptions options;
  std::vector<StoredParameter> parameters;
  std::vector<StoredBuffer> buffers;
  std::vector<StoredShard> shards;
  std::optional<ScalerSnapshot> scaler;
  int version = kCheckpointVersion;

  [[nodiscard]] MomentFormats formats_of(const StoredParameter& parameter) const {
    return {parameter.state, options.block_size, hyperparameters(options, parameter.group).amsgrad};
  }
};

std::string write_manifest(const Manifest& manifest);
// Throws an Error with the code `format` unless it is whole, valid and consistent.
Manifest read_manifest(std::string_view text);

// Whether a text is JSON, and if so whether it says that it is a manifest.
enum class Claim : std::uint8_t { not_json, foreign, manifest };
Claim claim_of(std::string_view text);

// The checksum of a manifest's canonical form, which leaves out the checksum itself.
std::string manifest_checksum(const Field& manifest);

// What a rank tells rank 0 about its file.
struct ShardReport {
  StoredShard shard;
  std::vector<std::size_t> buffer_counts;
};
std::string write_report(const ShardReport& report);
ShardReport read_report(std::string_view text);

}  // namespace mpx::detail
