// A rank's part in any collective, as the body of one kernel.
//
// In each round, a block has one piece of each owner's. A piece goes through up to three stages,
// with an exchange between each two:
//
//   1. scatter   each rank pushes its input to the owner's slots
//   2. sum       the owner sums those in rank order, and pushes the result to its peers' slots
//   3. gather    each rank copies the results to its output
//
// A two-shot allreduce has all three. In a one-shot every rank owns every piece, so it stops after
// the sum, as a reduce_scatter does. An allgather starts there, from the owner's input. In a
// broadcast only the root scatters, and a barrier has no pieces.
//
// A step runs the three stages on three rounds. Data is only ever pushed, so no load crosses a
// link, and no peer sees a user's buffer.
#pragma once

#include "peer/cuda/owner.cuh"
#include "peer/cuda/signals.cuh"
#include "reduce/cuda/copy.cuh"

namespace mpx::detail::gpu {

class PeerBlock {
 public:
  MPX_LANE explicit PeerBlock(const PeerLaunch& launch)
      : launch_(launch),
        signals_(launch),
        group_size_(kThreads / kWarp / launch.shape.ranks * kWarp),
        partner_(threadIdx.x / group_size_) {}

  MPX_LANE void run() {
    const bool healthy = __syncthreads_or(has_failed(launch_.guard)) == 0 && run_steps();
    healthy ? signals_.finish() : signals_.fail();
    report();
  }

 private:
  struct Piece {
    const PeerJob* job = nullptr;  // Null if the owner has no piece in this round.
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    unsigned count = 0;
  };

