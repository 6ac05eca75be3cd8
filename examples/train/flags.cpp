#include "flags.hpp"

#include <charconv>
#include <functional>
#include <map>
#include <stdexcept>

namespace train {
namespace {

template <class Number>
Number number(const std::string& text, int least) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() &&
      value >= static_cast<Number>(least))
    return value;
  throw std::invalid_argument("'" + text + "' is not a " +
                              (std::is_integral_v<Number> ? "whole " : "") + "number from " +
                              std::to_string(least) + " up");
}

}  // namespace

const char* usage() {
  return R"(Trains a character-level language model on all the ranks of mpirun.

Usage: train [FLAGS] [TEXT...]

  TEXT               Files, or folders of files [/usr/share/common-licenses]
  --policy NAME      fp32, fp16, bf16, mixed_fp16, mixed_bf16, fp8, or O0 to O3 [mixed_bf16]
  --state NAME       The optimizer's: adaptive8, fp32, bf16, fp16, fp8, hif8 or mxfp8 [fp8]
  --master NAME      What it keeps of bf16 weights: fp32 or remainder [fp32]
  --grad-shard NAME  The type of its reduced gradients: fp32 or bf16 [fp32]
  --wire NAME        The gradients': exact, bf16, fp16, mxfp8, fp8 or int8 [exact]
  --error-feedback   Carry what the wire rounds away into the next step
  --steps N          The length of the schedule [3000]
  --stop-at N        Stop after this step, before the schedule's end
  --batch N          Samples per step, over all ranks [128]
  --micro-batches N  Cut the batch into N, which gives the same bits on 1, 2, 4 ... N ranks
  --lr X             The highest learning rate [0.005]
  --init-scale X     The loss scale of a new run, under the fp16 policies [65536]
  --seed N           Of the weights, the samples and the rounding [1]
  --checkpoint DIR   Resume from it if it has a checkpoint, on any number of ranks, and save to it
  --every N          Steps between reports, and between saves [250]
)";
}

Flags parse_flags(int argc, const char* const* argv) {
  Flags flags;
  using Value = const std::string&;
  const std::map<std::string, std::function<void(Value)>> readers = {
      {"--policy", [&](Value value) { flags.policy = mpx::parse_policy(value); }},
      {"--state", [&](Value value) { flags.state = mpx::parse_state_format(value); }},
      {"--master", [&](Value value) { flags.master = mpx::parse_master_format(value); }},
      {"--grad-shard", [&](Value value) { flags.grad_shard = mpx::parse_dtype(value); }},
      {"--micro-batches", [&](Value value) { flags.micro_batches = number<int>(value, 1); }},
      {"--wire", [&](Value value) { flags.wire = mpx::parse_wire(value); }},
      {"--steps", [&](Value value) { flags.steps = number<int>(value, 1); }},
      {"--stop-at", [&](Value value) { flags.stop_at = number<int>(value, 0); }},
      {"--batch", [&](Value value) { flags.batch = number<int>(value, 1); }},
      {"--lr", [&](Value value) { flags.lr = number<double>(value, 0); }},
      {"--init-scale", [&](Value value) { flags.init_scale = number<double>(value, 1); }},
      {"--seed", [&](Value value) { flags.seed = number<std::uint64_t>(value, 0); }},
      {"--checkpoint", [&](Value value) { flags.checkpoint = value; }},
      {"--every", [&](Value value) { flags.every = number<int>(value, 1); }},
  };
  for (int i = 1; i < argc; ++i) {
    const std::string word = argv[i];
    const std::string name = word.substr(0, word.find('='));
    if (word == "-h" || word == "--help") {
      flags.help = true;
    } else if (word == "--error-feedback") {
      flags.error_feedback = true;
    } else if (!word.starts_with("-")) {
      flags.texts.push_back(word);
    } else if (!readers.contains(name)) {
      throw std::invalid_argument("there is no flag " + name + " (see --help)");
    } else {
      const std::string value = name != word   ? word.substr(name.size() + 1)
                                : i + 1 < argc ? argv[++i]
                                               : "";
      try {
        if (value.empty()) throw std::invalid_argument("it needs a value");
        readers.at(name)(value);
      } catch (const std::exception& error) {
        throw std::invalid_argument(name + ": " + error.what());
      }
    }
  }
  if (flags.error_feedback && flags.wire == mpx::Wire::exact)
    throw std::invalid_argument("--error-feedback needs a lossy --wire");
  if (flags.micro_batches > flags.batch)
    throw std::invalid_argument("--micro-batches is more than --batch");
  if (flags.texts.empty()) flags.texts = {"/usr/share/common-licenses"};
  return flags;
}

}  // namespace train
