#include "support/launch.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "support/folder.hpp"

namespace mpx::test {

TemporaryFile::TemporaryFile() {
  static int made = 0;
  path_ = std::filesystem::temp_directory_path() /
          ("mpx-test-" + std::to_string(getpid()) + "-" + std::to_string(made++));
}

TemporaryFile::~TemporaryFile() { unlink(path_.c_str()); }

std::string TemporaryFile::text() const { return read_file(path_); }

std::string launch_line(int ranks, const std::string& command) {
  return "\"" MPX_MPIEXEC "\" -n " + std::to_string(ranks) + " \"" MPX_BIN_DIR "\"/" + command;
}

Outcome shell(const std::string& line) {
  const TemporaryFile out;
  const TemporaryFile err;
  const std::string command = line + " </dev/null >" + out.path() + " 2>" + err.path();
  // NOLINTNEXTLINE(bugprone-command-processor): the tests are written for the shell.
  const int status = std::system(command.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, out.text(), err.text()};
}

Outcome launch(int ranks, const std::string& command, const std::string& environment) {
  return shell(environment + " " + launch_line(ranks, command));
}

Outcome launch_on_hosts(const std::string& flags, const std::string& command,
                        const std::string& environment) {
  return shell(environment + " \"" MPX_HOSTS_SCRIPT "\" --limit 120 " + flags +
               " \"" MPX_BIN_DIR "\"/" + command);
}

std::string why_no_hosts() {
  const Outcome run = shell("\"" MPX_HOSTS_SCRIPT "\" --hosts 1 true");
  return run.status == 77 ? run.err : "";
}

std::vector<std::string> lines_starting(const std::string& text, const std::string& prefix) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(prefix)) lines.push_back(line);
  }
  return lines;
}

}  // namespace mpx::test
