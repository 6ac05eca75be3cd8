#pragma once

#include <chrono>
#include <string>

namespace mpx::bench {

// Whether a person is watching standard error.
bool on_terminal();

// One line on standard error that is rewritten as work goes on.
class Progress {
 public:
  explicit Progress(bool shown) : shown_(shown) {}

  void show(double fraction, const std::string& activity);
  // Call it before printing anything else.
  void clear();

 private:
  bool shown_;
  bool visible_ = false;
  std::chrono::steady_clock::time_point last_;
};

}  // namespace mpx::bench
