#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>

namespace mpx::test {

namespace fs = std::filesystem;

// An empty folder that is removed, with all in it, at the end of its scope.
class TemporaryFolder {
 public:
  TemporaryFolder() : TemporaryFolder(fs::temp_directory_path()) {}
  explicit TemporaryFolder(const fs::path& parent) {
    std::string name = parent / "mpx-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  [[nodiscard]] std::set<fs::path> files() const { return {fs::directory_iterator(path_), {}}; }

  // The file of a rank, in a checkpoint that has been saved whole.
  [[nodiscard]] fs::path shard(int rank) const {
    for (const fs::path& file : files()) {
      if (file.filename().string().find(
              std::string("-").append(std::to_string(rank)).append("-of-")) != std::string::npos)
        return file;
    }
    throw std::runtime_error("there is no such shard");
  }
  [[nodiscard]] fs::path manifest() const { return path_ / "manifest.json"; }

 private:
  fs::path path_;
};

inline std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline void write_file(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace mpx::test
