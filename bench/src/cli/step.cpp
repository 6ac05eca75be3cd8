#include "cli/flags.hpp"
#include "job/job.hpp"

namespace mpx::bench {
namespace {

class StepFlags {
 public:
  explicit StepFlags(Flags& app) {
    app.add("--model", "LIST", "flat, split (the same as many tensors), gpt2 or all [all]",
            [&](Text text) {
              names_ = parse_list(text, names_, [](Text name) {
                for (const char* known : {"flat", "split", "gpt2"}) {
                  if (is_word(name, known)) return std::string(known);
                }
                throw std::invalid_argument("unknown model '" + name +
                                            "'; use one of: flat, split, gpt2");
              });
            });
    app.add("--parameters", "SIZE", "In flat and split, in powers of 1024 [16M]", [&](Text text) {
      parameters_ = parse_size(text);
      if (parameters_ == 0) throw std::invalid_argument("there must be at least one");
    });
    add_whole(app, "--tensors", "In split [2000]", tensors_, 1, 1'000'000);
    app.add("-d,--dtype,--datatype", "NAME", "Of weights and gradients: bf16, fp16 or fp32 [bf16]",
            [&](Text text) {
              settings_.dtype = parse_dtype(text);
              if (!is_float(settings_.dtype) || size_of(settings_.dtype) == 1)
                throw std::invalid_argument("weights are bf16, fp16 or fp32");
            });
    app.add("--state", "NAME", "adaptive8, fp32, bf16, fp16, fp8, hif8 or mxfp8 [fp8]",
            [&](Text text) { settings_.state = parse_state_format(text); });
    app.add("--checkpoint", "DIR", "Also save and load, in a temporary folder inside DIR",
            [&](Text text) {
              if (text.empty()) throw std::invalid_argument("the directory's name is empty");
              settings_.checkpoint = text;
            });
    add_schedule_flags(app, settings_.schedule);
    add_algorithm_flag(app, settings_.comm);
    add_device_flag(app, settings_.comm);
    add_timeout_flag(app, settings_.comm);
  }

  StepSettings finish() {
    for (const Shapes& model :
         {flat_model(parameters_), split_model(parameters_, tensors_), gpt2_model()}) {
      if (std::count(names_.begin(), names_.end(), model.name) != 0)
        settings_.models.push_back(model);
    }
    return settings_;
  }

 private:
  StepSettings settings_;
  std::vector<std::string> names_ = {"flat", "split", "gpt2"};
  std::size_t parameters_ = std::size_t{16} << 20;
  int tensors_ = 2000;
};

}  // namespace

Finisher add_step_flags(Flags& app, int /*ranks*/) {
  return [flags = std::make_shared<StepFlags>(app)] { return flags->finish(); };
}

}  // namespace mpx::bench
