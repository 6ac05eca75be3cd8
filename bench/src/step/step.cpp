#include "step/step.hpp"

#include <algorithm>
#include <array>
#include <deque>

#include "job/report.hpp"
#include "job/timing.hpp"
#include "step/model.hpp"

namespace mpx::bench {
namespace {

// Quantized moments and the baseline's rounded sums give a few percent. A wrong update gives
// about 1.
constexpr double kLargestDistance = 0.25;

constexpr std::size_t kContenders = Model::kNames.size();

using Samples = std::vector<double>;
using Phase = std::chrono::duration<double> StepTimes::*;
constexpr std::array<std::pair<const char*, Phase>, 4> kPhases = {{{"reduce", &StepTimes::reduce},
                                                                   {"agree", &StepTimes::agree},
                                                                   {"update", &StepTimes::update},
                                                                   {"gather", &StepTimes::gather}}};

class StepBench {
 public:
  StepBench(Job& job, const StepSettings& settings)
      : job_(job), settings_(settings), report_(job, "step"), comm_(job.connect(settings.comm)) {}

  bool run() {
    // Neighbours of one size race together, so that their times can be compared.
    std::vector<std::span<const Shapes>> heats;
    for (auto first = settings_.models.begin(); first != settings_.models.end();) {
      const auto end = std::find_if(first, settings_.models.end(), [&](const Shapes& m) {
        return m.parameters() != first->parameters();
      });
      heats.emplace_back(first, end);
      // Four arrays of the model's type, the baseline's three of fp32, and mpx's shard.
      const double bytes =
          4.0 * static_cast<double>(size_of(settings_.dtype)) + 12 + 16.0 / job_.size();
      require_memory(job_, comm_, "model " + first->name,
                     bytes * static_cast<double>(first->parameters() * heats.back().size()));
      first = end;
    }
    report_.introduce(comm_, {});
    report_.json()["dtype"] = to_string(settings_.dtype);
    report_.json()["state"] = to_string(settings_.state);
    report_.print(
        "# Weights and gradients in %s, state in %s. Times are medians in milliseconds, and a "
        "ratio is the\n"
        "# median of a time over mpx's. The baseline is one %s allreduce and fp32 AdamW on every "
        "rank.\n"
        "# `bucketed` is the same with an allreduce for each %s.\n#\n"
        "# %-6s %7s %11s  %-9s %9s %9s %9s %9s %9s %7s\n",
        std::string(to_string(settings_.dtype)).c_str(),
        std::string(to_string(settings_.state)).c_str(), job_.gpu() != nullptr ? "NCCL" : "MPI",
        job_.gpu() != nullptr ? "25 MiB" : "MiB", "model", "tensors", "parameters", "contender",
        "reduce", "agree", "update", "gather", "step", "ratio");
    for (const std::span<const Shapes> heat : heats) run_heat(heat);
    print_memory();
    const bool right = print_summary();
    report_.json()["models"] = results_;
    report_.json()["ok"] = right;
    report_.finish();
    return right;
  }

 private:
  void run_heat(std::span<const Shapes> shapes) {
    std::deque<Model> models;
    std::vector<std::function<double()>> contenders;
    for (const Shapes& model : shapes) {
      Model* trained = &models.emplace_back(job_, comm_, model, settings_);
      for (std::size_t kind = 0; kind < kContenders; ++kind) {
        contenders.emplace_back(
            [=] { return trained->sample(static_cast<Model::Contender>(kind)); });
      }
    }
    const std::vector<Samples> times = race(job_, contenders, settings_.schedule);
    for (std::size_t i = 0; i < models.size(); ++i) {
      Model& trained = models[i];
      const Samples& own = times[kContenders * i];
      Json result = {{"model", shapes[i].name},
                     {"tensors", shapes[i].counts.size()},
                     {"parameters", shapes[i].parameters()}};
      for (std::size_t kind = 0; kind < kContenders; ++kind) {
        result[Model::kNames[kind]] =
            print_row(shapes[i], Model::kNames[kind], times[kContenders * i + kind], own,
                      trained.phases(static_cast<Model::Contender>(kind)));
      }
      result["over_memcpy"] = median_ratio(own, times[kContenders * i + Model::copy]);
      if (i > 0) result["over_" + shapes[0].name] = median_ratio(own, times[0]);
      if (!settings_.checkpoint.empty()) {
        const Model::RoundTrip trip = trained.time_checkpoint(settings_.checkpoint);
        result["save_ms"] = trip.save * 1e3;
        result["load_ms"] = trip.load * 1e3;
      }
      result["distance"] = trained.distance();
      result["mpx"]["bytes"] = bytes_json(trained.memory(), comm_.scratch_bytes());
      result["baseline"]["bytes"] = bytes_json(trained.baseline_memory(), 0);
      const std::optional<std::size_t> peak = trained.meter().peak_bytes();
      if (!job_.any(!peak))
        result["mpx"]["bytes"]["resident"] = job_.reduced<std::uint64_t>(*peak, MPI_MAX);
      results_.push_back(result);
    }
  }

