#pragma once

#include <span>
#include <vector>

#include "channel/channel.hpp"
#include "message/message.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// One term of a reduction: the input of a rank, or the sum of several.
struct Contribution {
  const std::byte* message = nullptr;  // Null for this rank's own input.
  Form form = &Segment::in;
  int level = 0;
};

// All that the algorithms do to a call's data, chunk by chunk, as work for the kernels. What the
// kernels find accumulates in one status. Messages of results carry it to the other ranks.
class Payload {
 public:
  // `spare` has room for a sum of each kMostScatteredSources ranks, if terms may be that many and
  // unlike.
  Payload(const Call& call, Kernels& kernels, StatusData* status, std::span<std::byte> spare,
          std::size_t streaming_bytes)
      : call_(call),
        kernels_(kernels),
        status_(status),
        spare_(spare),
        streaming_bytes_(streaming_bytes) {
    sources_.reserve(call.size);
    groups_.reserve(call.size / kMostScatteredSources + 1);
  }

  [[nodiscard]] const Call& call() const { return call_; }

  void send_status(std::byte* message);
  void merge_status(const std::byte* message);
  // Merges that of all of a channel's ranks, of which this is `index`. `sizes` has room for each.
  void share_status(Channel& channel, int index, std::span<std::size_t> sizes);

  void copy(std::byte* to, const std::byte* from, std::size_t bytes);

  // Input to message, unchanged, with its multipliers. The form is `in`.
  void pack(const Chunk& chunk, std::byte* message);

  // Sums inputs of this host for their owner, in the form `partial` or on a lossy wire `coded`.
  void sum_for(int owner, const Chunk& chunk, std::span<const Contribution> inputs,
               std::byte* message);

  // Reduces all terms to the output, as far as this rank keeps it, and to `result` unless that is
  // null, in the form `out` or on a lossy wire `coded`. A broadcast has one term.
  void reduce(const Chunk& chunk, std::span<const Contribution> terms, std::byte* result);

  // Input to message, if `message` is not null, in the form `narrower` or on a lossy wire `coded`;
  // and to the output, if asked.
  void share(const Chunk& chunk, std::byte* message, bool to_output);

  // A message of results to the output.
  void unpack(const Chunk& chunk, const std::byte* message, Form form);

  // The steps of a reduction whose messages hold partial results, in the form `partial`.
  void begin_partial(const Chunk& chunk, std::byte* message);
  void add_partials(const Chunk& chunk, const std::byte* left, const std::byte* right,
                    std::byte* sum);
  void finish_partial(const Chunk& chunk, const std::byte* message);

 private:
  template <class Visit>
  void for_each_sum(const Chunk& chunk, std::span<const Contribution> terms, const Visit& visit);
  [[nodiscard]] Source source_in(const std::byte* elements, const Piece& piece, Form form) const;
  [[nodiscard]] Quantized coded_at(std::byte* elements, const Piece& piece) const;
  std::span<const Contribution> sum_groups(const Chunk& chunk, std::span<const Contribution> terms);
  void sum_exactly(const Chunk& chunk, std::span<const Contribution> terms, std::byte* message);
  void finish_lossy(const Piece& piece, std::byte* result);
  void finish(const Piece& piece, std::byte* result);
  void round_partial(const Piece& piece, std::span<const Source> sources, std::byte* to);
  void convert(const Piece& piece, const Source& source, Sinks sinks);

  const Call& call_;
  Kernels& kernels_;
  StatusData* status_;
  std::span<std::byte> spare_;
  std::size_t streaming_bytes_;
  std::vector<Source> sources_;
  std::vector<Contribution> groups_;
};

}  // namespace mpx::detail
