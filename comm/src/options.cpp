#include "mpx/options.hpp"

#include <array>

#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 4> kAlgorithms = {
    {{"auto", "automatic"}, {"shm"}, {"doubling"}, {"direct"}}};
constexpr std::array<detail::Names, 1> kWires = {{{"exact"}}};

}  // namespace

std::string_view to_string(Algorithm algorithm) {
  return detail::canonical_name(kAlgorithms, "algorithm", static_cast<std::size_t>(algorithm));
}

std::string_view to_string(Wire wire) {
  return detail::canonical_name(kWires, "wire", static_cast<std::size_t>(wire));
}

Algorithm parse_algorithm(std::string_view name) {
  return static_cast<Algorithm>(detail::parse_name(kAlgorithms, "algorithm", name));
}

Wire parse_wire(std::string_view name) {
  return static_cast<Wire>(detail::parse_name(kWires, "wire", name));
}

}  // namespace mpx
