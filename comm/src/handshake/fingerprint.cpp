#include "comm/fingerprint.hpp"

#include <xxhash.h>

#include <bit>

#include "reduce/arguments.hpp"

namespace mpx::detail {

void Fingerprint::about(std::string_view kind, std::string_view name) {
  if (!explains()) return;
  subject_ = kind.empty() ? "" : " of " + std::string(kind);
  if (!name.empty()) subject_.append(" '").append(name).append("'");
}

void Fingerprint::add(std::string_view name, std::string_view value) {
  add(name, XXH3_64bits(value.data(), value.size()), [&] { return value; });
}

void Fingerprint::add(std::string_view name, double value) {
  if (value == 0) value = 0;  // Without its sign.
  add(name, std::bit_cast<std::uint64_t>(value), [&] { return number_text(value); });
}

std::uint64_t Fingerprint::hash() const { return XXH3_64bits(words_.data(), words().size_bytes()); }

}  // namespace mpx::detail
