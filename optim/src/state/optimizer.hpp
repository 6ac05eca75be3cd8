#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "comm/agreement.hpp"
#include "kernels/update.hpp"
#include "mpx/adamw.hpp"
#include "reduce/runtime/errors.hpp"
#include "reduce/runtime/mirrored.hpp"
#include "reduce/runtime/random.hpp"
#include "state/part_call.hpp"
#include "state/shard.hpp"

namespace mpx::detail {

// All that an optimizer keeps between steps.
struct Optimizer {
  // Collective. take_first_ranks_weights() must follow.
  Optimizer(const Communicator& communicator, std::vector<Parameter> list,
            const AdamWOptions& initial);

  [[nodiscard]] std::vector<Part> parts_in(Runs runs) const;

  // These throw an Error on this rank.
  void check_index(std::size_t parameter) const;
  void check_whole() const;
  [[nodiscard]] std::size_t index_of(std::string_view name) const;

  // Runs `action`, which leaves the state whole unless it throws.
  template <class Action>
  void rewrite(const Action& action) {
    try {
      action();
    } catch (const std::exception&) {
      damage = current_error();
      throw;
    }
    damage.reset();
  }

  void set_options(const AdamWOptions& changed);

  [[nodiscard]] Kernels& kernels() const { return kernels_on(device); }

  // These are collective.
  Result gather_weights(const std::function<bool(std::size_t parameter)>& wanted, Stream stream,
                        Status* status = nullptr);
  void compare_weights(const Agreement& agreement, Stream stream) const;
  // It also waits for the device, before and after.
  void take_first_ranks_weights();

  [[nodiscard]] AdamWMemory memory() const;

  Communicator comm;
  std::uint64_t id = 0;  // The same on all its ranks, and differs between optimizers.
  Device device;         // Of the parameters.
  std::unique_ptr<Updater> updater;
  std::vector<Parameter> parameters;
  std::vector<std::size_t> by_name;  // Their indices, sorted.
  AdamWOptions options;
  Mirrored<std::int64_t> steps;  // By parameter.
  Shard shard;
  PartCall call;
  // Hashes of the state that the trainer has set since the last step, by parameter and kind.
  std::map<std::pair<std::size_t, int>, std::uint64_t> edits;
  Fault damage;  // Why the state is not whole, after a load or a step that failed half way.
};

struct OptimizerAccess {
  // It waits for what is being reduced in the background.
  static Optimizer& optimizer(const ShardedAdamW& adam);
};

}  // namespace mpx::detail
