#pragma once

#include <span>
#include <vector>

#include "parcel.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// All that the algorithms do to a call's data, chunk by chunk, as work for the kernels. What the
// kernels find accumulates in one status. Parcels of results carry it to the other ranks.
class Payload {
 public:
  Payload(const Call& call, Kernels& kernels, StatusData* status, std::size_t streaming_bytes)
      : call_(call), kernels_(kernels), status_(status), streaming_bytes_(streaming_bytes) {}

  [[nodiscard]] const Call& call() const { return call_; }

  void send_status(std::byte* parcel);
  void merge_status(const std::byte* parcel);

  void copy(std::byte* to, const std::byte* from, std::size_t bytes);

  // Input to parcel, unchanged, with its multipliers. The form is `in`.
  void pack(const Chunk& chunk, std::byte* parcel);

  // Reduces every rank's packed parcel to the output, as far as this rank keeps it, and to
  // `result`, in the form `out`, unless that is null. This rank's parcel is not read. In a
  // broadcast, only the root's is.
  void reduce(const Chunk& chunk, std::span<const std::byte* const> parcels, std::byte* result);

  // Input to parcel, in the form `narrower`, if `parcel` is not null; and to the output, if asked.
  void share(const Chunk& chunk, std::byte* parcel, bool to_output);

  // A parcel of results to the output.
  void unpack(const Chunk& chunk, const std::byte* parcel, Form form);

  // The steps of a reduction whose parcels hold partial results, in the form `partial`.
  void begin_partial(const Chunk& chunk, std::byte* parcel);
  void add_partials(const Chunk& chunk, const std::byte* left, const std::byte* right,
                    std::byte* sum);
  void finish_partial(const Chunk& chunk, const std::byte* parcel);

 private:
  void finish(const Piece& piece, std::byte* result);
  void round_partial(const Piece& piece, std::span<const Source> sources, std::byte* to);
  void convert(const Piece& piece, const Source& source, Sinks sinks);

  const Call& call_;
  Kernels& kernels_;
  StatusData* status_;
  std::size_t streaming_bytes_;
  std::vector<Source> sources_;
};

}  // namespace mpx::detail
