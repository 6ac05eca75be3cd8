// Reading what mpx-bench prints.
#pragma once

#include <gtest/gtest.h>

#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/launch.hpp"

namespace mpx::test {

using Row = std::vector<std::string>;

// The lines that are not comments, as a health check would split them.
inline std::vector<Row> rows_of(const std::string& text) {
  std::vector<Row> rows;
  for (const std::string& line : lines_starting(text, "")) {
    std::istringstream words(line);
    if (!line.starts_with("#"))
      rows.emplace_back(std::istream_iterator<std::string>(words),
                        std::istream_iterator<std::string>());
  }
  return rows;
}

inline Row column(const std::string& text, std::size_t index) {
  Row values;
  for (const Row& row : rows_of(text)) values.push_back(row.at(index));
  return values;
}

inline nlohmann::json results_of(int ranks, const std::string& command, int status = 0,
                                 const std::string& environment = "") {
  const TemporaryFile file;
  const Outcome run = launch(ranks, command + " -J " + file.path(), environment);
  EXPECT_EQ(run.status, status) << run.out << run.err;
  return nlohmann::json::parse(file.text());
}

}  // namespace mpx::test