  MPX_LANE bool run_steps() {
    const unsigned rounds = (launch_.most_pieces + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    const unsigned lag = launch_.scatterer != PeerLaunch::kNobody ? 1 : 0;
    // The last exchange brings the last results, or in a reduce_scatter only their flag.
    const unsigned exchanges = rounds == 0 ? 1 : rounds + (launch_.one_shot ? 0 : lag);
    const bool scatters =
        launch_.scatterer == PeerLaunch::kAll || launch_.scatterer == launch_.rank;
    for (unsigned step = 0;; ++step) {
      if (scatters && step < rounds) scatter(step);
      if (step >= lag && step - lag < rounds) sum(step - lag);
      if (launch_.gathers && step > lag) gather(step - lag - 1);
      if (step == exchanges) return true;
      if (!signals_.exchange(findings_.flagged)) return false;
    }
  }

  MPX_LANE void scatter(unsigned round) const {
    const Piece piece = piece_of(partner_, round);
    if (piece.job == nullptr) return;
    std::byte* const to = launch_.regions[partner_] + slot_to_write(PeerShape::inputs);
    copy(to, piece.input, piece.count * piece.job->in_width);
    if (threadIdx.x % group_size_ == 0)
      __stcg(reinterpret_cast<float*>(to - PeerShape::kSlotHeader), weight_of(input_of(piece)));
  }

  MPX_LANE void sum(unsigned round) {
    const Piece piece = piece_of(launch_.rank, round);
    if (piece.job == nullptr) return;
    const PeerJob& job = *piece.job;
    const bool reduces = launch_.scatterer == PeerLaunch::kAll;
    SourceRun terms = input_of(piece);
    if (launch_.scatterer != PeerLaunch::kNobody) {
      terms.data = slot_to_read(PeerShape::inputs, reduces ? 0 : launch_.scatterer);
      terms.weight_at = reinterpret_cast<const float*>(terms.data - PeerShape::kSlotHeader);
      terms.stride = launch_.shape.slot_stride();
      terms.count = reduces ? launch_.shape.ranks : 1;
    }
    const Sum sum = {
        .count = piece.count,
        .factor = launch_.factor_at != nullptr ? __ldca(launch_.factor_at) : launch_.factor,
        .runs = 1,
        .op = launch_.op,
        .accum = job.accum,
        .out = job.out,
        .out_width = static_cast<std::uint8_t>(job.out_width),
        .sum_squares = job.in_norm != 0,
        .may_copy = !reduces && job.in == job.out,
        .check_inf = launch_.check_inf && !is_whole(job.out)};
    const Readers readers = {launch_, piece.output, slot_to_write(PeerShape::results)};
    if (!sum.may_copy || sum.check_inf || weight_of(terms) != 1) {
      sum_piece(terms, sum, readers, findings_);
    } else if (launch_.gathers ? partner_ < launch_.shape.ranks : partner_ == launch_.rank) {
      if (readers.of(partner_) != terms.data)
        copy(readers.of(partner_), terms.data, piece.count * job.out_width);
    }
  }

  MPX_LANE void gather(unsigned round) const {
    const Piece piece = piece_of(partner_, round);
    if (piece.job == nullptr || partner_ == launch_.rank) return;
    copy(piece.output, slot_to_read(PeerShape::results, partner_),
         piece.count * piece.job->out_width);
  }

  // The block that finishes last speaks for the grid.
  MPX_LANE void report() const {
    PeerControl* const control = control_of(launch_, launch_.rank);
    if (findings_.flagged) raise_flag(&control->found);
    if (!sum_in_grid(findings_.squares, &control->partials, &control->found.sum_of_squares)) return;
    StatusData status = load_status(&control->found);
    status.failed = __ldcg(&launch_.guard->failed);
    if (status.failed != 0) __stwt(&launch_.heartbeat->failed, std::uint64_t{status.failed});
    if (launch_.report.result == nullptr) return;
    store_status(launch_.report.result, status);
    if (launch_.report.total != nullptr) add_status(launch_.report.total, status);
    store_status(&control->found, {});
  }

  [[nodiscard]] MPX_LANE Piece piece_of(unsigned owner, unsigned round) const {
    if (owner >= launch_.shape.ranks) return {};
    const unsigned number =
        launch_.firsts[owner] + (round * gridDim.x + blockIdx.x) * launch_.stride;
    if (number >= launch_.ends[owner]) return {};
    const unsigned index =
        first_above(number, launch_.job_count, [&](unsigned job) { return launch_.jobs[job].end; });
    const PeerJob& job = launch_.jobs[index];
    const std::size_t count = job.count;
    const std::size_t first = std::size_t{number - (index == 0 ? 0 : launch_.jobs[index - 1].end)} *
                              launch_.piece_elements;
    return {&job, job.input + (first + (launch_.sliced_input ? owner * count : 0)) * job.in_width,
            job.output + (first + (launch_.sliced_output ? owner * count : 0)) * job.out_width,
            count - first < launch_.piece_elements ? static_cast<unsigned>(count - first)
                                                   : launch_.piece_elements};
  }

  static MPX_LANE SourceRun input_of(const Piece& piece) {
    const PeerJob& job = *piece.job;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* const address = reinterpret_cast<const float*>(job.weight);
    return {.data = piece.input,
            .weight_at = job.weight_is_address != 0 ? address : nullptr,
            .weight = as_floats(static_cast<Bits>(job.weight)),
            .dtype = job.in,
            .width = static_cast<std::uint8_t>(job.in_width)};
  }

  // Its place in the region of any rank.
  [[nodiscard]] MPX_LANE std::size_t slot_to_write(PeerShape::Row row) const {
    return launch_.shape.slot(signals_.write_parity(), row, blockIdx.x, launch_.rank);
  }
  [[nodiscard]] MPX_LANE const std::byte* slot_to_read(PeerShape::Row row, unsigned sender) const {
    return launch_.regions[launch_.rank] +
           launch_.shape.slot(signals_.read_parity(), row, blockIdx.x, sender);
  }

  MPX_LANE void copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
    copy_bytes<8>({from, to, nullptr, static_cast<unsigned>(bytes)}, threadIdx.x % group_size_,
                  group_size_);
  }

  const PeerLaunch& launch_;
  Signals signals_;
  // In a copy, each rank has a group of warps, so that all links are busy at once.
  unsigned group_size_;
  unsigned partner_;  // The rank of this thread's group, if there is such a rank.
  Findings findings_;
};

}  // namespace mpx::detail::gpu
