#include "cuda/jobs.hpp"
#include "reduce/cuda/copy.cuh"
#include "reduce/cuda/grid.cuh"

namespace mpx::detail::gpu {
namespace {

// Several of these may share a launch and a status.
MPX_LANE void merge(StatusData* into, const StatusData* from) {
  if (__ldcg(&from->found_inf) != 0) raise_flag(into);
  if (__ldcg(&from->failed) != 0 || __ldcg(&from->epoch) != __ldcg(&into->epoch))
    atomicOr(&into->failed, StatusData::kBroken);
}

// The heartbeat is host memory, so its accesses bypass the caches.
MPX_LANE void tick(const Move& job, StatusData* guard) {
  auto* const heartbeat = reinterpret_cast<Heartbeat*>(job.to);
  const std::uint32_t epoch = __ldcg(&guard->epoch) + (job.next_epoch ? 1 : 0);
  std::uint32_t failed = __ldcg(&guard->failed);
  if (job.listen && __ldcv(&heartbeat->give_up) != 0) failed |= StatusData::kBroken;
  if (job.next_epoch) __stwb(&guard->epoch, epoch);
  if (failed != 0) {
    __stwb(&guard->failed, failed);
    __stwt(&heartbeat->failed, std::uint64_t{failed});
  }
  __stwt(&heartbeat->tag, job.bytes);
  __stwt(&heartbeat->progress, std::uint64_t{epoch} << 32 | job.word);
}

// This is `thread` of `threads` that do the job's bytes from `begin` to `end`.
MPX_LANE void work(const Move& job, StatusData* guard, std::size_t begin, std::size_t end,
                   unsigned thread, unsigned threads) {
  auto* const into = reinterpret_cast<StatusData*>(job.to);
  const auto* const from = reinterpret_cast<const StatusData*>(job.from);
  switch (job.kind) {
    case Move::guarded_copy:
      if (has_failed(guard)) return;
      [[fallthrough]];
    case Move::copy:
      if (job.if_flagged != nullptr && __ldcg(&job.if_flagged->found_inf) == 0) return;
      return copy_bytes<4>(
          {job.from + begin, job.to + begin, job.also_to != nullptr ? job.also_to + begin : nullptr,
           static_cast<unsigned>(end - begin)},
          thread, threads);
    case Move::zero:
      for (std::size_t at = begin + thread; at < end; at += threads)
        __stwb(reinterpret_cast<std::uint8_t*>(job.to) + at, std::uint8_t{0});
      return;
    case Move::store: return __stwb(reinterpret_cast<std::uint32_t*>(job.to), job.word);
    case Move::merge: return merge(into, from);
    case Move::add: return add_status(into, load_status(from));
    case Move::tick: return tick(job, guard);
  }
}

__global__ __launch_bounds__(kThreads) void move_all(const __grid_constant__ Moves moves) {
  static_assert(std::tuple_size_v<decltype(moves.table.jobs)> <= kThreads);
  for (unsigned wave = 1; blockIdx.x == 0 && wave <= moves.waves; ++wave) {
    if (threadIdx.x < moves.table.count) {
      const Move& job = moves.table.jobs[threadIdx.x];
      if (job.wave == wave) work(job, moves.guard, 0, job.bytes, 0, 1);
    }
    __syncthreads();
  }
  for_each_tile(moves.table, [&](const Move& job, std::uint64_t tile) {
    const std::size_t begin = tile * kMoveTile;
    const std::size_t end = job.bytes - begin < kMoveTile ? job.bytes : begin + kMoveTile;
    work(job, moves.guard, begin, end, threadIdx.x, kThreads);
  });
}

}  // namespace

Kernel move_kernel() { return kernel_of(move_all); }

}  // namespace mpx::detail::gpu
