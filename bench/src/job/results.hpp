#pragma once

#include <mutex>
#include <string>

#include "job/json.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// A run's JSON file and page. They are replaced whole, and never hold an earlier run's verdict. One
// rank writes them, from any thread. The calls that write return why they could not, or nothing.
class Results {
 public:
  explicit Results(ResultPaths paths) : paths_(std::move(paths)) {}

  [[nodiscard]] bool are_wanted() const { return !paths_.json.empty() || !paths_.page.empty(); }
  // Where the tables go: standard error if the JSON takes standard output.
  [[nodiscard]] std::FILE* text() const { return paths_.json == "-" ? stderr : stdout; }
  [[nodiscard]] const std::string& baseline() const { return paths_.baseline; }

  // Sets the keys that are also written if the run fails.
  void describe(const Json& run);

  // Writes a provisional failure, which remains if the run never finishes.
  std::string begin();
  // After either of these two, nothing more is written.
  std::string finish(const Json& all);
  std::string fail(const Json& failure);

 private:
  std::string write(const Json& all, bool is_last);

  ResultPaths paths_;
  std::mutex mutex_;
  Json run_ = Json::object();
  bool finished_ = false;
};

}  // namespace mpx::bench
