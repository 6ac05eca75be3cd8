// Reading JSON that may be damaged. Every fault is an Error with the code `format`.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "mpx/error.hpp"

namespace mpx::detail {

using Json = nlohmann::json;

[[noreturn]] void bad_format(const std::string& message);

// Runs `read`. A value that it refuses as an argument is a fault of the stored data.
template <class Read>
auto as_stored(const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
    bad_format(error.what());
  }
}

// Takes a byte-order mark. Refuses deep nesting, which code that recurses could not survive.
Json parse_json(std::string_view text);

// Throws invalid_argument unless `name` can be stored: UTF-8, not empty, and with no NUL.
void check_name(std::string_view name, std::string_view kind);

// JSON has no infinity, so that is written as the string "inf".
Json number_json(double value);

// A value in a document that outlives it. It knows its place, for messages.
class Field {
 public:
  explicit Field(const Json& value, std::string place = {})
      : value_(&value), place_(std::move(place)) {}

  [[nodiscard]] bool has(const std::string& key) const;
  Field operator[](const std::string& key) const;
  [[nodiscard]] std::vector<Field> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, Field>> members() const;

  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number() const;
  // From 0 to 2^53, however it is spelt, since some tools write 2000 as 2000.0.
  [[nodiscard]] std::int64_t whole() const;
  [[nodiscard]] const std::string& text() const;

  // Refuses a `version` that is newer than `known`.
  void check_version(std::int64_t known) const;
  [[noreturn]] void fail(const std::string& fault) const;

 private:
  const Json* value_;
  std::string place_;
};

}  // namespace mpx::detail
