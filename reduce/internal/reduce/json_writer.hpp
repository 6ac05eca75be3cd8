// Writing JSON straight to text. json.hpp says why there is no tree.
#pragma once

#include <concepts>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

namespace mpx::detail {

// Throws invalid_argument unless `name` can be stored: UTF-8, not empty, and with no NUL.
void check_name(std::string_view name, std::string_view kind);

class JsonWriter {
 public:
  // With `lines`, each member and each object in a list has a line of its own.
  explicit JsonWriter(bool lines = false) : lines_(lines) {}

  // A flag, a number, a text or a range of those. Infinity is written as "inf".
  template <class T>
  void value(const T& given) {
    if constexpr (std::same_as<T, bool>) {
      add(given ? "true" : "false");
    } else if constexpr (std::integral<T>) {
      add(std::to_string(given));
    } else if constexpr (std::floating_point<T>) {
      add_number(given);
    } else if constexpr (std::convertible_to<T, std::string_view>) {
      add_text(given);
    } else {
      list([&] {
        for (const std::ranges::range_value_t<T>& item : given) value(item);
      });
    }
  }

  // These call fill(), which writes the members or the items.
  template <class Fill>
  void object(const Fill& fill) {
    open_object();
    fill();
    close_object();
  }
  template <class Fill>
  void list(const Fill& fill) {
    add("[");
    fill();
    text_ += ']';
  }

  // The value follows.
  JsonWriter& key(std::string_view name);
  template <class T>
  void member(std::string_view name, const T& given) {
    key(name).value(given);
  }

  [[nodiscard]] std::string take() { return std::move(text_); }

 private:
  void add(std::string_view token, bool on_new_line = false);
  void add_number(double number);
  void add_text(std::string_view text, bool on_new_line = false);
  void open_object();
  void close_object();

  bool lines_;
  int depth_ = 0;
  std::string text_;
};

}  // namespace mpx::detail
