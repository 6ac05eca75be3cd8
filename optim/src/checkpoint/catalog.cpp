#include "checkpoint/catalog.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <sstream>

#include "reduce/arguments.hpp"

namespace mpx::detail {
namespace {

constexpr std::string_view kModelIndex = "mpx model";
constexpr std::size_t kLargestIndex = std::size_t{64} << 20;
// What mpx.torch appends to a parameter's name, and what torch.compile puts into it.
constexpr std::string_view kAxes = " with axes (";
constexpr std::string_view kCompiled = "_orig_mod.";

template <class Stored>
std::map<std::string_view, const Stored*> by_name(const std::vector<Stored>& list) {
  std::map<std::string_view, const Stored*> found;
  for (const Stored& stored : list) found[stored.name] = &stored;
  return found;
}

// The order of the axes that mpx.torch appended to the name. Empty unless it is a permutation.
std::vector<std::size_t> axes_in(const std::string& name, std::size_t dimensions) {
  const std::size_t start = name.rfind(kAxes);
  if (start == std::string::npos) return {};
  std::istringstream list(name.substr(start + kAxes.size()));
  std::vector<std::size_t> axes;
  for (std::size_t axis = 0; list >> axis; list.ignore()) axes.push_back(axis);
  while (axes.size() < dimensions) axes.push_back(axes.size());  // A complex number's two parts.
  std::vector<std::size_t> all(dimensions);
  std::iota(all.begin(), all.end(), 0);
  return std::ranges::is_permutation(axes, all) ? axes : std::vector<std::size_t>();
}

void add_parameter(const StoredParameter& parameter, bool masters, Catalog& catalog) {
  const DType dtype = masters ? DType::fp32 : parameter.dtype.value_or(DType::fp32);
  const std::vector shape = parameter.shape.value_or(std::vector{parameter.count});
  const std::vector axes = axes_in(parameter.name, shape.size());
  std::string name =
      parameter.name.substr(0, axes.empty() ? std::string::npos : parameter.name.rfind(kAxes));
  for (std::size_t at = 0; (at = name.find(kCompiled)) != std::string::npos;)
    name.erase(at, kCompiled.size());
  catalog.weights.push_back(
      {name, std::string(tensor_type(dtype)), shape, parameter.count * width(dtype)});
  catalog.sources.push_back({.parameter = &parameter, .dtype = dtype, .axes = axes});
}

void add_indexed(const Field& index, const Manifest& manifest, bool masters, Catalog& catalog) {
  const auto parameters = by_name(manifest.parameters);
  const auto buffers = by_name(manifest.buffers);
  const auto named = [](const auto& known, const Field& name) {
    if (!known.contains(name.text())) name.fail("names nothing that the checkpoint has");
    return known.at(name.text());
  };
  index.check_version(1);
  for (const auto& [name, entry] : index["tensors"].members()) {
    if (entry.has("parameter")) {
      add_parameter(*named(parameters, entry["parameter"]), masters, catalog);
    } else {
      const StoredBuffer* const buffer = named(buffers, entry["buffer"]);
      catalog.weights.push_back(
          {.name = {}, .type = {}, .bytes = buffer->counts[0] * width(buffer->dtype)});
      catalog.sources.push_back({.buffer = buffer});
    }
    StoredWeights& added = catalog.weights.back();
    added.name = name;
    if (entry.has("parameter") && !entry.has("dtype")) continue;
    added.type = entry["dtype"].text();
    added.shape = entry["shape"].wholes();
  }
}

void check_weights(const StoredWeights& weights, std::set<std::string_view>& names) {
  auto bytes = static_cast<double>(tensor_width(weights.type));
  const bool known = bytes != 0;
  for (const std::size_t extent : weights.shape) bytes *= static_cast<double>(extent);
  if (!known || bytes != static_cast<double>(weights.bytes))
    bad_format("the type and the shape of '" + weights.name + "' do not fit its bytes");
  if (!names.insert(weights.name).second)
    bad_format("two tensors are named '" + weights.name + "'");
}

}  // namespace

Catalog catalog_of(const Manifest& manifest, ShardReader& reader, bool masters) {
  Catalog catalog;
  const auto index = std::ranges::find(manifest.buffers, kModelIndex, &StoredBuffer::name);
  if (index != manifest.buffers.end() && index->dtype == DType::uint8 && !index->per_rank) {
    if (index->counts[0] > kLargestIndex)
      bad_format("the list of the model's tensors is over 64 MiB");
    std::string text(index->counts[0], ' ');
    reader.read(0, buffer_tensor(kModelIndex, DType::uint8, text.size()), 0, text.size(),
                text.data());
    about([] { return "buffer '" + std::string(kModelIndex) + "'"; },
          [&] { add_indexed(Field(Document(text)), manifest, masters, catalog); });
  } else {
    for (const StoredParameter& parameter : manifest.parameters)
      add_parameter(parameter, masters, catalog);
  }
  std::set<std::string_view> names;
  for (const StoredWeights& weights : catalog.weights) check_weights(weights, names);
  return catalog;
}

}  // namespace mpx::detail
