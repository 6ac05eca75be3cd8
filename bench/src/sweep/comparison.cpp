#include "sweep/comparison.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "baselines/baselines.hpp"

namespace mpx::bench {
namespace {

// The relative L2 error of a contender's results against the same reduction in fp64.
double error_of(const Job& job, const Contender& contender) {
  take_sample(job, contender);
  std::array<double, 2> squares = {};
  for (oracle::Trial& trial : *contender.trials) {
    trial.visit(oracle::Trial::Scope::share, [&](oracle::Data& data, std::size_t position,
                                                 oracle::Code code) {
      const double exact = oracle::reduced_in_fp64(data.arithmetic(), data.terms(position));
      const double difference = oracle::value_of(data.spec().out, code) - exact;
      squares[0] += difference * difference;
      squares[1] += exact * exact;
    });
  }
  job.reduce(squares, MPI_SUM);
  return squares[0] == 0 ? 0 : std::sqrt(squares[0] / squares[1]);
}

}  // namespace

Json Comparison::measure(Job& job, const Contender& own, const SweepSettings& settings,
                         const std::string& series, std::size_t bytes) {
  std::vector<Contender> contenders = baselines(own.trials, job);
  contenders.insert(contenders.begin(), own);
  const std::vector<std::vector<double>> times = race(job, contenders, settings.schedule);

  Json results = Json::object();
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    Row row{series, bytes, contenders[i].name, median(times[i]), median_ratio(times[i], times[0]),
            {}};
    if (contenders[i].has_result) row.error = error_of(job, contenders[i]);
    results[row.name] = {{"time_us", row.seconds * 1e6},
                         {"ratio", row.ratio},
                         {"error", row.error ? Json(*row.error) : Json()}};
    rows_.push_back(row);
  }
  return results;
}

void Comparison::print(Report& report) const {
  if (rows_.empty()) return;
  report.print(
      "#\n# Interleaved comparison. Times and ratios are medians, and a ratio is a time over "
      "mpx's.\n"
      "# The error is relative, in the L2 norm, against fp64.\n"
      "# %11s  %-28s %-20s %12s %8s %10s\n",
      "size", "series", "contender", "time (us)", "ratio", "error");
  for (const Row& row : rows_) {
    report.print("# %11zu  %-28s %-20s %12.2f %8.2f ", row.bytes, row.series.c_str(),
                 row.name.c_str(), row.seconds * 1e6, row.ratio);
    if (row.error) {
      report.print("%10.2e\n", *row.error);
    } else {
      report.print("%10s\n", "-");
    }
  }

  report.print("#\n# %-11s  %-28s %-20s %12s %8s %10s\n", "over sizes", "series", "contender",
               "geomean", "lowest", "highest");
  Json summary = Json::array();
  for (auto first = rows_.begin(); first != rows_.end(); ++first) {
    const auto alike = [&](const Row& row) {
      return row.series == first->series && row.name == first->name;
    };
    if (first->name == rows_.front().name || std::any_of(rows_.begin(), first, alike)) continue;
    std::vector<double> ratios;
    double logs = 0;
    for (auto row = first; row != rows_.end(); ++row) {
      if (alike(*row)) logs += std::log(ratios.emplace_back(row->ratio));
    }
    const double geomean = std::exp(logs / static_cast<double>(ratios.size()));
    const auto [lowest, highest] = std::minmax_element(ratios.begin(), ratios.end());
    report.print("# %11s  %-28s %-20s %12.2f %8.2f %10.2f\n", "", first->series.c_str(),
                 first->name.c_str(), geomean, *lowest, *highest);
    summary.push_back({{"series", first->series},
                       {"contender", first->name},
                       {"geomean", geomean},
                       {"lowest", *lowest},
                       {"highest", *highest}});
  }
  report.json()["compare_summary"] = summary;
}

}  // namespace mpx::bench
