#pragma once

#include <string>
#include <vector>

namespace mpx::test {

// A test that depends on speed multiplies its times by this.
#ifdef MPX_SANITIZED
inline constexpr int kSlowdown = 8;
#else
inline constexpr int kSlowdown = 1;
#endif

// A file that is removed at the end of its scope. It does not exist at first.
class TemporaryFile {
 public:
  TemporaryFile();
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string text() const;

 private:
  std::string path_;
};

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

// Runs a program of this build under mpirun. `command` and `environment` are words for the shell.
Outcome launch(int ranks, const std::string& command, const std::string& environment = "");

// The shell command that launch() runs.
std::string launch_line(int ranks, const std::string& command);

// Runs a program of this build on hosts made of namespaces. `flags` are those of scripts/hosts.sh.
Outcome launch_on_hosts(const std::string& flags, const std::string& command,
                        const std::string& environment = "");
// Why that cannot be done here, or nothing.
std::string why_no_hosts();

Outcome shell(const std::string& line);

std::vector<std::string> lines_starting(const std::string& text, const std::string& prefix);

}  // namespace mpx::test
