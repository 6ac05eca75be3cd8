#pragma once

#include <memory>
#include <span>

#include "kernels/decision.hpp"
#include "state/shard.hpp"

namespace mpx::detail {

// The optimizer's own kernels, for one kind of memory. As with Kernels, work may be held back until
// flush(), and what is between two flushes is on one stream and of different parts. The caller
// holds a StandardFloatMode.
class Updater {
 public:
  virtual ~Updater() = default;

  // One AdamW step on a part, in one pass over its memory. It refreshes the master first, and
  // rounds the weights from it last.
  virtual void update(const Holding& part, const Coefficients& coefficients, Stream stream) = 0;

  // Where a narrow weight is not its master's rounded value, a whole master becomes the weight.
  virtual void refresh_master(const Holding& part, Stream stream) = 0;

  // Adds the magnitudes, or their squares, of a part's gradients to `sum`.
  virtual void add_powers(const Holding& part, bool squares, ExactSum* sum, Stream stream) = 0;

  virtual void flush() = 0;
};

// The additional kernels of a step that the GPU decides.
class DeviceUpdater : public Updater {
 public:
  // These two are on their stream when they return.
  virtual void open(const Opening& opening, Stream stream) = 0;
  virtual void decide(const Decision& decision, std::span<const SteppedParameter> parameters,
                      Stream stream) = 0;
  // As update(), if that decision was to apply the step.
  virtual void update_as_decided(const Holding& held, const Part& part, const Decision& decision,
                                 Stream stream) = 0;
};

std::unique_ptr<Updater> make_host_updater();
std::unique_ptr<DeviceUpdater> make_device_updater(int device);

inline std::unique_ptr<Updater> make_updater(const Device& device) {
  return device == Device::cpu() ? make_host_updater() : make_device_updater(device.index);
}

}  // namespace mpx::detail
