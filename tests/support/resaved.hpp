#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace mpx::test {

// With keys in reverse order, and whole numbers written with a point or without.
inline nlohmann::ordered_json respelled(const nlohmann::json& value, bool with_point) {
  if (value.is_number()) {
    const double number = value;
    const auto whole = static_cast<std::int64_t>(number < 1e15 ? number : 0);
    return with_point || static_cast<double>(whole) != number ? nlohmann::ordered_json(number)
                                                              : nlohmann::ordered_json(whole);
  }
  if (!value.is_structured() || value.empty()) return value;
  nlohmann::ordered_json result;
  if (value.is_array()) {
    for (const nlohmann::json& item : value) result.push_back(respelled(item, with_point));
  } else {
    for (auto item = value.rbegin(); item != value.rend(); ++item)
      result[item.key()] = respelled(*item, with_point);
  }
  return result;
}

// A JSON text as it is, and as editors and other tools save it again.
inline std::vector<std::string> resaved(const std::string& text) {
  const nlohmann::json json = nlohmann::json::parse(text);
  std::string windows = "\xEF\xBB\xBF";
  for (const char c : json.dump(4) + "\n") windows.append(c == '\n' ? "\r" : "").push_back(c);
  return {text, windows, respelled(json, true).dump(1, '\t', /*ensure_ascii=*/true),
          respelled(json, false).dump()};
}

}  // namespace mpx::test
