#include "job/progress.hpp"

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>

namespace mpx::bench {

// A launcher stands between a rank and the terminal, and gives it pipes or terminals of its own
// whatever the user has. So the launcher's standard error decides, if it is an ancestor.
bool on_terminal() {
  std::string pid = std::to_string(getppid());
  for (int generation = 0; generation < 4; ++generation) {
    const std::string folder = "/proc/" + pid;
    std::string name;
    std::string skipped;
    if (!(std::ifstream(folder + "/stat") >> skipped >> name >> skipped >> pid)) break;
    for (const char* launcher : {"(mpirun", "(mpiexec", "(orterun", "(prterun"}) {
      if (!name.starts_with(launcher)) continue;
      std::error_code ignored;
      const std::string device = std::filesystem::read_symlink(folder + "/fd/2", ignored);
      return device.starts_with("/dev/pts/") || device.starts_with("/dev/tty");
    }
  }
  return isatty(STDERR_FILENO) != 0;
}

void Progress::show(double fraction, const std::string& activity) {
  const auto now = std::chrono::steady_clock::now();
  if (!shown_ || now - last_ < std::chrono::milliseconds(100)) return;
  last_ = now;
  visible_ = true;
  std::fprintf(stderr, "\r\033[K%3.0f%%  %s", 100 * fraction, activity.c_str());
}

void Progress::clear() {
  if (visible_) std::fputs("\r\033[K", stderr);
  visible_ = false;
}

}  // namespace mpx::bench
