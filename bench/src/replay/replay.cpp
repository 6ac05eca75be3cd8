#include "replay/replay.hpp"

#include <future>
#include <utility>

#include "job/report.hpp"
#include "oracle/thread_network.hpp"
#include "replay/gradient_file.hpp"
#include "replay/replayer.hpp"

namespace mpx::bench {
namespace {

void introduce(Report& report, const Communicator& comm, const ReplaySettings& settings) {
  report.introduce(comm, {});
  report.json().update({{"files", settings.files},
                        {"op", to_string(settings.op)},
                        {"loss_scale", settings.loss_scale}});
}

// Rank 0 stays on this thread, which alone may call MPI.
Replay replay_on_threads(Report& report, const ReplaySettings& settings) {
  const auto ranks = static_cast<int>(settings.files.size());
  // The MPI transport's limit, so that the byte counts match a run under mpirun.
  oracle::ThreadNetwork network(ranks, /*unsized=*/63 << 10);
  const auto run_rank = [&](int rank) {
    const Communicator comm(network.transport(rank, "replay"), settings.comm);
    if (rank == 0) introduce(report, comm, settings);
    return replay(comm, settings, nullptr);
  };
  std::vector<std::future<Replay>> others;
  for (int rank = 1; rank < ranks; ++rank)
    others.push_back(std::async(std::launch::async, run_rank, rank));
  return run_rank(0);
}

Json json_of(const Tally& tally) {
  return {{"error", tally.all_overflowed() ? Json() : Json(tally.error())},
          {"flushed", tally.flushed_share()},
          {"overflows", static_cast<std::uint64_t>(tally.overflows)}};
}

// A ring has no accumulator or wire of its own.
void print_row(Report& report, const Record& record, DType dtype, const oracle::Case* setting) {
  const std::string accum(to_string(setting != nullptr ? setting->accum : dtype));
  const std::string wire(setting != nullptr ? to_string(setting->wire) : "-");
  const char* const by = setting != nullptr ? "mpx" : "ring";
  const auto ranks = report.json()["ranks"].get<double>();
  Json row = {{"by", by},
              {"dtype", to_string(dtype)},
              {"accum", accum},
              {"wire", setting != nullptr ? Json(wire) : Json()}};
  row.update(json_of(record.total));
  row.update({{"flagged_tensors", record.flagged_tensors},
              {"bytes", record.bytes / ranks},
              {"bytes_between_hosts", record.crossing_bytes / ranks},
              {"worst", Json::array()}});
  std::string worst;
  for (const auto& [name, tally, flagged] : record.worst) {
    Json& entry = row["worst"].emplace_back(Json{{"name", name}, {"flagged", flagged}});
    entry.update(json_of(tally));
    std::array<char, 32> error{};
    std::snprintf(error.data(), error.size(), "%.2g", tally.error());
    worst += (worst.empty() ? "" : ", ") + printable(name) + " (" +
             (flagged ? "overflow" : error.data()) + ")";
  }
  std::array<char, 32> error = {'-'};
  if (!record.total.all_overflowed())
    std::snprintf(error.data(), error.size(), "%.2e", record.total.error());
  report.print("  %-4s %-8s %-8s %-5s %9s %8.3f%% %10.0f %7zu %12.0f %12.0f  %s\n", by,
               std::string(to_string(dtype)).c_str(), accum.c_str(), wire.c_str(), error.data(),
               100 * record.total.flushed_share(), record.total.overflows, record.flagged_tensors,
               record.bytes / ranks, record.crossing_bytes / ranks,
               worst.empty() ? "-" : worst.c_str());
  report.json()["results"].push_back(row);
}

void print(Report& report, const ReplaySettings& settings, const Replay& result) {
  report.json().update(
      {{"tensors", result.tensors}, {"elements", result.elements}, {"notes", result.notes}});
  report.print("# The %s of %zu tensors with %zu elements, under a loss scale of %g\n",
               std::string(to_string(settings.op)).c_str(), result.tensors, result.elements,
               settings.loss_scale);
  for (const std::string& note : result.notes)
    report.print("# Note: %s\n", printable(note).c_str());
  report.print(
      "# The error is relative, in the L2 norm, against fp64. Flushed is the share of sums that\n"
      "# became zero. Overflows are results that are not finite, and flagged are tensors that "
      "would\n"
      "# skip a step. Bytes are what a rank sends, and crossing those of them that leave its "
      "host.\n"
      "#\n# %-4s %-8s %-8s %-5s %9s %9s %10s %7s %12s %12s  %s\n",
      "by", "dtype", "accum", "wire", "error", "flushed", "overflows", "flagged", "bytes",
      "crossing", "worst tensors");
  for (std::size_t d = 0; d < settings.dtypes.size(); ++d) {
    print_row(report, result.rings[d], settings.dtypes[d], nullptr);
    for (std::size_t c = 0; c < settings.cases.size(); ++c) {
      if (settings.cases[c].dtype == settings.dtypes[d])
        print_row(report, result.settings[c], settings.dtypes[d], &settings.cases[c]);
    }
  }
}

}  // namespace

void run_replay(Job& job, const ReplaySettings& settings) {
  if (job.size() != 1 && std::cmp_not_equal(job.size(), settings.files.size())) {
    throw UsageError("there are " + std::to_string(settings.files.size()) + " files, but " +
                     std::to_string(job.size()) +
                     " ranks; start one for each file, or a single one for all");
  }
  Report report(job, "replay");
  if (job.size() == 1) {
    print(report, settings, replay_on_threads(report, settings));
  } else {
    const Communicator comm = job.connect(settings.comm);
    introduce(report, comm, settings);
    print(report, settings, replay(comm, settings, &job));
  }
  report.json()["ok"] = true;
  report.finish();
}

}  // namespace mpx::bench
