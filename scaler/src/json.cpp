#include "scaler/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "reduce/arguments.hpp"

namespace mpx::detail {
namespace {

void check_depth(std::string_view text) {
  constexpr int kDeepest = 32;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++i;
    if (quoted) continue;
    if (c == '[' || c == '{') ++depth;
    if ((c == ']' || c == '}') && depth > 0) --depth;
    if (depth > kDeepest) bad_format("the JSON is nested too deeply");
  }
}

}  // namespace

void bad_format(const std::string& message) { throw Error(ErrorCode::format, message); }

Json parse_json(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    bad_format("the JSON is in UTF-16; save it as UTF-8");
  }
  check_depth(text);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    bad_format("the JSON is not valid at byte " + std::to_string(error.byte) + " of " +
               std::to_string(text.size()));
  } catch (const Json::exception&) {
    bad_format("the JSON has a number that is out of range");
  }
}

void check_name(std::string_view name, std::string_view kind) {
  if (name.empty()) refuse("a " + std::string(kind) + " has no name");
  const Json json(name);
  const std::string shown = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (name.find('\0') != std::string_view::npos ||
      shown != json.dump(-1, ' ', false, Json::error_handler_t::ignore)) {
    refuse("the name of " + std::string(kind) + " " + shown + " is not UTF-8 text");
  }
}

Json number_json(double value) { return value == INFINITY ? Json("inf") : Json(value); }

void Field::fail(const std::string& fault) const {
  bad_format((place_.empty() ? "the JSON" : "'" + place_ + "'") + " " + fault);
}

bool Field::has(const std::string& key) const {
  if (!value_->is_object()) fail("is not an object");
  return value_->contains(key);
}

Field Field::operator[](const std::string& key) const {
  if (!has(key)) fail("has no '" + key + "'");
  return Field((*value_)[key], place_.empty() ? key : place_ + "." + key);
}

std::vector<Field> Field::items() const {
  if (!value_->is_array()) fail("is not a list");
  std::vector<Field> items;
  items.reserve(value_->size());
  for (const Json& item : *value_)
    items.emplace_back(item, place_ + "[" + std::to_string(items.size()) + "]");
  return items;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  if (!value_->is_object()) fail("is not an object");
  std::vector<std::pair<std::string, Field>> members;
  members.reserve(value_->size());
  for (const auto& member : value_->items())
    members.emplace_back(member.key(), (*this)[member.key()]);
  return members;
}

bool Field::flag() const {
  if (!value_->is_boolean()) fail("is not true or false");
  return value_->get<bool>();
}

double Field::number() const {
  if (value_->is_string() && text() == "inf") return INFINITY;
  if (!value_->is_number()) fail("is not a number");
  return value_->get<double>();
}

std::int64_t Field::whole() const {
  const double value = number();
  if (std::abs(value) > 0x1p53 || value != std::floor(value))
    fail("is not a whole number within 2^53");
  if (value < 0) fail("is negative");
  return static_cast<std::int64_t>(value);
}

const std::string& Field::text() const {
  if (!value_->is_string()) fail("is not a string");
  return value_->get_ref<const std::string&>();
}

void Field::check_version(std::int64_t known) const {
  const Field version = (*this)["version"];
  if (version.whole() == 0) version.fail("is 0");
  if (version.whole() <= known) return;
  bad_format("its format version is " + std::to_string(version.whole()) +
             ", but this mpx reads up to " + std::to_string(known) + "; load it with a newer mpx");
}

}  // namespace mpx::detail
