#include <algorithm>
#include <cstring>
#include <filesystem>

#include "cli/flags.hpp"
#include "job/job.hpp"

namespace mpx::bench {
namespace {

// A directory stands for its safetensors files, with rank2 before rank10.
std::vector<std::string> files_in(const std::vector<std::string>& paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code error;
    if (!std::filesystem::is_directory(path, error)) {
      files.push_back(path);
      continue;
    }
    const auto first = std::ssize(files);
    for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
      const std::string name = entry.path().filename();
      if (name.ends_with(".safetensors") && !name.starts_with('.')) files.push_back(entry.path());
    }
    if (error) throw UsageError("cannot list " + path + ": " + error.message());
    if (first == std::ssize(files)) throw UsageError(path + " has no .safetensors file");
    std::sort(files.begin() + first, files.end(), [](const std::string& a, const std::string& b) {
      return strverscmp(a.c_str(), b.c_str()) < 0;
    });
  }
  return files;
}

class ReplayFlags {
 public:
  explicit ReplayFlags(Flags& app) {
    app.add_words("FILE", "Each rank's gradients, in a safetensors file, or a directory of those",
                  settings_.files);
    app.add("-d,--dtype,--datatype", "LIST",
            "The gradients' types, or all [fp32,bf16,fp16,e4m3fn,e5m2]",
            [&](Text text) { settings_.dtypes = parse_list(text, every_float(), parse_float); });
    app.add("--accum,--accum-type", "LIST",
            "The accumulator's types, native, fp8 or all [fp32,native]",
            [&](Text text) { parse_accumulators(accum_ = text, DType::fp32); });
    add_wire_flag(app, wires_, "all");
    app.add("-o,--op", "NAME", "sum or avg [sum]", [&](Text text) {
      settings_.op = parse_op(text);
      if (settings_.op != Op::sum && settings_.op != Op::mean)
        throw std::invalid_argument("use sum or avg");
    });
    app.add("--loss-scale", "X", "Multiplies the gradients, unless their type has 8 bits [1]",
            [&](Text text) { settings_.loss_scale = parse_above(text, 0); });
    add_whole(app, "--worst", "Tensors to name for each setting [3]", settings_.worst, 0,
              1'000'000);
    app.add("--ranks-per-host", "N",
            "The host layout to simulate [MPX_RANKS_PER_HOST, or the real one]", [&](Text text) {
              settings_.comm.ranks_per_host = static_cast<int>(parse_whole(text, 1, 1'000'000));
            });
    add_timeout_flag(app, settings_.comm);
  }

  ReplaySettings finish() {
    settings_.files = files_in(settings_.files);
    if (settings_.files.size() < 2) throw UsageError("replay needs the files of two or more ranks");
    for (const DType dtype : settings_.dtypes) {
      for (const DType accum : parse_accumulators(accum_, dtype)) {
        if (!is_float(accum)) throw UsageError(refusal({dtype, accum, dtype, Op::sum}));
        for (const Wire wire : wires_)
          settings_.cases.push_back({oracle::Collective::allreduce, dtype, accum, wire});
      }
    }
    return settings_;
  }

 private:
  static DType parse_float(Text name) {
    if (!is_float(parse_dtype(name)))
      throw std::invalid_argument("gradients are floats, not " + name);
    return parse_dtype(name);
  }

  ReplaySettings settings_;
  std::string accum_ = "fp32,native";
  std::vector<Wire> wires_{all_wires().begin(), all_wires().end()};
};

}  // namespace

Finisher add_replay_flags(Flags& app, int /*ranks*/) {
  return [flags = std::make_shared<ReplayFlags>(app)] { return flags->finish(); };
}

}  // namespace mpx::bench
