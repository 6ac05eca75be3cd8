#include "cuda/jobs.hpp"
#include "reduce/cuda/grid.cuh"

namespace mpx::detail::gpu {
namespace {

constexpr unsigned kInFlight = 4;

// Copies the whole units in the bytes from `begin` to `end`, and returns where they end.
template <class Unit>
MPX_LANE std::size_t copy_units(const Move& job, std::size_t begin, std::size_t end) {
  const auto units = static_cast<unsigned>((end - begin) / sizeof(Unit));
  const auto* const from = reinterpret_cast<const Unit*>(job.from + begin);
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < units; first += kInFlight * kThreads) {
    std::array<Unit, kInFlight> held = {};
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < units) held[i] = __ldcs(from + first + i * kThreads);
    }
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      const unsigned at = first + i * kThreads;
      if (at >= units) break;
      __stcs(reinterpret_cast<Unit*>(job.to + begin) + at, held[i]);
      if (job.also_to != nullptr)
        __stcs(reinterpret_cast<Unit*>(job.also_to + begin) + at, held[i]);
    }
  }
  return begin + units * sizeof(Unit);
}

MPX_LANE void copy_tile(const Move& job, std::size_t begin, std::size_t end) {
  const std::uintptr_t all = reinterpret_cast<std::uintptr_t>(job.from) |
                             reinterpret_cast<std::uintptr_t>(job.to) |
                             reinterpret_cast<std::uintptr_t>(job.also_to);
  if (all % 16 == 0) {
    begin = copy_units<uint4>(job, begin, end);
  } else if (all % 4 == 0) {
    begin = copy_units<std::uint32_t>(job, begin, end);
  } else if (all % 2 == 0) {
    begin = copy_units<std::uint16_t>(job, begin, end);
  }
  if (begin != end) copy_units<std::uint8_t>(job, begin, end);
}

// Several of these may share a launch and a status, so they only ever store ones.
MPX_LANE void merge(StatusData* into, const StatusData* from) {
  if (__ldcg(&from->found_inf) != 0) raise_flag(into);
  if (__ldcg(&from->failed) != 0 || __ldcg(&from->epoch) != __ldcg(&into->epoch))
    __stwb(&into->failed, 1U);
}

MPX_LANE void add(StatusData* into, const StatusData* from) {
  if (__ldcg(&from->found_inf) != 0) raise_flag(into);
  if (__ldcg(&from->failed) != 0) __stwb(&into->failed, 1U);
  __stwb(&into->sum_of_squares, __ldcg(&into->sum_of_squares) + __ldcg(&from->sum_of_squares));
}

// The heartbeat is host memory, so its accesses bypass the caches.
MPX_LANE void tick(const Move& job, StatusData* guard) {
  auto* const heartbeat = reinterpret_cast<Heartbeat*>(job.to);
  const std::uint32_t epoch = __ldcg(&guard->epoch) + (job.next_epoch ? 1 : 0);
  const bool failed =
      __ldcg(&guard->failed) != 0 || (job.listen && __ldcv(&heartbeat->give_up) != 0);
  if (job.next_epoch) __stwb(&guard->epoch, epoch);
  if (failed) {
    __stwb(&guard->failed, 1U);
    __stwt(&heartbeat->failed, std::uint64_t{1});
  }
  __stwt(&heartbeat->tag, job.bytes);
  __stwt(&heartbeat->progress, std::uint64_t{epoch} << 32 | job.word);
}

__global__ __launch_bounds__(kThreads) void move_all(const __grid_constant__ Moves moves) {
  for_each_tile(moves.table, [&](const Move& job, std::uint64_t tile) {
    const std::size_t begin = tile * kMoveTile;
    const std::size_t end = job.bytes - begin < kMoveTile ? job.bytes : begin + kMoveTile;
    auto* const into = reinterpret_cast<StatusData*>(job.to);
    const auto* const from = reinterpret_cast<const StatusData*>(job.from);
    if (job.kind == Move::copy || job.kind == Move::guarded_copy) {
      if (job.if_flagged != nullptr && __ldcg(&job.if_flagged->found_inf) == 0) return;
      if (job.kind == Move::copy || !has_failed(moves.guard)) copy_tile(job, begin, end);
    } else if (job.kind == Move::zero) {
      for (std::size_t at = begin + threadIdx.x; at < end; at += kThreads) {
        __stwb(reinterpret_cast<std::uint8_t*>(job.to) + at, std::uint8_t{0});
      }
    } else if (threadIdx.x == 0) {
      if (job.kind == Move::store) __stwb(reinterpret_cast<std::uint32_t*>(job.to), job.word);
      if (job.kind == Move::merge) merge(into, from);
      if (job.kind == Move::add) add(into, from);
      if (job.kind == Move::tick) tick(job, moves.guard);
    }
  });
}

}  // namespace

Kernel move_kernel() { return kernel_of(move_all); }

}  // namespace mpx::detail::gpu
