#include "job/page.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <sstream>

namespace mpx::bench {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>mpx-bench</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { color: white; padding: .3em .6em; border-radius: 4px } .pass { background: #146c2e } .fail { background: #b3261e }
svg { width: 100%; font-size: 12px } .map { overflow: auto }
.map td, .map th, .tile { padding: .3em .6em; text-align: center; font-size: 13px; white-space: nowrap }
.tile { display: inline-block; margin: 1px }
</style>
)";

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char c : text) safe += c == '&' ? "&amp;" : c == '<' ? "&lt;" : std::string(1, c);
  return safe;
}

std::string text_of(const Json& value) {
  return escaped(value.is_string() ? value.get<std::string>() : value.dump());
}

// The list that a key has, or an empty one.
Json list_of(const Json& run, const char* key) { return run.value(key, Json::array()); }

void write_verdict(std::ostream& page, const Json& run) {
  const bool ok = run.value("ok", false);
  page << "<h1 class=" << (ok ? "pass>Passed" : "fail>Failed") << "</h1>\n<ul>\n";
  const auto item = [&](const std::string& html) { page << "<li>" << html << "</li>\n"; };
  if (run.contains("error")) item(text_of(run["error"]));
  for (const Json& each : list_of(run, "stopped"))
    item("Rank " + text_of(each["rank"]) + " on " + text_of(each["host"]) + " has stopped");
  for (const Json& miss : list_of(run, "misses")) item(text_of(miss));
  for (const Json& finding : list_of(run, "findings")) item(text_of(finding["text"]));
  for (const Json& each : list_of(run, "cases")) {
    if (each["ok"] == false) item(text_of(each["first_failure"]));
  }
  if (run.value("wrong", 0.0) != 0) item(text_of(run["wrong"]) + " elements were wrong");
  page << "</ul>\n<p>";
  for (const char* key : {"command", "version", "ranks", "device", "mpi"}) {
    if (run.contains(key)) page << key << " <b>" << text_of(run[key]) << "</b> &ensp; ";
  }
  page << "</p>\n";
}

void write_bandwidth(std::ostream& page, const Json& points) {
  constexpr std::array kColours = {"#0b57d0", "#e37400", "#146c2e", "#9334e6", "#b3261e"};
  std::map<std::string, std::map<double, double>> lines;  // By series and log2 of the size.
  int left = 64;
  int right = 0;
  double top = 1e-3;
  for (const Json& point : points) {
    if (point["size"] == 0) continue;
    const double power = std::log2(point["size"].get<double>());
    top = std::max(top, lines[point["series"]][power] = point["busbw"]);
    left = std::min(left, static_cast<int>(power));
    right = std::max({right, static_cast<int>(std::ceil(power)), left + 1});
  }
  if (lines.empty()) return;
  const auto x = [&](double power) {
    return std::lround(60 + 700 * (power - left) / (right - left));
  };
  const auto y = [&](double busbw) { return std::lround(260 - 240 * busbw / top); };
  page << "<h2>Bus bandwidth in GB/s, against size</h2>\n<svg viewBox='0 0 800 290'>\n";
  for (int step = 0; step <= 4; ++step) {
    page << "<path stroke='#ddd' d='M60 " << y(top * step / 4)
         << "H760'/><text text-anchor='end' x='52' y='" << y(top * step / 4) + 4 << "'>"
         << top * step / 4 << "</text>\n";
  }
  for (int power = left; power <= right; power += 1 + (right - left) / 10) {
    page << "<text text-anchor='middle' y='282' x='" << x(power) << "'>" << (1 << power % 10) << ' '
         << std::array{"B", "KiB", "MiB", "GiB", "TiB", "PiB"}.at(power / 10) << "</text>\n";
  }
  std::string legend;
  std::size_t index = 0;
  for (const auto& [name, line] : lines) {
    const std::string colour = kColours[index++ % kColours.size()];
    page << "<g fill='" << colour << "'><polyline fill='none' stroke-width='2' stroke='" << colour
         << "' points='";
    for (const auto& [power, busbw] : line) page << x(power) << ',' << y(busbw) << ' ';
    page << "'/>";
    for (const auto& [power, busbw] : line)
      page << "<circle r='3' cx='" << x(power) << "' cy='" << y(busbw) << "'/>";
    page << "</g>\n";
    legend += "<span style='color:" + colour + "'>" + escaped(name) + "</span> &ensp; ";
  }
  page << "</svg>\n<p>" << legend << "</p>\n";
}

// From pale yellow at 0 to red at 1.
std::string heat(double share) {
  const double clamped = std::isnan(share) ? 0 : std::clamp(share, 0.0, 1.0);
  return "style='background:hsl(" + std::to_string(std::lround(55 - 55 * clamped)) + ",90%," +
         std::to_string(std::lround(92 - 30 * clamped)) + "%)'";
}

void write_pairs(std::ostream& page, const Json& run) {
  std::map<std::string, std::map<std::string, Json>> cells;
  double least = INFINITY;
  for (const Json& test : list_of(run, "tests")) {
    if (test["test"] != "host pair") continue;
    const std::vector<std::string> hosts = test["hosts"];
    cells[hosts[0]][hosts[1]] = cells[hosts[1]][hosts[0]] = test;
    least = std::min(least, test["time_us"].get<double>());
  }
  if (cells.empty()) return;
  page << "<h2>Milliseconds of an allreduce on each pair of hosts</h2>\n<p>Red is four times the "
          "least, or wrong. An empty pair was not tested.</p>\n<div class=map><table><tr><td>";
  for (const auto& column : cells) page << "<th>" << escaped(column.first);
  for (const auto& [host, row] : cells) {
    page << "\n<tr><th>" << escaped(host);
    for (const auto& column : cells) {
      const auto cell = row.find(column.first);
      if (cell == row.end()) {
        page << "<td>";
      } else if (const double time = cell->second["time_us"]; cell->second["mismatches"] == 0) {
        page << "<td " << heat(std::log2(time / least) / 2) << '>' << time / 1000;
      } else {
        page << "<td " << heat(1) << "><b>wrong</b>";
      }
    }
  }
  page << "</table></div>\n";
}

void write_waits(std::ostream& page, const Json& waits) {
  double most = 0;
  for (const Json& seconds : waits) most = std::max(most, seconds.get<double>());
  page << "<h2>Seconds that each host waited for others</h2>\n<p>A slow host waits least, and is "
          "red.</p>\n";
  for (const auto& [host, seconds] : waits.items()) {
    page << "<span class=tile " << heat(1 - seconds.get<double>() / most) << "><b>" << escaped(host)
         << "</b><br>" << seconds.get<double>() << "</span>\n";
  }
}

}  // namespace

std::string page_of(const Json& run) {
  std::ostringstream page;
  page.precision(3);
  page << kHead;
  write_verdict(page, run);
  write_bandwidth(page, list_of(run, "bandwidth"));
  write_pairs(page, run);
  if (run.contains("waiting_seconds")) write_waits(page, run["waiting_seconds"]);
  page << "</html>\n";
  return page.str();
}

}  // namespace mpx::bench
