#include "fuzz/readers.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "checkpoint/manifest.hpp"
#include "oracle/thread_network.hpp"
#include "reduce/lossless.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"

namespace mpx::test {
namespace {

using Json = nlohmann::json;

enum Kind : char { manifest, header, shard, scaler_state, packed, kinds };

std::string checksum_of(const std::string& bytes) {
  return detail::hex(detail::checksum(std::as_bytes(std::span(bytes))));
}

// Null unless the library would parse it.
Json json_of(const std::string& text) {
  try {
    const detail::Document checked(text);
    return Json::parse(text);
  } catch (const Error&) {
    return {};
  }
}

// It starts with the raw size. Neither buffer has a byte to spare, so that a sanitizer sees any
// overrun.
bool feed_unpacker(const std::string& input) {
  std::uint16_t size = 0;
  if (input.size() < sizeof size) return false;
  std::memcpy(&size, input.data(), sizeof size);
  const std::span given = std::as_bytes(std::span(input)).subspan(sizeof size);
  std::vector<std::byte> raw(size);
  if (!detail::unpack_losslessly(std::vector(given.begin(), given.end()), raw)) return false;
  std::vector<std::byte> code(detail::packed_bound(size));
  std::vector<std::byte> again(size);
  if (!detail::unpack_losslessly({code.data(), detail::pack_losslessly(raw, code.data())}, again) ||
      again != raw)
    throw std::logic_error("bytes did not survive packing");
  return true;
}

std::string packed_seed() {
  Values values = gaussian(600, 1);
  std::ranges::fill(std::span(values).first(200), 3);
  const std::span raw = std::as_bytes(std::span(values));
  const auto size = static_cast<std::uint16_t>(raw.size());
  std::string code(detail::packed_bound(size), '\0');
  code.resize(detail::pack_losslessly(raw, reinterpret_cast<std::byte*>(code.data())));
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + code;
}

class Target {
 public:
  Target() {
    train(comm_, net_, adam_, 0, 2, &scaler_);
    scaler_.fp8().observe("x", TensorRole::forward, 2);
    scaler_.fp8().update();
    save_checkpoint(folder_.path(), adam_, scaler_, buffers());
    manifest_ = read_file(folder_.manifest());
    shard_path_ = folder_.shard(0);
    shard_ = read_file(shard_path_);
    header_bytes_ = Json::parse(manifest_)["shards"][0]["header_bytes"];
    const auto add = [&](char kind, const std::string& bytes) { seeds.push_back(kind + bytes); };
    add(Kind::manifest, manifest_);
    add(Kind::header, shard_.substr(8, header_bytes_ - 8));
    add(Kind::shard, shard_);
    add(Kind::packed, packed_seed());
    add(Kind::scaler_state, scaler_.save_state());
    add(Kind::scaler_state,
        R"({"scale":8.0,"growth_factor":2.0,"backoff_factor":0.5,"growth_interval":2,"_growth_tracker":0})");
  }

  bool feed(Kind kind, const std::string& bytes) {
    if (kind == Kind::packed) return feed_unpacker(bytes);
    const auto before = state();
    try {
      if (kind == Kind::scaler_state) {
        scaler_.load_state(bytes);
      } else {
        plant(kind, bytes);
        load_checkpoint(folder_.path(), adam_, scaler_, buffers());
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::format && error.code() != ErrorCode::mismatch &&
          error.code() != ErrorCode::file)
        throw;
      if (state() != before)
        throw std::logic_error(std::string("a refused load changed the state: ") + error.what());
      return false;
    }
    scaler_.load_state(scaler_.save_state());
    adam_.finish(scaler_);
    adam_.apply(scaler_);
    try {
      scaler_.update();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::diverged) throw;
    }
    return true;
  }

  std::vector<std::string> seeds;

 private:
  // One in each format.
  std::vector<Parameter> parameters() {
    std::vector<Parameter> list = net_.parameters();
    for (std::size_t i = 0; i < list.size(); ++i) list[i].state = all_state_formats()[i];
    list[3].group = "g";
    return list;
  }
  std::vector<NamedBuffer> buffers() {
    return {{"all", {own_.data(), 1, DType::int32}}, {"own", {&own_[1], 1, DType::int32}, true}};
  }
  std::pair<std::vector<std::uint64_t>, std::string> state() {
    return {fingerprint(adam_), scaler_.save_state()};
  }

  void plant(Kind kind, const std::string& bytes) {
    Json json = json_of(kind == Kind::manifest ? bytes : manifest_);
    std::string file = kind == Kind::shard ? bytes : shard_;
    if (kind == Kind::header) {
      const std::uint64_t length = bytes.size();
      const std::string start = std::string(reinterpret_cast<const char*>(&length), 8) + bytes;
      file = start + shard_.substr(header_bytes_);
      json["shards"][0].update({{"header_bytes", start.size()}, {"header", checksum_of(start)}});
    }
    if (kind != Kind::manifest) json["shards"][0]["bytes"] = file.size();
    if (json.is_object())
      json["checksum"] = detail::manifest_checksum(detail::Field(detail::Document(json.dump())));
    write_file(folder_.manifest(), json.is_object() ? json.dump() : bytes);
    write_file(shard_path_, file);
  }

  TemporaryFolder folder_;
  oracle::ThreadNetwork network_{1};
  Communicator comm_{network_.transport(0)};
  Net net_{{3, 0, 40, 130, 33, 70}, DType::bf16};
  ShardedAdamW adam_{
      comm_, parameters(), {.groups = {{"g", {.lr = 0.1, .amsgrad = true}}}, .max_grad_norm = 1}};
  LossScaler scaler_{comm_};
  std::array<std::int32_t, 2> own_ = {};
  std::string manifest_;
  fs::path shard_path_;
  std::string shard_;
  std::size_t header_bytes_ = 0;
};

Target& target() {
  static Target only;
  return only;
}

void collect(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& item : value) collect(item, all);
}

}  // namespace

const std::vector<std::string>& fuzz_seeds() { return target().seeds; }

bool feed_readers(const std::string& input) {
  return !input.empty() &&
         target().feed(static_cast<Kind>(static_cast<unsigned char>(input[0]) % Kind::kinds),
                       input.substr(1));
}

std::string mutated(const std::string& input, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Json json = input.empty() ? Json() : json_of(input.substr(1));
  if (!json.is_object() || random() % 8 == 0) {
    std::string bytes = input + ' ';
    bytes[random() % bytes.size()] = static_cast<char>(random());
    return bytes.substr(0, random() % 4 == 0 ? random() % bytes.size() : input.size());
  }
  static const Json odd_values = Json::parse(
      R"([0, 1, -1, 2, 31, 32, 128, 4096, 0.5, 1e-320, 1e39, 1e308, 2147483648, 4294967296, 9007199254740992, 18446744073709551615,
          "", "inf", "fp32", "mxfp8", "hif8", "F32", "U8", "g", "p1", "off", true, false, null, [], {}, [0], [[]]])");
  std::vector<Json*> all;
  collect(json, all);
  Json& chosen = *all[random() % all.size()];
  const std::uint64_t how = random() % 4;
  if (how == 0 && chosen.is_structured() && !chosen.empty()) {
    chosen.erase(std::next(chosen.begin(), static_cast<int>(random() % chosen.size())));
  } else if (how == 1 && chosen.is_array() && !chosen.empty()) {
    chosen.push_back(Json(chosen.back()));
  } else {
    chosen =
        Json(how == 2 ? *all[random() % all.size()] : odd_values[random() % odd_values.size()]);
  }
  return input[0] + json.dump();
}

}  // namespace mpx::test
