#include "diagnostics/dump.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cmath>
#include <fstream>
#include <sstream>

#include "reduce/arguments.hpp"
#include "reduce/json.hpp"
#include "reduce/json_writer.hpp"

namespace mpx::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDumpFormat = "mpx-history";
constexpr std::int64_t kDumpVersion = 1;
constexpr std::uintmax_t kLargestDump = 16 << 20;
constexpr std::int64_t kMostRanks = 1 << 22;

[[noreturn]] void fail_on(const fs::path& path, const char* verb, const std::error_code& code) {
  throw Error(ErrorCode::file,
              std::string("cannot ") + verb + " " + path.string() + ": " + code.message());
}

std::error_code last_error() { return {errno, std::generic_category()}; }

std::string to_json(const Dump& dump) {
  JsonWriter json(/*lines=*/true);
  const auto objects = [&](const char* key, const auto& items, const auto& fill) {
    json.key(key).list([&] {
      for (const auto& item : items) json.object([&] { fill(item); });
    });
  };
  const auto place = [&](const Dump::Place& where) {
    json.member("host", where.host);
    if (where.job_rank >= 0) json.member("job_rank", where.job_rank);
  };
  json.object([&] {
    json.member("format", kDumpFormat);
    json.member("version", kDumpVersion);
    json.member("communicator", id_text(dump.communicator));
    json.member("rank", dump.rank);
    json.member("ranks", dump.ranks);
    place(dump.place);
    json.member("pid", dump.pid);
    json.member("time", dump.time);
    json.member("error", dump.error);
    objects("calls", dump.runs, [&](const Dump::Run& run) {
      json.member("first", run.first);
      json.member("last", run.last);
      json.member("call", run.call);
      json.member("arguments", id_text(run.arguments));
    });
    if (!dump.wait) return;
    json.key("wait").object([&] {
      json.member("call", dump.wait->call);
      json.member("since", dump.wait->since);
      json.member("seconds", dump.wait->seconds);
      objects("late", dump.wait->late, [&](const auto& late) {
        json.member("rank", late.first);
        place(late.second);
      });
    });
  });
  return json.take() + "\n";
}

std::uint64_t id_of(const Field& field) {
  const std::string_view text = field.text();
  std::uint64_t id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id, 16);
  if (error != std::errc() || end != text.data() + text.size()) field.fail("is not hexadecimal");
  return id;
}

int number_below(const Field& field, std::int64_t end) {
  if (field.whole() >= end) field.fail("is not below " + std::to_string(end));
  return static_cast<int>(field.whole());
}

// Replaces control characters, since the text will be printed to a terminal.
std::string line_of(const Field& field) {
  std::string text(field.text());
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  return text;
}

Dump::Place place_in(const Field& rank) {
  return {line_of(rank["host"]),
          rank.has("job_rank") ? number_below(rank["job_rank"], INT_MAX) : -1};
}

Dump from_json(const Field& root) {
  if (root.kind() != Document::Kind::object || !root.has("format") ||
      root["format"].text() != kDumpFormat)
    bad_format("it is not a history that mpx has dumped");
  root.check_version(kDumpVersion);
  Dump dump;
  dump.communicator = id_of(root["communicator"]);
  dump.ranks = number_below(root["ranks"], kMostRanks);
  dump.rank = number_below(root["rank"], dump.ranks);
  dump.place = place_in(root);
  dump.pid = root["pid"].whole();
  dump.time = root["time"].number();
  dump.error = line_of(root["error"]);
  for (const Field run : root["calls"].items()) {
    dump.runs.push_back({static_cast<std::uint64_t>(run["first"].whole()),
                         static_cast<std::uint64_t>(run["last"].whole()), line_of(run["call"]),
                         id_of(run["arguments"])});
  }
  if (!root.has("wait")) return dump;
  const Field wait = root["wait"];
  dump.wait = {static_cast<std::uint64_t>(wait["call"].whole()), wait["since"].number(),
               wait["seconds"].number()};
  for (const Field late : wait["late"].items())
    dump.wait->late[number_below(late["rank"], dump.ranks)] = place_in(late);
  return dump;
}

Dump read_dump(const fs::path& path) {
  std::error_code code;
  const std::uintmax_t bytes = fs::file_size(path, code);
  if (code) fail_on(path, "read", code);
  const std::ifstream file(path, std::ios::binary);
  if (!file) fail_on(path, "read", last_error());
  Dump dump;
  about([&] { return path.string(); },
        [&] {
          if (bytes > kLargestDump) bad_format("it is too large for a history that mpx has dumped");
          std::ostringstream text;
          text << file.rdbuf();
          const Document document(text.str());
          dump = from_json(Field(document));
        });
  return dump;
}

}  // namespace

std::string id_text(std::uint64_t id) {
  std::array<char, 16> digits{};
  char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), id, 16).ptr;
  return std::string(digits.data() + digits.size() - end, '0').append(digits.data(), end);
}

std::string seconds_text(double seconds) {
  return number_text(seconds < 10 ? std::round(seconds * 100) / 100 : std::round(seconds)) + " s";
}

fs::path prepare_dump_directory(const fs::path& directory) {
  std::error_code code;
  fs::create_directories(directory, code);
  if (!code && access(directory.c_str(), W_OK | X_OK) != 0) code = last_error();
  fs::path whole = code ? fs::path() : fs::absolute(directory, code);
  if (code) fail_on(directory, "write to", code);
  return whole;
}

void write_dump(const Dump& dump, const fs::path& directory) {
  const fs::path path = directory / (std::string(kDumpFormat) + "-" + id_text(dump.communicator) +
                                     "-" + std::to_string(dump.rank) + ".json");
  const fs::path draft = path.string() + ".part";
  std::ofstream file(draft, std::ios::binary);
  file << to_json(dump);
  file.close();
  std::error_code code = file ? std::error_code() : last_error();
  if (file) fs::rename(draft, path, code);
  if (file && !code) return;
  unlink(draft.c_str());
  fail_on(path, "write", code);
}

std::vector<Dump> read_dumps(const std::vector<fs::path>& paths) {
  std::vector<Dump> dumps;
  for (const fs::path& path : paths) {
    std::error_code code;
    if (!fs::is_directory(path, code)) {
      dumps.push_back(read_dump(path));
      continue;
    }
    for (const fs::path& file : fs::directory_iterator(path, code)) {
      if (file.filename().string().starts_with(kDumpFormat) && file.extension() == ".json")
        dumps.push_back(read_dump(file));
    }
    if (code) fail_on(path, "read", code);
  }
  return dumps;
}

}  // namespace mpx::detail
