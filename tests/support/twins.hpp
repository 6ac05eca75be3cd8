// One training twice over: with step(), and with queue_step(), which must give the same bits.
#pragma once

#include <gmock/gmock.h>

#include <cmath>

#include "support/net.hpp"

namespace mpx::test {

inline const float* address_of(Elements& one) {
  return static_cast<const float*>(one.buffer().data);
}

struct Trainee {
  Trainee(const Communicator& comm, const Communicator& scaling, const AdamWOptions& options,
          const std::vector<std::size_t>& counts)
      : net(counts, DType::bf16, DType::fp32),
        scaler(scaling,
               {.init_scale = 24, .growth_factor = 1.5, .growth_interval = 2, .min_scale = 10}),
        adam(comm, parameters(options, scaler.scale_on(comm.device())), options) {
    if (options.wire != Wire::exact) adam.set_error_feedback(feedback);
  }

  // The gradients carry the scale as it is when they are read. Parameter i is in group i, if any.
  std::vector<Parameter> parameters(const AdamWOptions& options, const float* scale) {
    net.randomize_weights();
    std::vector<Parameter> list = net.parameters();
    for (std::size_t i = 0; i < list.size(); ++i) {
      list[i].gradient.multiplier = scale;
      if (options.groups.contains(std::to_string(i))) list[i].group = std::to_string(i);
      list[i].in_norm = list[i].group != "2";
    }
    return list;
  }

  // Steps 2, 3, 4 and 7 overflow on one rank, and the third of those is at the floor.
  void fill(int step, int rank) {
    net.randomize_gradients(100 * step + rank);
    if (rank == 0 && ((step >= 2 && step <= 4) || step == 7)) net.gradients[0].set(1, 0x7F800000);
  }

  Net net;
  LossScaler scaler;
  ShardedAdamW adam;
  ErrorFeedback feedback;
};

class Twins {
 public:
  static constexpr int kSteps = 9;

  Twins(const Communicator& comm, const Communicator& scaling, const AdamWOptions& options,
        const std::vector<std::size_t>& counts = {3000, 0, 130, 1500})
      : queued(comm, scaling, options, counts),
        plain_(comm, scaling, options, counts),
        rank_(scaling.rank()),
        lr_(options.lr) {}

  // Takes the plain step, sets the other's gradients and factor, and compares what take() gives.
  void step(int step, const std::function<StepResult()>& take) {
    const float factor = 1 / static_cast<float>(step + 2);
    plain_.adam.set_lr(lr_ * factor);
    plain_.fill(step, rank_);
    const StepResult expected = plain_.adam.step(plain_.scaler);
    EXPECT_EQ(expected.applied(), step < 2 || (step > 4 && step != 7));
    EXPECT_EQ(expected.at_floor(), step == 4);

    lr_factor.assign({factor});
    queued.fill(step, rank_);
    const StepResult result = take();
    EXPECT_EQ(result.applied(), expected.applied()) << "step " << step;
    EXPECT_EQ(result.at_floor(), expected.at_floor()) << "step " << step;
    EXPECT_THAT(result.grad_norm(), testing::NanSensitiveFloatNear(expected.grad_norm(), 0));
  }

  void expect_alike() const {
    EXPECT_EQ(fingerprint(queued.adam), fingerprint(plain_.adam));
    EXPECT_EQ(queued.scaler.save_state(), plain_.scaler.save_state());
    EXPECT_EQ(bytes_of(queued.feedback.state()), bytes_of(plain_.feedback.state()));
  }

  Trainee queued;
  Elements lr_factor{DType::fp32, 1};

 private:
  Trainee plain_;
  int rank_;
  double lr_;
};

}  // namespace mpx::test
