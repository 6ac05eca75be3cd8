#include "checkpoint/manifest.hpp"

#include <xxhash.h>

#include <array>
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <set>
#include <type_traits>

#include "checkpoint/directory.hpp"
#include "options.hpp"
#include "reduce/arguments.hpp"

namespace mpx::detail {
namespace {

constexpr std::string_view kFormat = "mpx-checkpoint";
constexpr std::size_t kDigits = 16;

// It depends on the values alone: not on spaces, the order of keys, or how a number is spelt.
void append_canonical(const Json& value, std::string& form, bool top = false) {
  const auto append = [&](char tag, auto word) {
    form.append(1, tag).append(reinterpret_cast<const char*>(&word), sizeof word);
  };
  const auto append_text = [&](const std::string& text) {
    append('s', std::uint64_t{text.size()});
    form += text;
  };
  if (value.is_number()) return append('n', value.get<double>() + 0.0);
  if (value.is_string()) return append_text(value.get_ref<const std::string&>());
  if (!value.is_structured())
    return form.push_back(value.is_null() ? '0' : value.get<bool>() ? 't' : 'f');
  form.push_back(value.is_object() ? '{' : '[');
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (top && item.key() == "checksum") continue;
    if (value.is_object()) append_text(item.key());
    append_canonical(*item, form);
  }
  form.push_back(value.is_object() ? '}' : ']');
}

template <class T>
Json value_json(T value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value;
  } else {
    return number_json(value);
  }
}

void read_value(const Field& field, bool& value) { value = field.flag(); }
void read_value(const Field& field, double& value) { value = field.number(); }

std::uint64_t read_digits(const Field& field, std::string_view digits, int base) {
  std::uint64_t value = 0;
  const auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (error != std::errc() || end != digits.data() + digits.size())
    field.fail("is not made of digits");
  return value;
}

std::string checksums_text(const Checksums& checksums) {
  std::string text;
  for (const std::uint64_t value : checksums) text += hex(value);
  return text;
}

Checksums read_checksums(const Field& field) {
  const std::string_view text = field.text();
  Checksums checksums;
  for (std::size_t at = 0; at < text.size(); at += kDigits)
    checksums.push_back(read_digits(field, text.substr(at, kDigits), 16));
  return checksums;
}

Json options_json(const AdamWOptions& options) {
  Json json = {{"groups", Json::object()},
               {"norm_type", number_json(options.norm_type)},
               {"accum", to_string(options.accum)},
               {"wire", to_string(options.wire)},
               {"state", to_string(options.state)},
               {"block_size", options.block_size},
               {"seed", std::to_string(options.seed)}};
  if (options.max_grad_norm) json["max_grad_norm"] = number_json(*options.max_grad_norm);
  for_each_hyperparameter([&](const char* name, auto value) { json[name] = value_json(value); },
                          options);
  for (const auto& [group, own] : options.groups) {
    Json& entry = json["groups"][group] = Json::object();
    for_each_hyperparameter(
        [&](const char* name, auto value) {
          if (value) entry[name] = value_json(*value);
        },
        own);
  }
  return json;
}

AdamWOptions read_options(const Field& stored) {
  AdamWOptions options;
  options.norm_type = stored["norm_type"].number();
  options.accum = parse_dtype(stored["accum"].text());
  options.wire = parse_wire(stored["wire"].text());
  options.state = parse_state_format(stored["state"].text());
  options.block_size = stored["block_size"].whole();
  options.seed = read_digits(stored["seed"], stored["seed"].text(), 10);
  if (stored.has("max_grad_norm")) options.max_grad_norm = stored["max_grad_norm"].number();
  for_each_hyperparameter([&](const char* name, auto& value) { read_value(stored[name], value); },
                          options);
  for (const auto& member : stored["groups"].members()) {
    const Field& entry = member.second;
    for_each_hyperparameter(
        [&](const char* name, auto& value) {
          if (entry.has(name)) read_value(entry[name], value.emplace());
        },
        options.groups[member.first]);
  }
  check_options(options);
  return options;
}

Json parameter_json(const StoredParameter& parameter) {
  Json parts = Json::array();
  for (const Part& part : parameter.parts)
    parts.push_back({{"first", part.first}, {"count", part.count}, {"shard", part.owner}});
  return {{"name", parameter.name},   {"count", parameter.count},
          {"group", parameter.group}, {"state", to_string(parameter.state)},
          {"steps", parameter.steps}, {"parts", std::move(parts)}};
}

StoredParameter read_parameter(const Field& stored, const Manifest& manifest) {
  StoredParameter parameter{
      stored["name"].text(), static_cast<std::size_t>(stored["count"].whole()),
      stored["group"].text(), parse_state_format(stored["state"].text()), stored["steps"].whole()};
  hyperparameters(manifest.options, parameter.group);
  const std::size_t block_size =
      MomentFormats(parameter.state, manifest.options.block_size, false).formats[0].block_size;
  std::size_t covered = 0;
  for (const Field& part : stored["parts"].items()) {
    const std::size_t count = part["count"].whole();
    if (std::cmp_not_equal(part["first"].whole(), covered) || covered % block_size != 0 ||
        count == 0 || count > parameter.count - covered) {
      part.fail("does not follow the part before it, on the edge of a block");
    }
    if (part["shard"].whole() >= std::ssize(manifest.shards)) part.fail("names no shard");
    parameter.parts.push_back(
        {manifest.parameters.size(), covered, count, static_cast<int>(part["shard"].whole())});
    covered += count;
  }
  if (covered != parameter.count) stored.fail("has parts that do not add up to its count");
  return parameter;
}

