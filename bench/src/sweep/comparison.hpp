#pragma once

#include <optional>
#include <string>
#include <vector>

#include "job/report.hpp"
#include "job/timing.hpp"

namespace mpx::bench {

// The results of --compare. They are printed as comments, so the table keeps nccl-tests' shape.
class Comparison {
 public:
  // Collective. Races `own`, which is mpx, against the baselines. Returns the results for JSON.
  Json measure(Job& job, const Contender& own, const SweepSettings& settings,
               const std::string& series, std::size_t bytes);

  // Also adds the summary to the JSON.
  void print(Report& report) const;

 private:
  struct Row {
    std::string series;
    std::size_t bytes;
    std::string name;
    double seconds;
    double ratio;  // Its time over mpx's.
    std::optional<double> error;
  };
  std::vector<Row> rows_;
};

}  // namespace mpx::bench
