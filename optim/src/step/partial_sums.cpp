#include "step/partial_sums.hpp"

#include <bit>
#include <utility>

#include "reduce/arguments.hpp"

namespace mpx::detail {

void PartialSums::push(std::vector<bool> reduced, StatusData* status, Stream stream) {
  const std::size_t needed =
      optimizer_.shard.memory().gradients / width(optimizer_.options.grad_shard) * sizeof(float);
  if (std::exchange(level_bytes_, needed) != needed) levels_.clear();  // The shard is another.
  const std::size_t level = std::countr_one(count_);
  if (level == levels_.size())
    levels_.push_back({needed != 0 ? optimizer_.kernels().allocate(needed) : nullptr, {}});
  add_up((std::size_t{1} << level) - 1, reduced, &levels_[level], {.sources = {}, .status = status},
         stream);
  levels_[level].reduced = std::move(reduced);
  ++count_;
}

std::vector<bool> PartialSums::fold(std::vector<bool> reduced, Multiplier factor,
                                    StatusData* status, Stream stream) {
  if (count_ == 0 && is_one(factor)) return reduced;
  add_up(count_, reduced, nullptr,
         {.sources = {},
          .factor = factor.value(),
          .factor_at = factor.pointer(),
          .out = optimizer_.options.grad_shard,
          .status = status},
         stream);
  return reduced;
}

void PartialSums::add_up(std::size_t levels, std::vector<bool>& reduced, const Level* into,
                         Reduction job, Stream stream) const {
  const Shard& shard = optimizer_.shard;
  std::vector<const Level*> earlier;
  std::vector<Source> sources;
  for (std::size_t index = 0; index < reduced.size(); ++index) {
    earlier.clear();
    for (std::size_t k = std::bit_width(levels); k-- > 0;) {
      if ((levels >> k & 1) != 0 && levels_[k].reduced[index]) earlier.push_back(&levels_[k]);
    }
    for (const Part& part : shard.parts_of(index)) {
      const Holding* const held = shard.holding(part);
      if (held == nullptr) continue;
      const auto in = [&](const Level* level) {
        return level->sums.get() + shard.offset_of(*held) * sizeof(float);
      };
      sources.clear();
      for (const Level* const level : earlier) sources.push_back({in(level)});
      if (reduced[index]) sources.push_back({held->gradient, held->gradient_type});
      // With these levels they are added from the last to the first.
      for (std::size_t i = 0; i + 2 < sources.size(); ++i)
        sources[i].level = static_cast<int>(sources.size() - 2 - i);
      job.sources = sources;
      job.sinks = {into != nullptr ? in(into) : held->gradient};
      job.count = part.count;
      if (!sources.empty()) optimizer_.kernels().reduce(job, stream);
    }
    reduced[index] = reduced[index] || !earlier.empty();
  }
}

}  // namespace mpx::detail
