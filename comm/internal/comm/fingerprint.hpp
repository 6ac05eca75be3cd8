#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace mpx::detail {

// The values that ranks must agree on, as a word each. They compare a hash of the words, and a
// value becomes text only to explain a disagreement. Each name must follow from the values before
// it, so that where two ranks first differ, they differ in the value of one name.
class Fingerprint {
 public:
  static constexpr std::size_t kNone = ~std::size_t{0};

  // It keeps the name and the text of value number `shown`.
  explicit Fingerprint(std::size_t shown = kNone) : shown_(shown) {}
  [[nodiscard]] bool explains() const { return shown_ != kNone; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& text() const { return text_; }

  // Until the next call, names are followed by "of <kind> '<name>'". An empty kind ends that.
  void about(std::string_view kind, std::string_view name = {});

  void add(std::string_view name, std::string_view value);
  void add(std::string_view name, double value);
  template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
  void add(std::string_view name, T value) {
    add(name, static_cast<std::uint64_t>(value), [&] {
      using std::to_string;
      if constexpr (std::is_same_v<T, bool>)
        return value ? "true" : "false";
      else
        return to_string(value);
    });
  }
  template <class Text>
  void add(std::string_view name, std::uint64_t word, const Text& text) {
    if (words_.size() == shown_) show(name, text);
    words_.push_back(word);
  }

  void clear() { words_.clear(); }
  [[nodiscard]] std::span<const std::uint64_t> words() const { return words_; }
  [[nodiscard]] std::uint64_t hash() const;

 private:
  template <class Text>
  [[gnu::cold, gnu::noinline]] void show(std::string_view name, const Text& text) {
    name_ = std::string(name) + subject_;
    text_ = text();
  }

  std::size_t shown_;
  std::vector<std::uint64_t> words_;
  std::string subject_;
  std::string name_;
  std::string text_;
};

using Describe = std::function<void(Fingerprint&)>;

}  // namespace mpx::detail