  Json print_row(const Shapes& model, const char* contender, const Samples& times,
                 const Samples& own, const std::vector<StepTimes>& phases) {
    Json row = Json::object();
    report_.print("  %-6s %7zu %11zu  %-9s", model.name.c_str(), model.counts.size(),
                  model.parameters(), contender);
    for (const auto& [name, phase] : kPhases) {
      if (phases.empty()) {
        report_.print(" %9s", "-");
        continue;
      }
      Samples seconds(times.size());
      for (std::size_t i = 0; i < seconds.size(); ++i)
        seconds[i] = (phases[settings_.schedule.warmups + i].*phase).count();
      job_.reduce(seconds, MPI_SUM);
      const double milliseconds = median(seconds) / job_.size() * 1e3;
      row[std::string(name) + "_ms"] = milliseconds;
      report_.print(" %9.2f", milliseconds);
    }
    row["step_ms"] = median(times) * 1e3;
    row["ratio"] = median_ratio(times, own);
    report_.print(" %9.2f %7.2f\n", median(times) * 1e3, median_ratio(times, own));
    return row;
  }

  // Each figure is that of the rank with the most.
  [[nodiscard]] Json bytes_json(const AdamWMemory& memory, std::size_t scratch) const {
    std::array<std::uint64_t, 6> bytes = {memory.moments,   memory.master,
                                          memory.gradients, memory.bookkeeping,
                                          scratch,          memory.total() + scratch};
    job_.reduce(bytes, MPI_MAX);
    return {{"moments", bytes[0]},     {"master", bytes[1]},  {"gradients", bytes[2]},
            {"bookkeeping", bytes[3]}, {"scratch", bytes[4]}, {"total", bytes[5]}};
  }

  void print_memory() {
    constexpr std::array kColumns = {"moments", "master", "gradients", "bookkeeping",
                                     "scratch", "total",  "resident"};
    report_.print(
        "#\n# Bytes on the rank that holds most. `resident` is how far resident memory rose inside "
        "mpx's calls.\n# %-6s %-9s",
        "model", "contender");
    for (const char* column : kColumns) report_.print(" %11s", column);
    for (const Json& result : results_) {
      for (const char* contender : {"mpx", "baseline"}) {
        const Json& bytes = result[contender]["bytes"];
        report_.print("\n# %-6s %-9s", result["model"].get<std::string>().c_str(), contender);
        for (const char* column : kColumns)
          report_.print(" %11s", bytes.contains(column) ? bytes[column].dump().c_str() : "-");
      }
    }
    report_.print("\n#\n");
  }

  bool print_summary() {
    bool right = true;
    for (const Json& result : results_) {
      const std::string name = result["model"];
      const double share = result["parameters"].get<double>() / job_.size();
      report_.print(
          "# %s: %.2fx the baseline's speed (bucketed: %.2fx), in %.1fx the time of memcpy",
          name.c_str(), result["baseline"]["ratio"].get<double>(),
          result["bucketed"]["ratio"].get<double>(), result["over_memcpy"].get<double>());
      for (const Shapes& other : settings_.models) {
        if (result.contains("over_" + other.name))
          report_.print(" and %.2fx that of %s", result["over_" + other.name].get<double>(),
                        other.name.c_str());
      }
      report_.print(
          "\n# %s: %.3f bytes of moments and %.3f in all for each parameter, divided by the "
          "ranks\n",
          name.c_str(), result["mpx"]["bytes"]["moments"].get<double>() / share,
          result["mpx"]["bytes"]["total"].get<double>() / share);
      if (result.contains("save_ms")) {
        report_.print("# %s: saved in %.0f ms, loaded in %.0f ms\n", name.c_str(),
                      result["save_ms"].get<double>(), result["load_ms"].get<double>());
      }
      const double distance = result["distance"];
      report_.print("# %s: the weights differ from the baseline's by %.1f%% of their change: %s\n",
                    name.c_str(), distance * 100, distance <= kLargestDistance ? "OK" : "FAILED");
      right = right && distance <= kLargestDistance;
    }
    return right;
  }

  Job& job_;
  const StepSettings& settings_;
  Report report_;
  Communicator comm_;
  std::vector<Json> results_;
};

}  // namespace

bool run_step(Job& job, const StepSettings& settings) { return StepBench(job, settings).run(); }

}  // namespace mpx::bench
