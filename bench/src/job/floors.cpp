#include "job/floors.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "job/job.hpp"

namespace mpx::bench {
namespace {

double hosts_in(const Json& run) {
  return static_cast<double>(run.at("hosts").get<std::set<std::string>>().size());
}

}  // namespace

Json read_baseline(const std::string& path) {
  const auto refusal = [&](const std::string& cause) {
    return UsageError("--baseline " + path + ": " + cause);
  };
  std::ifstream file(path);
  if (!file) throw refusal(std::generic_category().message(errno));
  if (std::filesystem::is_directory(path)) throw refusal("it is a folder");
  try {
    const Json run = Json::parse(file);
    if (!run.at("ok").get<bool>()) throw refusal("that run did not pass");
    if (!run.contains("busbw")) throw refusal("it has no busbw; make it again with this version");
    return {{"ranks", run.at("ranks").get<int>()},
            {"hosts", run.at("hosts").get<std::vector<std::string>>()},
            {"busbw", run.at("busbw").get<double>()},
            {"busbw_of", run.at("busbw_of").get<std::string>()}};
  } catch (const Json::exception& error) {
    throw refusal(std::string("it is not what -J writes, in UTF-8: ") + error.what());
  }
}

std::vector<std::string> misses_of(const Json& run, const Floors& floors, const Json& baseline) {
  std::vector<std::string> misses;
  const auto judge = [&](const char* what, double value, double floor, const char* source) {
    if (value >= floor) return;
    std::ostringstream text;
    text << what << " is " << value << ", but " << source << " asks for " << floor;
    misses.push_back(text.str());
  };
  judge("the number of ranks", run.at("ranks"), floors.ranks, "--expect-ranks");
  judge("the number of hosts", hosts_in(run), floors.hosts, "--expect-hosts");
  if (run.contains("busbw")) judge("busbw in GB/s", run["busbw"], floors.busbw, "--min-busbw");
  if (baseline.is_null()) return misses;

  judge("the number of ranks", run.at("ranks"), baseline["ranks"], "the baseline");
  judge("the number of hosts", hosts_in(run), hosts_in(baseline), "the baseline");
  if (!run.contains("busbw")) return misses;
  if (run["busbw_of"] != baseline["busbw_of"]) {
    misses.push_back("busbw is that of " + run["busbw_of"].get<std::string>() +
                     ", but the baseline's is that of " + baseline["busbw_of"].get<std::string>());
  } else {
    judge("busbw in GB/s", run["busbw"], floors.baseline_share * baseline["busbw"].get<double>(),
          "the baseline");
  }
  return misses;
}

}  // namespace mpx::bench
