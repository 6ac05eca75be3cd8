#include "mpx/options.hpp"

#include <array>

#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 6> kAlgorithms = {
    {{"auto", "automatic"}, {"shm"}, {"doubling"}, {"direct"}, {"two_level"}, {"peer"}}};
constexpr std::array<detail::Names, 3> kCompress = {
    {{"auto", "automatic"}, {"on", "1 true yes"}, {"off", "0 false no"}}};
constexpr std::array kAllWires = {Wire::exact, Wire::bf16, Wire::fp16,
                                  Wire::mxfp8, Wire::fp8,  Wire::int8};
constexpr std::array<detail::Names, kAllWires.size()> kWires = {{{"exact"},
                                                                 {"bf16", "bfloat16"},
                                                                 {"fp16", "half float16 f16"},
                                                                 {"mxfp8"},
                                                                 {"fp8", "float8 f8 e4m3 e4m3fn"},
                                                                 {"int8", "i8"}}};

}  // namespace

std::span<const Wire> all_wires() { return kAllWires; }

std::string_view to_string(Algorithm algorithm) {
  return detail::canonical_name(kAlgorithms, "algorithm", static_cast<std::size_t>(algorithm));
}

std::string_view to_string(Wire wire) {
  return detail::canonical_name(kWires, "wire", static_cast<std::size_t>(wire));
}

std::string_view to_string(Compress compress) {
  return detail::canonical_name(kCompress, "compress mode", static_cast<std::size_t>(compress));
}

Compress parse_compress(std::string_view name) {
  return static_cast<Compress>(detail::parse_name(kCompress, "compress mode", name));
}

Algorithm parse_algorithm(std::string_view name) {
  return static_cast<Algorithm>(detail::parse_name(kAlgorithms, "algorithm", name));
}

Wire parse_wire(std::string_view name) {
  return static_cast<Wire>(detail::parse_name(kWires, "wire", name));
}

}  // namespace mpx
