#include "engine/settings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "diagnostics/dump.hpp"
#include "handshake/team_handshake.hpp"
#include "mpx/error.hpp"
#include "peer/launch.hpp"
#include "reduce/arguments.hpp"
#include "reduce/names.hpp"

namespace mpx::detail {
namespace {

struct Tunable {
  const char* variable;
  std::size_t Tuning::*field;
  std::size_t least = 512;
  std::size_t most = 1 << 30;
};

constexpr std::array<Tunable, 22> kTunables = {{
    {"MPX_MPI_MESSAGE_BYTES", &Tuning::mpi_message_bytes, 4096},  // First: errors travel by it.
    {"MPX_SHM_EAGER_BYTES", &Tuning::shm_eager_bytes},
    {"MPX_TRANSPORT_EAGER_BYTES", &Tuning::transport_eager_bytes, 0, 1 << 20},
    {"MPX_DOUBLING_BYTES", &Tuning::doubling_bytes},
    {"MPX_DEVICE_DOUBLING_BYTES", &Tuning::device_doubling_bytes},
    {"MPX_PEER_ONE_SHOT_BYTES", &Tuning::peer_one_shot_bytes, 0},
    {"MPX_PEER_BLOCKS", &Tuning::peer_blocks, 1, kMostPeerBlocks},
    {"MPX_PEER_SLOT_BYTES", &Tuning::peer_slot_bytes, 512, 1 << 20},
    {"MPX_MESSAGE_COST_BYTES", &Tuning::message_cost_bytes, 0},
    {"MPX_SHM_SLOT_BYTES", &Tuning::shm_slot_bytes},
    {"MPX_TRANSPORT_SLOT_BYTES", &Tuning::transport_slot_bytes},
    {"MPX_DEVICE_SLOT_BYTES", &Tuning::device_slot_bytes},
    {"MPX_SHM_BUDGET_BYTES", &Tuning::shm_budget_bytes},
    {"MPX_TRANSPORT_BUDGET_BYTES", &Tuning::transport_budget_bytes},
    {"MPX_HIERARCHICAL_BUDGET_BYTES", &Tuning::hierarchical_budget_bytes},
    {"MPX_DEVICE_BUDGET_BYTES", &Tuning::device_budget_bytes},
    {"MPX_WINDOW", &Tuning::window, 1, 4096},
    {"MPX_DEVICE_WINDOW", &Tuning::device_window, 1, 4096},
    {"MPX_HANDSHAKE_PEERS", &Tuning::handshake_peers, 0, TeamHandshake::kMostPeers},
    {"MPX_UNGROUPED_HOSTS", &Tuning::ungrouped_hosts, 1},
    {"MPX_COMPRESS_BYTES", &Tuning::packing_bytes, 0},
    {"MPX_STREAMING_BYTES", &Tuning::streaming_bytes, 0},
}};

// Passes the value of a variable, unless it is unset or empty, to `use`.
template <class Use>
void with_variable(const char* name, const Use& use) {
  const char* const set = std::getenv(name);
  const std::string_view value = trimmed(set != nullptr ? set : "");
  if (value.empty()) return;
  try {
    use(value);
  } catch (const Error& error) {
    reject(std::string(name) + ": " + error.what());
  }
}

// The first of these variables that holds a rank, or -1.
int first_rank_in(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    int rank = -1;
    with_variable(
        name, [&](auto text) { std::from_chars(text.data(), text.data() + text.size(), rank); });
    if (rank >= 0) return rank;
  }
  return -1;
}

[[noreturn]] void reject_as(std::string_view text, std::string_view kind) {
  reject(std::string("'").append(text).append("' is not ").append(kind));
}

int parse_ranks(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    reject_as(text, "a number of ranks");
  return number;
}

// "4096", "64K" or "1.5 MiB". A K is 1,024, as in mpx-bench's sizes.
std::size_t parse_size(std::string_view text, const Tunable& tunable) {
  constexpr std::array<Names, 4> kUnits = {
      {{"", "b"}, {"k", "kb kib"}, {"m", "mb mib"}, {"g", "gb gib"}}};
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::size_t unit = find_name(kUnits, trimmed(text.substr(end - text.data())));
  number = std::ldexp(number, static_cast<int>(10 * unit));
  if (error != std::errc() || unit == kUnits.size() || number != std::floor(number))
    reject_as(text, "a whole number such as 4096, 64K or 8M");
  if (number < static_cast<double>(tunable.least) || number > static_cast<double>(tunable.most))
    reject_as(text,
              "from " + std::to_string(tunable.least) + " to " + std::to_string(tunable.most));
  return static_cast<std::size_t>(number);
}

// "600", "1.5 min" or "1h30m".
double parse_seconds(std::string_view text) {
  constexpr std::array<Names, 5> kUnits = {{{"ms", "msec millisecond milliseconds"},
                                            {"s", "sec secs second seconds"},
                                            {"m", "min mins minute minutes"},
                                            {"h", "hr hrs hour hours"},
                                            {"d", "day days"}}};
  constexpr std::array<double, kUnits.size()> kSeconds = {1e-3, 1, 60, 3600, 86400};
  double seconds = 0;
  for (std::string_view rest = text; !rest.empty();) {
    double number = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    if (error == std::errc() && rest == text && end == text.data() + text.size()) return number;
    rest.remove_prefix(end - rest.data());
    const std::string_view word = rest.substr(0, rest.find_first_of("0123456789"));
    const std::size_t unit = find_name(kUnits, trimmed(word));
    if (error != std::errc() || unit == kUnits.size() || word.find('-') != std::string_view::npos)
      reject_as(text, "a time such as 600, 30s, 10m or 2h");
    seconds += number * kSeconds[unit];
    rest.remove_prefix(word.size());
  }
  return seconds;
}

void apply(const CommOptions& options, Settings& settings) {
  for (const Tunable& tunable : kTunables) {
    with_variable(tunable.variable,
                  [&](auto value) { settings.tuning.*tunable.field = parse_size(value, tunable); });
  }
  if (options.timeout) {
    settings.timeout = checked_timeout(options.timeout->count());
  } else {
    with_variable("MPX_TIMEOUT",
                  [&](auto value) { settings.timeout = checked_timeout(parse_seconds(value)); });
  }
  if (options.algorithm) {
    settings.algorithm = parse_algorithm(to_string(*options.algorithm));
  } else {
    with_variable("MPX_ALGORITHM",
                  [&](auto value) { settings.algorithm = parse_algorithm(value); });
  }
  if (options.compress) {
    settings.compress = parse_compress(to_string(*options.compress));
  } else {
    with_variable("MPX_COMPRESS", [&](auto value) { settings.compress = parse_compress(value); });
  }
  if (options.check_arguments) {
    settings.check_arguments = *options.check_arguments;
  } else {
    with_variable("MPX_CHECK_ARGUMENTS", [&](auto value) {
      constexpr std::array<Names, 2> kSwitch = {{{"off", "0 false no"}, {"on", "1 true yes"}}};
      settings.check_arguments = parse_name(kSwitch, "value", value) == 1;
    });
  }
  if (!options.refusal.empty()) reject("its arguments are invalid: " + options.refusal);
  if (options.ranks_per_host) {
    check_range("ranks_per_host", *options.ranks_per_host, 0, std::numeric_limits<int>::max());
    settings.ranks_per_host = *options.ranks_per_host;
  } else {
    with_variable("MPX_RANKS_PER_HOST", [&](auto value) {
      settings.ranks_per_host = parse_ranks(value);
      if (settings.ranks_per_host < 0) reject("it must not be negative");
    });
  }
  settings.device = parse_device(to_string(options.device));
  with_variable("MPX_TRANSPORT", [&](auto value) {
    constexpr std::array<Names, 2> kTransports = {{{"mpi", ""}, {"tcp", ""}}};
    settings.over_tcp = parse_name(kTransports, "transport", value) == 1;
  });
  with_variable("MPX_NCCL", [&](auto value) { settings.nccl = value; });
  with_variable("MPX_LOG", [&](auto value) {
    constexpr std::array<Names, 3> kLevels = {
        {{"off", "none 0 false no"}, {"warn", "warning"}, {"info", "1 on true yes"}}};
    settings.log = static_cast<LogLevel>(parse_name(kLevels, "level", value));
  });
  if (options.warn_after) {
    settings.warn_after = checked_timeout(options.warn_after->count(), "warn_after");
  } else {
    with_variable("MPX_WARN_AFTER", [&](auto value) {
      settings.warn_after = checked_timeout(parse_seconds(value), "it");
    });
  }
  // The program may change its working directory.
  const auto dump_to = [&](std::string_view directory) {
    settings.history_dir = prepare_dump_directory(directory);
  };
  if (!options.history_dir) {
    with_variable("MPX_HISTORY_DIR", dump_to);
  } else if (!options.history_dir->empty()) {
    dump_to(*options.history_dir);
  }
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kPadding = " \t\r\n\"'";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kPadding)));
  return text.substr(0, text.find_last_not_of(kPadding) + 1);
}

