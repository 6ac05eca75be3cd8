// Reading JSON that may be damaged. Every fault is an Error with the code `format`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "mpx/error.hpp"

namespace mpx::detail {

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

// nlohmann-json parses the text, but its tree is not used: that takes up to 30 times the text's
// size, and its destructor allocates, which ends a process that is short of memory. These are the
// values in the order of the text, in 16 bytes each.
class Document {
 public:
  // Accepts a UTF-8 byte-order mark. Refuses deep nesting, and more values than a real file has.
  explicit Document(std::string_view text);

  enum class Kind : std::uint8_t { null, flag, number, text, list, object };

 private:
  friend class Field;
  class Builder;
  struct Node {
    Kind kind;
    std::uint32_t size;  // A text's bytes, or the nodes within. An object's are keys and values.
    union {
      double number;
      std::size_t start;  // Of a text.
    };
  };

  std::vector<Node> nodes_;
  std::string texts_;
};

// A value in a document that outlives it. A fault names its place.
class Field {
 public:
  using Member = std::pair<std::string_view, Field>;

  // What a list or an object holds, in order.
  template <class Item>
  class Children {
   public:
    [[nodiscard]] Children begin() const { return *this; }
    [[nodiscard]] std::size_t end() const { return end_; }
    bool operator==(std::size_t position) const { return at_ == position; }
    void operator++() { at_ = value().after(); }
    Item operator*() const {
      if constexpr (kKeyed) {
        return {Field(document_, at_).text(), value()};
      } else {
        return value();
      }
    }

   private:
    friend class Field;
    static constexpr bool kKeyed = std::is_same_v<Item, Member>;
    explicit Children(const Field& parent)
        : document_(parent.document_), at_(parent.index_ + 1), end_(parent.after()) {}
    [[nodiscard]] Field value() const { return {document_, at_ + (kKeyed ? 1 : 0)}; }

    const Document* document_;
    std::size_t at_;
    std::size_t end_;
  };

  explicit Field(const Document& document) : Field(&document, 0) {}

  [[nodiscard]] Document::Kind kind() const { return node().kind; }
  // These two go through all members.
  [[nodiscard]] bool has(std::string_view key) const;
  Field operator[](std::string_view key) const;
  [[nodiscard]] Children<Field> items() const;
  [[nodiscard]] Children<Member> members() const;

  [[nodiscard]] bool flag() const;
  // JSON has no infinity, so that is the string "inf".
  [[nodiscard]] double number() const;
  // From 0 to 2^53, however it is spelt, since some tools write 2000 as 2000.0.
  [[nodiscard]] std::int64_t whole() const;
  [[nodiscard]] std::string_view text() const;
  // A list of whole numbers.
  [[nodiscard]] std::vector<std::size_t> wholes() const;

  // Refuses a `version` that is newer than `known`.
  void check_version(std::int64_t known) const;
  [[noreturn]] void fail(const std::string& fault) const;

 private:
  Field(const Document* document, std::size_t index) : document_(document), index_(index) {}
  [[nodiscard]] const Document::Node& node() const { return document_->nodes_[index_]; }
  // The index of the first node that is not part of it.
  [[nodiscard]] std::size_t after() const {
    return index_ + 1 + (kind() >= Document::Kind::list ? node().size : 0);
  }
  [[nodiscard]] std::string place() const;

  const Document* document_;
  std::size_t index_;
};

}  // namespace mpx::detail