StoredBuffer read_buffer(const Field& stored, std::size_t shards) {
  StoredBuffer buffer{stored["name"].text(), parse_dtype(stored["dtype"].text()),
                      stored["per_rank"].flag()};
  for (const Field& count : stored["counts"].items()) buffer.counts.push_back(count.whole());
  if (buffer.counts.size() != (buffer.per_rank ? shards : 1))
    stored.fail("has the wrong number of counts");
  return buffer;
}

Json shard_json(const StoredShard& shard) {
  Json tensors = Json::object();
  for (const auto& [name, checksums] : shard.tensors) tensors[name] = checksums_text(checksums);
  return {{"file", shard.file},
          {"bytes", shard.bytes},
          {"header_bytes", shard.header_bytes},
          {"header", checksums_text(shard.header)},
          {"tensors", std::move(tensors)}};
}

StoredShard read_shard(const Field& stored) {
  StoredShard shard{stored["file"].text(), static_cast<std::size_t>(stored["bytes"].whole()),
                    static_cast<std::size_t>(stored["header_bytes"].whole()),
                    read_checksums(stored["header"])};
  if (!is_own_name(shard.file)) stored["file"].fail("is not the name of a shard");
  for (const auto& [name, checksums] : stored["tensors"].members())
    shard.tensors[name] = read_checksums(checksums);
  return shard;
}

template <class List>
void check_unique(const List& list, const Field& stored) {
  std::set<std::string_view> names;
  for (const auto& entry : list) {
    if (!names.insert(entry.name).second) stored.fail("has the name '" + entry.name + "' twice");
  }
}

bool says_manifest(const Json& json) {
  return json.is_object() && json.contains("format") && json["format"] == kFormat;
}

Manifest read_fields(const Field& stored) {
  Manifest manifest;
  manifest.version = static_cast<int>(stored["version"].whole());
  manifest.options = read_options(stored["options"]);
  for (const Field& shard : stored["shards"].items()) manifest.shards.push_back(read_shard(shard));
  if (manifest.shards.empty()) stored["shards"].fail("is empty");
  for (const Field& entry : stored["parameters"].items())
    manifest.parameters.push_back(read_parameter(entry, manifest));
  for (const Field& entry : stored["buffers"].items())
    manifest.buffers.push_back(read_buffer(entry, manifest.shards.size()));
  check_unique(manifest.parameters, stored["parameters"]);
  check_unique(manifest.buffers, stored["buffers"]);
  if (stored.has("scaler")) manifest.scaler = read_scaler(stored["scaler"], {});
  return manifest;
}

}  // namespace

std::uint64_t checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::string hex(std::uint64_t value) {
  std::array<char, kDigits + 1> text{};
  std::snprintf(text.data(), text.size(), "%016" PRIx64, value);
  return text.data();
}

std::string manifest_checksum(const Json& manifest) {
  std::string form;
  append_canonical(manifest, form, /*top=*/manifest.is_object());
  return hex(checksum(std::as_bytes(std::span(form))));
}

std::string write_manifest(const Manifest& manifest) {
  Json json = {{"format", kFormat},
               {"version", kCheckpointVersion},
               {"options", options_json(manifest.options)},
               {"parameters", Json::array()},
               {"buffers", Json::array()},
               {"shards", Json::array()}};
  for (const StoredParameter& parameter : manifest.parameters)
    json["parameters"].push_back(parameter_json(parameter));
  for (const StoredBuffer& buffer : manifest.buffers) {
    json["buffers"].push_back({{"name", buffer.name},
                               {"dtype", to_string(buffer.dtype)},
                               {"per_rank", buffer.per_rank},
                               {"counts", buffer.counts}});
  }
  for (const StoredShard& shard : manifest.shards) json["shards"].push_back(shard_json(shard));
  if (manifest.scaler) json["scaler"] = scaler_json(*manifest.scaler);
  json["checksum"] = manifest_checksum(json);
  return json.dump(1) + "\n";
}

Manifest read_manifest(std::string_view text) {
  const Json json = parse_json(text);
  if (!says_manifest(json)) bad_format("it is not the manifest of an mpx checkpoint");
  const Field stored(json);
  stored.check_version(kCheckpointVersion);
  if (stored["checksum"].text() != manifest_checksum(json))
    bad_format("its checksum is wrong, so a value in it was changed");
  return as_stored([&] { return read_fields(stored); });
}

Claim claim_of(std::string_view text) {
  try {
    return says_manifest(parse_json(text)) ? Claim::manifest : Claim::foreign;
  } catch (const Error&) {
    return Claim::not_json;
  }
}

std::string write_shard_entry(const StoredShard& shard) { return shard_json(shard).dump(); }

StoredShard read_shard_entry(std::string_view text) {
  const Json json = parse_json(text);
  return read_shard(Field(json));
}

}  // namespace mpx::detail