int launchers_rank() {
  // The innermost launcher comes first. torchrun may run under any other.
  const char* const torchrun = std::getenv("TORCHELASTIC_RUN_ID") != nullptr ? "RANK" : "";
  return first_rank_in(
      {torchrun, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK", "SLURM_PROCID"});
}

int launchers_local_rank() {
  return first_rank_in({"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                        "PALS_LOCAL_RANKID", "SLURM_LOCALID"});
}

std::string_view socket_interface() {
  std::string_view names;
  for (const char* variable : {"GLOO_SOCKET_IFNAME", "MPX_SOCKET_IFNAME"})
    with_variable(variable, [&](auto value) { names = value; });
  return names;
}

Settings Settings::resolve(const CommOptions& options, const Tuning& defaults) noexcept {
  Settings settings;
  settings.tuning = defaults;
  settings.fault = attempt([&] { apply(options, settings); });
  return settings;
}

void Settings::describe(Fingerprint& fingerprint) const {
  fingerprint.add("MPX_TRANSPORT", over_tcp ? "tcp" : "mpi");
  fingerprint.add("algorithm (MPX_ALGORITHM)", algorithm);
  fingerprint.add("compress (MPX_COMPRESS)", compress);
  fingerprint.add("device", to_string(Device{device.type}));
  fingerprint.add("check_arguments (MPX_CHECK_ARGUMENTS)", check_arguments ? "on" : "off");
  fingerprint.add("ranks_per_host (MPX_RANKS_PER_HOST)", ranks_per_host);
  for (const Tunable& tunable : kTunables) fingerprint.add(tunable.variable, tuning.*tunable.field);
}

std::chrono::nanoseconds checked_timeout(double seconds, const char* name) {
  if (!(seconds > 0))
    reject(std::string(name) + " must be more than 0 seconds, not " + number_text(seconds));
  constexpr double kForever = 1e9;  // 31 years, which the clock can still add.
  return std::chrono::ceil<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, kForever)));
}

void Settings::write_log(const std::string& line, LogLevel level) const {
  if (log >= level) std::fputs(("mpx: " + line + "\n").c_str(), stderr);
}

}  // namespace mpx::detail
