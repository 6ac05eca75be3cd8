#include "job/results.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>

#include "job/page.hpp"
#include "mpx/mpx.hpp"

namespace mpx::bench {
namespace {

namespace fs = std::filesystem;

// Text has no zero bytes, but the length at the start of a safetensors file has several.
bool is_binary_file(const fs::path& path) {
  std::string start(8, ' ');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find('\0') != std::string::npos;
}

bool write_whole(const fs::path& path, const std::string& text) {
  std::ofstream file(path);
  file << text;
  file.close();
  return !file.fail();
}

// It fails for a file that is a mount point, or in a folder that this user cannot write.
bool write_atomically(const fs::path& name, const std::string& text) {
  std::error_code error;
  const fs::path path = fs::weakly_canonical(name, error);
  if (error || fs::is_symlink(fs::symlink_status(path, error))) return false;
  const fs::path draft =
      path.parent_path() / (".mpx-bench-" + std::to_string(std::random_device()()));
  bool done = write_whole(draft, text);
  if (done) {
    if (const fs::file_status old = fs::status(path, error); fs::exists(old))
      fs::permissions(draft, old.permissions(), error);
    done = std::rename(draft.c_str(), path.c_str()) == 0;
  }
  fs::remove(draft, error);
  return done;
}

// A pipe, a device or an open descriptor cannot be rewritten, so it gets only the final results.
std::string replace(const char* flag, const char* kind, const std::string& name,
                    const std::string& text, bool is_last) {
  std::error_code ignored;
  const bool is_stream =
      fs::is_other(name, ignored) || name.starts_with("/dev/std") || name.starts_with("/dev/fd/");
  if (!is_stream && is_binary_file(name))
    return std::string(flag) + " would overwrite " + name + ", which is not " + kind;
  if ((is_stream ? !is_last : write_atomically(name, text)) || write_whole(name, text)) return {};
  return "cannot write " + name + ": " + std::generic_category().message(errno);
}

Json failed_run(Json run, const Json& failure) {
  run.update({{"version", version()}, {"ok", false}});
  run.update(failure);
  return run;
}

}  // namespace

void Results::describe(const Json& run) {
  const std::lock_guard lock(mutex_);
  run_ = run;
}

std::string Results::begin() {
  const std::lock_guard lock(mutex_);
  return write(failed_run(run_, {{"error", "the run has not finished"}}), /*is_last=*/false);
}

std::string Results::finish(const Json& all) {
  const std::lock_guard lock(mutex_);
  return write(all, /*is_last=*/true);
}

std::string Results::fail(const Json& failure) {
  const std::lock_guard lock(mutex_);
  return write(failed_run(run_, failure), /*is_last=*/true);
}

std::string Results::write(const Json& all, bool is_last) {
  if (finished_) return {};
  std::error_code ignored;
  for (const std::string& path : {paths_.json, paths_.page}) {
    if (fs::equivalent(path, paths_.baseline, ignored))
      return "the results would overwrite the baseline, " + path;
  }
  // The page comes first, so that the JSON has no pass if it cannot be written.
  std::string fault;
  if (!paths_.page.empty())
    fault = replace("--report", "a page", paths_.page, page_of(all), is_last);
  const std::string text = (fault.empty() ? all : failed_run(run_, {{"error", fault}}))
                               .dump(2, ' ', false, Json::error_handler_t::replace) +
                           '\n';
  finished_ = is_last;
  if (paths_.json == "-") {
    if (is_last && (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0))
      return "cannot write to standard output";
  } else if (!paths_.json.empty()) {
    const std::string own = replace("-J", "JSON", paths_.json, text, is_last);
    if (!own.empty()) return own;
  }
  return fault;
}

}  // namespace mpx::bench
