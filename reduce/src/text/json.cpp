#include "reduce/json.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>

namespace mpx::detail {
namespace {

using Kind = Document::Kind;

// A limit on nesting, so that readers that recurse cannot overflow the stack.
constexpr std::size_t kDeepest = 32;
// A text may have this many keys and values, or one for every so many bytes.
constexpr std::size_t kAlwaysAllowed = std::size_t{1} << 22;
constexpr std::size_t kLeastBytesEach = 4;

// An upper bound on the number of keys and values.
std::size_t count_nodes(std::string_view text) {
  std::size_t nodes = 1;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++i;
    if (!quoted && (c == ',' || c == ':' || c == '[' || c == '{')) ++nodes;
  }
  return nodes;
}

}  // namespace

void bad_format(const std::string& message) { throw Error(ErrorCode::format, message); }

class Document::Builder final : public nlohmann::json::json_sax_t {
 public:
  Builder(Document& document, std::size_t bytes)
      : nodes_(document.nodes_), texts_(document.texts_), bytes_(bytes) {}

  bool null() override { return add(Kind::null, 0); }
  bool boolean(bool value) override { return add(Kind::flag, value ? 1 : 0); }
  bool number_integer(number_integer_t value) override { return add_number(value); }
  bool number_unsigned(number_unsigned_t value) override { return add_number(value); }
  bool number_float(double value, const string_t& /*text*/) override { return add_number(value); }
  bool string(string_t& text) override {
    nodes_.push_back({Kind::text, static_cast<std::uint32_t>(text.size()), {}});
    nodes_.back().start = texts_.size();
    texts_ += text;
    return true;
  }
  bool key(string_t& text) override { return string(text); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Kind::object); }
  bool start_array(std::size_t /*size*/) override { return open(Kind::list); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    constexpr int kOverflow = 406;
    if (error.id == kOverflow) bad_format("the JSON has a number that is out of range");
    bad_format("the JSON is not valid at byte " + std::to_string(position) + " of " +
               std::to_string(bytes_));
  }

 private:
  bool add(Kind kind, double number) {
    nodes_.push_back({kind, 0, {number}});
    return true;
  }
  template <class Number>
  bool add_number(Number value) {
    return add(Kind::number, static_cast<double>(value));
  }
  bool open(Kind kind) {
    if (depth_ == kDeepest) bad_format("the JSON is nested too deeply");
    open_[depth_++] = nodes_.size();
    return add(kind, 0);
  }
  bool close() {
    const std::size_t index = open_[--depth_];
    nodes_[index].size = static_cast<std::uint32_t>(nodes_.size() - index - 1);
    return true;
  }

  std::vector<Node>& nodes_;
  std::string& texts_;
  std::size_t bytes_;
  std::array<std::size_t, kDeepest> open_ = {};
  std::size_t depth_ = 0;
};

Document::Document(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    bad_format("the JSON is in UTF-16; save it as UTF-8");
  if (text.size() > std::numeric_limits<std::uint32_t>::max()) bad_format("the JSON is over 4 GiB");
  const std::size_t nodes = count_nodes(text);
  if (nodes > std::max(kAlwaysAllowed, text.size() / kLeastBytesEach)) {
    bad_format("the JSON has too many values for its " + std::to_string(text.size()) +
               " bytes to be a file that mpx reads");
  }
  nodes_.reserve(nodes);
  Builder builder(*this, text.size());
  nlohmann::json::sax_parse(text, &builder);
}

std::string Field::place() const {
  std::string place;
  for (Field within(document_, 0); within.index_ != index_;) {
    const bool keyed = within.kind() == Kind::object;
    std::size_t position = 0;
    Field child(document_, within.index_ + (keyed ? 2 : 1));
    for (; child.after() <= index_; ++position) child.index_ = child.after() + (keyed ? 1 : 0);
    if (keyed) {
      place.append(place.empty() ? "" : ".").append(Field(document_, child.index_ - 1).text());
    } else {
      place.append("[").append(std::to_string(position)).append("]");
    }
    within = child;
  }
  return place;
}

void Field::fail(const std::string& fault) const {
  bad_format((index_ == 0 ? "the JSON" : "'" + place() + "'") + " " + fault);
}

bool Field::has(std::string_view key) const {
  bool found = false;
  for (const Member& member : members()) found = found || member.first == key;
  return found;
}

Field Field::operator[](std::string_view key) const {
  std::optional<Field> last;
  for (const auto& [name, value] : members()) {
    if (name == key) last = value;
  }
  if (!last) fail("has no '" + std::string(key) + "'");
  return *last;
}

Field::Children<Field> Field::items() const {
  if (kind() != Kind::list) fail("is not a list");
  return Children<Field>(*this);
}

Field::Children<Field::Member> Field::members() const {
  if (kind() != Kind::object) fail("is not an object");
  return Children<Member>(*this);
}

bool Field::flag() const {
  if (kind() != Kind::flag) fail("is not true or false");
  return node().number != 0;
}

double Field::number() const {
  if (kind() == Kind::text && text() == "inf") return INFINITY;
  if (kind() != Kind::number) fail("is not a number");
  return node().number;
}

std::int64_t Field::whole() const {
  const double value = number();
  if (std::abs(value) > 0x1p53 || value != std::floor(value))
    fail("is not a whole number within 2^53");
  if (value < 0) fail("is negative");
  return static_cast<std::int64_t>(value);
}

std::string_view Field::text() const {
  if (kind() != Kind::text) fail("is not a string");
  return std::string_view(document_->texts_).substr(node().start, node().size);
}

std::vector<std::size_t> Field::wholes() const {
  std::vector<std::size_t> numbers;
  for (const Field& item : items()) numbers.push_back(item.whole());
  return numbers;
}

void Field::check_version(std::int64_t known) const {
  const Field version = (*this)["version"];
  if (version.whole() == 0) version.fail("is 0");
  if (version.whole() <= known) return;
  bad_format("its format version is " + std::to_string(version.whole()) +
             ", but this mpx reads up to " + std::to_string(known) + "; load it with a newer mpx");
}

}  // namespace mpx::detail
