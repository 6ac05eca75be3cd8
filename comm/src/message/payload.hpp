#pragma once

#include <span>
#include <vector>

#include "message/message.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// One term of a reduction: the input of a rank, or the sum of several.
struct Contribution {
  const std::byte* message = nullptr;  // Null for this rank's own input.
  Encoding encoding = Encoding::input;
  int level = 0;
  int sender = 0;  // As a member of its team.
  int ranks = 1;   // How many it stands for.
};

// What one kind of memory's payloads keep from call to call.
struct Workspace {
  void send_status(std::byte* message, Stream stream) const {
    kernels.copy(message, status, sizeof(StatusData), stream);
  }
  void merge_status(const std::byte* message, Stream stream) const {
    kernels.merge(status, reinterpret_cast<const StatusData*>(message), stream);
  }

  Kernels& kernels;
  StatusData* status;  // What the kernels have found. Messages of results carry it along.
  // Room for a sum of each kMostScatteredSources ranks, if terms may be that many and unlike.
  std::span<std::byte> spare;
  std::size_t streaming_bytes;
  std::vector<Source> sources = {};
  std::vector<Contribution> groups = {};
};

// All that the algorithms do to a call's data, chunk by chunk, as work for the kernels. It is a
// view, which costs nothing to make.
class Payload {
 public:
  Payload(const Call& call, Workspace& workspace)
      : call_(call), work_(workspace), kernels_(workspace.kernels), sources_(workspace.sources) {}

  [[nodiscard]] const Call& call() const { return call_; }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes);

  // Input to message, unchanged, with its multipliers. The encoding is `input`.
  void pack(const Chunk& chunk, std::byte* message);
  // The same for a chunk of one piece, but its elements stay where they are. Returns those.
  std::byte* lend(const Chunk& chunk, std::byte* message);

  // Terms on their way to their owner: their sum as `partial` or `coded`, or one `input` unchanged.
  void forward(int owner, const Chunk& chunk, std::span<const Contribution> terms,
               Encoding encoding, std::byte* message);

  // Reduces all terms to the output, as far as this rank keeps it, and to `result` unless that is
  // null, encoded as `output` or on a lossy wire `coded`. A broadcast has one term.
  void reduce(const Chunk& chunk, std::span<const Contribution> terms, std::byte* result);

  // Input to message, if `message` is not null, encoded as `narrower` or on a lossy wire `coded`;
  // and to the output, if asked.
  void share(const Chunk& chunk, std::byte* message, bool to_output);

  // A message of results to the output.
  void unpack(const Chunk& chunk, const std::byte* message, Encoding encoding);
  // For results whose elements go from output to output, so that a message has only the status.
  void send_status(std::byte* message) const { work_.send_status(message, call_.stream); }
  void merge_status(const std::byte* message) const { work_.merge_status(message, call_.stream); }

 private:
  template <class Visit>
  void for_each_sum(const Chunk& chunk, std::span<const Contribution> terms, const Visit& visit);
  [[nodiscard]] Source source_in(const std::byte* elements, const Piece& piece,
                                 Encoding encoding) const;
  [[nodiscard]] Quantized coded_at(std::byte* elements, const Piece& piece) const;
  std::span<const Contribution> few_enough(const Chunk& chunk, std::span<const Contribution> terms);
  void sum_exactly(const Chunk& chunk, std::span<const Contribution> terms, std::byte* message);
  void finish_lossy(const Piece& piece, std::byte* result);
  void finish(const Piece& piece, std::byte* result);
  void convert(const Piece& piece, const Source& source, Sinks sinks);

  const Call& call_;
  Workspace& work_;
  Kernels& kernels_;
  std::vector<Source>& sources_;
};

}  // namespace mpx::detail
