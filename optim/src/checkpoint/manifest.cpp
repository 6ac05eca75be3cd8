#include "checkpoint/manifest.hpp"

#include <xxhash.h>

#include <array>
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <set>

#include "checkpoint/directory.hpp"
#include "state/options.hpp"

namespace mpx::detail {
namespace {

constexpr std::string_view kFormat = "mpx-checkpoint";
constexpr std::size_t kDigits = 16;

// The canonical form depends only on the values, not on spaces, key order or number formatting.
void append_canonical(const Field& value, std::string& form, bool top = false) {
  const auto append = [&](char tag, auto word) {
    form.append(1, tag).append(reinterpret_cast<const char*>(&word), sizeof word);
  };
  const auto append_text = [&](std::string_view text) {
    append('s', std::uint64_t{text.size()});
    form += text;
  };
  switch (value.kind()) {
    case Document::Kind::null: return form.push_back('0');
    case Document::Kind::flag: return form.push_back(value.flag() ? 't' : 'f');
    case Document::Kind::number: return append('n', value.number() + 0.0);
    case Document::Kind::text: return append_text(value.text());
    case Document::Kind::list:
      form.push_back('[');
      for (const Field& item : value.items()) append_canonical(item, form);
      return form.push_back(']');
    case Document::Kind::object: break;
  }
  std::map<std::string_view, Field> sorted;
  for (const auto& [key, member] : value.members()) sorted.insert_or_assign(key, member);
  if (top) sorted.erase("checksum");
  form.push_back('{');
  for (const auto& [key, member] : sorted) {
    append_text(key);
    append_canonical(member, form);
  }
  form.push_back('}');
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

template <class List, class Write>
void write_objects(JsonWriter& json, std::string_view key, const List& list, const Write& write) {
  json.key(key).list([&] {
    for (const auto& item : list) json.object([&] { write(json, item); });
  });
}

void write_options(JsonWriter& json, const AdamWOptions& options) {
  const auto write = [&](const char* name, const auto& value) { json.member(name, value); };
  const auto write_if_set = [&](const char* name, auto value) {
    if (value) write(name, *value);
  };
  for_each_hyperparameter(write, options);
  json.key("groups").object([&] {
    for (const auto& group : options.groups)
      json.key(group.first).object([&] { for_each_hyperparameter(write_if_set, group.second); });
  });
  write_if_set("max_grad_norm", options.max_grad_norm);
  write("norm_type", options.norm_type);
  write("accum", to_string(options.accum));
  write("wire", to_string(options.wire));
  write("state", to_string(options.state));
  write("block_size", options.block_size);
  write("seed", std::to_string(options.seed));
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
        options.groups[std::string(member.first)]);
  }
  check_options(options);
  return options;
}

void write_parameter(JsonWriter& json, const StoredParameter& parameter) {
  json.member("name", parameter.name);
  json.member("count", parameter.count);
  if (parameter.shape) json.member("shape", *parameter.shape);
  if (parameter.dtype) json.member("dtype", to_string(*parameter.dtype));
  json.member("group", parameter.group);
  json.member("state", to_string(parameter.state));
  json.member("steps", parameter.steps);
  write_objects(json, "parts", parameter.parts, [](JsonWriter& within, const Part& part) {
    within.member("first", part.first);
    within.member("count", part.count);
    within.member("shard", part.owner);
  });
}

StoredParameter read_parameter(const Field& stored, const Manifest& manifest) {
  StoredParameter parameter;
  parameter.name = stored["name"].text();
  parameter.count = stored["count"].whole();
  if (stored.has("shape")) parameter.shape = stored["shape"].wholes();
  if (stored.has("dtype")) parameter.dtype = parse_dtype(stored["dtype"].text());
  parameter.group = stored["group"].text();
  parameter.state = parse_state_format(stored["state"].text());
  parameter.steps = stored["steps"].whole();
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

void write_buffer(JsonWriter& json, const StoredBuffer& buffer) {
  json.member("name", buffer.name);
  json.member("dtype", to_string(buffer.dtype));
  json.member("per_rank", buffer.per_rank);
  json.member("counts", buffer.counts);
}

StoredBuffer read_buffer(const Field& stored, std::size_t shards) {
  StoredBuffer buffer{std::string(stored["name"].text()), parse_dtype(stored["dtype"].text()),
                      stored["per_rank"].flag(), stored["counts"].wholes()};
  if (buffer.counts.size() != (buffer.per_rank ? shards : 1))
    stored.fail("has the wrong number of counts");
  return buffer;
}

void write_shard_entry(JsonWriter& json, const StoredShard& shard) {
  json.member("file", shard.file);
  json.member("bytes", shard.bytes);
  json.member("header_bytes", shard.header_bytes);
  json.member("header", checksums_text(shard.header));
  json.key("tensors").object([&] {
    for (const auto& [name, checksums] : shard.tensors)
      json.member(name, checksums_text(checksums));
  });
}

StoredShard read_shard_entry(const Field& stored) {
  StoredShard shard{
      std::string(stored["file"].text()), static_cast<std::size_t>(stored["bytes"].whole()),
      static_cast<std::size_t>(stored["header_bytes"].whole()), read_checksums(stored["header"])};
  if (!is_own_name(shard.file)) stored["file"].fail("is not the name of a shard");
  for (const auto& [name, checksums] : stored["tensors"].members())
    shard.tensors[std::string(name)] = read_checksums(checksums);
  return shard;
}

template <class List>
void check_unique(const List& list, const Field& stored) {
  std::set<std::string_view> names;
  for (const auto& entry : list) {
    if (!names.insert(entry.name).second) stored.fail("has the name '" + entry.name + "' twice");
  }
}

bool says_manifest(const Field& json) {
  return json.kind() == Document::Kind::object && json.has("format") &&
         json["format"].kind() == Document::Kind::text && json["format"].text() == kFormat;
}

Manifest read_fields(const Field& stored) {
  Manifest manifest;
  manifest.version = static_cast<int>(stored["version"].whole());
  manifest.options = read_options(stored["options"]);
  for (const Field& shard : stored["shards"].items())
    manifest.shards.push_back(read_shard_entry(shard));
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

std::string manifest_checksum(const Field& manifest) {
  std::string form;
  append_canonical(manifest, form, /*top=*/true);
  return hex(checksum(std::as_bytes(std::span(form))));
}

std::string write_manifest(const Manifest& manifest) {
  const std::string blank(kDigits, '0');
  JsonWriter json(/*lines=*/true);
  json.object([&] {
    json.member("format", kFormat);
    json.member("version", kCheckpointVersion);
    json.member("checksum", blank);
    json.key("options").object([&] { write_options(json, manifest.options); });
    write_objects(json, "parameters", manifest.parameters, write_parameter);
    write_objects(json, "buffers", manifest.buffers, write_buffer);
    write_objects(json, "shards", manifest.shards, write_shard_entry);
    if (manifest.scaler) write_scaler(json.key("scaler"), *manifest.scaler);
  });
  std::string text = json.take() + "\n";
  text.replace(text.find(blank), kDigits, manifest_checksum(Field(Document(text))));
  return text;
}

Manifest read_manifest(std::string_view text) {
  const Document json(text);
  const Field stored(json);
  if (!says_manifest(stored)) bad_format("it is not the manifest of an mpx checkpoint");
  stored.check_version(kCheckpointVersion);
  if (stored["checksum"].text() != manifest_checksum(stored))
    bad_format("its checksum is wrong, so a value in it was changed");
  return as_stored([&] { return read_fields(stored); });
}

Claim claim_of(std::string_view text) {
  try {
    return says_manifest(Field(Document(text))) ? Claim::manifest : Claim::foreign;
  } catch (const Error&) {
    return Claim::not_json;
  }
}

std::string write_report(const ShardReport& report) {
  JsonWriter json;
  json.object([&] {
    write_shard_entry(json, report.shard);
    json.member("buffer_counts", report.buffer_counts);
  });
  return json.take();
}

ShardReport read_report(std::string_view text) {
  const Document json(text);
  ShardReport report;
  report.shard = read_shard_entry(Field(json));
  report.buffer_counts = Field(json)["buffer_counts"].wholes();
  return report;
}

}  // namespace mpx::detail
