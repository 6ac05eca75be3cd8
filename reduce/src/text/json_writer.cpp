#include "reduce/json_writer.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "reduce/arguments.hpp"

namespace mpx::detail {

// Only for single numbers and strings, whose destructor allocates nothing.
using Json = nlohmann::json;

void check_name(std::string_view name, std::string_view kind) {
  if (name.empty()) reject("a " + std::string(kind) + " has no name");
  const Json json(name);
  const std::string shown = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (name.find('\0') != std::string_view::npos ||
      shown != json.dump(-1, ' ', false, Json::error_handler_t::ignore)) {
    reject("the name of " + std::string(kind) + " " + shown + " is not UTF-8 text");
  }
}

void JsonWriter::add(std::string_view token, bool on_new_line) {
  const char last = text_.empty() ? ':' : text_.back();
  if (last != ':' && last != '[' && last != '{') text_ += ',';
  if (lines_ && !text_.empty() && last == ':') text_ += ' ';
  if (lines_ && last != ':' && on_new_line) text_.append("\n").append(depth_, ' ');
  text_ += token;
}

void JsonWriter::add_number(double number) {
  number == INFINITY ? add_text("inf") : add(Json(number).dump());
}

void JsonWriter::add_text(std::string_view text, bool on_new_line) {
  add(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace), on_new_line);
}

JsonWriter& JsonWriter::key(std::string_view name) {
  add_text(name, /*on_new_line=*/true);
  text_ += ':';
  return *this;
}

void JsonWriter::open_object() {
  add("{", /*on_new_line=*/true);
  ++depth_;
}

void JsonWriter::close_object() {
  --depth_;
  if (lines_ && text_.back() != '{') text_.append("\n").append(depth_, ' ');
  text_ += '}';
}

}  // namespace mpx::detail
