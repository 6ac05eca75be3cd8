#pragma once

#include <cstdint>
#include <vector>

#include "flags.hpp"
#include "model.hpp"
#include "mpx/mpx.hpp"
#include "text.hpp"

namespace train {

// The model, its weights and gradients in the policy's types, and mpx. Every call is collective.
class Trainer {
 public:
  Trainer(const mpx::Communicator& comm, const Flags& flags, const Text& text);

  void run();

 private:
  // Elements of any dtype.
  struct Storage {
    Storage(std::size_t elements, mpx::DType type)
        : words(elements * mpx::size_of(type) / 4 + 1), count(elements), dtype(type) {}
    mpx::Buffer buffer() { return {words.data(), count, dtype}; }

    std::vector<std::uint32_t> words;
    std::size_t count;
    mpx::DType dtype;
  };

  std::vector<mpx::Parameter> make_parameters();
  mpx::ConstBuffer narrow(const std::string& name, mpx::TensorRole role, Matrix& values,
                          const mpx::Buffer& output);
  void widen_weights();
  double backward(int piece, int pieces);
  double train_step();
  double held_out_loss();
  double mean_over_ranks(double sum, std::size_t count);
  std::vector<mpx::NamedBuffer> own_state(bool with_feedback);
  void save();
  void resume();
  void report(double loss);

  mpx::Communicator comm_;
  const Flags& flags_;
  const Text& text_;
  Model model_;
  std::vector<Storage> weights_;
  std::vector<Storage> gradients_;
  mpx::LossScaler scaler_;
  mpx::ShardedAdamW adam_;
  mpx::ErrorFeedback feedback_;
  std::int32_t step_ = 0;
  float grad_norm_ = 0;
};

}  // namespace train
