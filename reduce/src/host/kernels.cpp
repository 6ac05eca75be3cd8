#include <hwy/cache_control.h>
#include <sys/mman.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "host/loops.hpp"
#include "mpx/error.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/formats.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {
namespace {

constexpr std::size_t kHugePagesFrom = std::size_t{8} << 20;

// Returns whether it saw inf or NaN.
bool copy_bits(const Conversion& job) {
  // Bytes that are read more than once go in pieces that stay in the first-level cache.
  const auto* from = static_cast<const std::byte*>(job.source.data);
  const auto wanted = [&](const void* sink) { return sink != nullptr && sink != from; };
  const auto reads =
      std::count_if(job.sinks.begin(), job.sinks.end(), wanted) + (job.check_inf ? 1 : 0);
  const std::size_t size = width(job.out);
  const std::size_t piece = reads > 1 ? 8192 / size : job.count;
  bool flagged = false;
  for (std::size_t first = 0; first < job.count; first += piece) {
    const std::size_t count = std::min(piece, job.count - first);
    const std::size_t offset = first * size;
    for (void* sink : job.sinks) {
      if (!wanted(sink)) continue;
      std::byte* to = static_cast<std::byte*>(sink) + offset;
      if (job.streaming) {
        copy_past_cache(to, from + offset, count * size);
      } else {
        std::memcpy(to, from + offset, count * size);
      }
    }
    flagged = flagged || (job.check_inf && has_non_finite(from + offset, job.out, count));
  }
  if (job.streaming) hwy::FlushStream();
  return flagged;
}

class HostKernels final : public Kernels {
 public:
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    // Pages of a fresh mapping are zero, and cost nothing until they are used.
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw Error(ErrorCode::system, "cannot allocate " + std::to_string(bytes) + " bytes");
    }
    // A request, which the kernel may refuse. Large arrays are read from end to end.
    if (bytes >= kHugePagesFrom) madvise(memory, bytes, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(memory), [bytes](std::byte* start) { munmap(start, bytes); }};
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }

  void copy_if_flagged(void* to, const void* from, std::size_t bytes, const StatusData* status,
                       Stream stream) override {
    if (status->found_inf != 0) copy(to, from, bytes, stream);
  }

  void store(float* to, Multiplier multiplier, Stream /*stream*/) override {
    *to = multiplier.pointer() != nullptr ? *multiplier.pointer() : multiplier.value();
  }

  void reduce(const Reduction& reduction, Stream /*stream*/) override {
    if (reduction.count == 0) return;
    const StandardFloatMode mode;
    if (reduce_tree(reduction)) reduction.status->found_inf = 1;
    if (reduction.streaming) hwy::FlushStream();
  }

  void compress(const Compression& compression, Stream /*stream*/) override {
    const StandardFloatMode mode;
    if (run_compression(compression)) compression.sum.status->found_inf = 1;
  }

  void convert(const Conversion& job, Stream stream) override {
    if (job.count == 0) return;
    if (job.source.dtype == job.out && operand_of(job.source, 0).weight == 1) {
      if (copy_bits(job)) job.status->found_inf = 1;
      return;
    }
    reduce({.sources = {&job.source, 1},
            .out = job.out,
            .sinks = job.sinks,
            .count = job.count,
            .status = job.status},
           stream);
  }

  void measure(const Measurement& measurement, Stream /*stream*/) override {
    const StandardFloatMode mode;
    run_measurement(measurement);
  }

  void saturate(const Saturation& saturation, Stream /*stream*/) override {
    const StandardFloatMode mode;
    if (run_saturation(saturation)) saturation.status->found_inf = 1;
  }

  void encode(const BlockEncoding& encoding, Stream /*stream*/) override {
    const StandardFloatMode mode;
    if (run_encoding(encoding)) encoding.status->found_inf = 1;
  }

  void decode(const BlockDecoding& decoding, Stream /*stream*/) override {
    const StandardFloatMode mode;
    if (run_decoding(decoding)) decoding.status->found_inf = 1;
  }

  void checksum(std::uint64_t* total, const ConstBuffer& buffer, Stream /*stream*/) override {
    *total += XXH3_64bits(buffer.data, buffer.count * width(buffer.dtype));
  }

  void merge(StatusData* into, const StatusData* from, Stream /*stream*/) override {
    into->found_inf |= from->found_inf;
  }

  void flush() override {}
  void wait(Stream /*stream*/) override {}
  void wait_for_all() override {}

  void upload(void* to, const void* from, std::size_t bytes) override { copy(to, from, bytes, {}); }
  void download(void* to, const void* from, std::size_t bytes) override {
    copy(to, from, bytes, {});
  }
};

}  // namespace

Kernels& host_kernels() {
  // Never destroyed, so that a communicator with static storage can outlive main().
  static auto* const kernels = new HostKernels;
  return *kernels;
}

}  // namespace mpx::detail
