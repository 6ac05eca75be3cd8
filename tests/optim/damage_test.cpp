// Checkpoints that must not load.
#include <sys/stat.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "checkpoint/manifest.hpp"
#include "optim/safetensors.hpp"
#include "support/disk_hook.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using Json = nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

class Damage : public testing::Test {
 protected:
  static void save(const fs::path& path, int steps) {
    World{2}.run([&](const Communicator& comm) {
      Net net({200, 60}, DType::bf16);
      ShardedAdamW adam(comm, net.parameters(), {.lr = 0.5});
      LossScaler scaler(comm);
      train(comm, net, adam, 0, steps, &scaler);
      std::int32_t own = comm.rank();
      save_checkpoint(path, adam, scaler, {{"own", {&own, 1, DType::int32}, true}});
    });
  }

  void SetUp() override { save(folder.path(), 2); }

  // Each of 3 ranks tries `loads` times, after rank 0 has run `spoil`. Returns the last message.
  std::string refused(
      ErrorCode code, int loads = 1, const std::function<void(int)>& spoil = [](int /*load*/) {}) {
    std::array<std::string, 3> messages;
    World{3}.run([&](const Communicator& comm) {
      Net net({200, 60}, DType::bf16);
      ShardedAdamW adam(comm, net.parameters());
      LossScaler scaler(comm);
      train(comm, net, adam, 7, 8, &scaler);
      const auto before = std::pair(fingerprint(adam), scaler.save_state());
      for (int load = 0; load < loads; ++load) {
        if (comm.rank() == 0) spoil(load);
        messages[comm.rank()] =
            error_of(code, [&] { load_checkpoint(folder.path(), adam, scaler); });
      }
      EXPECT_EQ(std::pair(fingerprint(adam), scaler.save_state()), before);
      EXPECT_EQ(adam.options().lr, 1e-3);
      EXPECT_TRUE(adam.step(scaler).applied());
    });
    EXPECT_THAT(messages, testing::Each(messages[0]));
    return messages[0];
  }

  TemporaryFolder folder;
};

TEST_F(Damage, AMissingShardIsNamed) {
  const fs::path shard = folder.shard(1);
  fs::remove(shard);
  EXPECT_THAT(refused(ErrorCode::file), HasSubstr(shard.string() + ": No such file"));
  mkfifo(shard.c_str(), 0600);
  EXPECT_THAT(refused(ErrorCode::file), HasSubstr("not a regular file"));
  fs::remove(folder.manifest());
  EXPECT_THAT(refused(ErrorCode::file), HasSubstr("there is no checkpoint"));
}

TEST_F(Damage, AShardThatIsShortOrLongIsNamed) {
  const std::size_t size = fs::file_size(folder.shard(1));
  for (const std::size_t bytes : {size + 1, size - 1, std::size_t{7}, std::size_t{0}}) {
    fs::resize_file(folder.shard(1), bytes);
    EXPECT_THAT(refused(ErrorCode::format), HasSubstr(folder.shard(1).string() + ": it has " +
                                                      std::to_string(bytes) + " bytes"));
  }
}

TEST_F(Damage, AFlippedBitInAnyByteOfAShardIsFound) {
  const fs::path shard = folder.shard(1);
  const std::string whole = read_file(shard);
  const std::string message =
      refused(ErrorCode::format, static_cast<int>(whole.size()), [&](int byte) {
        std::string flipped = whole;
        flipped[byte] = static_cast<char>(flipped[byte] ^ (1 << byte % 8));
        std::fstream(shard, std::ios::in | std::ios::out | std::ios::binary) << flipped;
      });
  EXPECT_THAT(message, AllOf(HasSubstr(shard.string()), HasSubstr("fails its checksum")));
}

TEST_F(Damage, AShardFromAnotherSaveIsFoundEvenIfItsStateIsTheSame) {
  const TemporaryFolder other;
  save(other.path(), 2);
  fs::copy_file(other.shard(0), folder.shard(0), fs::copy_options::overwrite_existing);
  EXPECT_THAT(refused(ErrorCode::format), HasSubstr("from another save"));
}

TEST_F(Damage, AHeaderThatClaimsAHugeSizeIsRefusedWithoutAllocatingIt) {
  std::string file = read_file(folder.shard(0));
  for (const std::uint64_t claim : {~0ULL, 1ULL << 62, 1ULL << 40, 99'999'999ULL}) {
    std::memcpy(file.data(), &claim, 8);
    write_file(folder.shard(0), file);
    EXPECT_THAT(refused(ErrorCode::format),
                HasSubstr("its header claims " + std::to_string(claim) + " bytes"));
  }
  fs::resize_file(folder.manifest(), std::size_t{1} << 36);
  EXPECT_THAT(refused(ErrorCode::format), HasSubstr("too many for a manifest"));
}

TEST_F(Damage, AManifestThatIsAlteredForeignOrNewerIsNamed) {
  const std::string whole = read_file(folder.manifest());
  const auto refusal_of = [&](const std::string& text) {
    write_file(folder.manifest(), text);
    std::string message = refused(ErrorCode::format);
    EXPECT_THAT(message, HasSubstr(folder.manifest().string()));
    return message;
  };
  const auto with = [&](const char* place, const Json& value, bool signed_anew = true) {
    Json json = Json::parse(whole);
    json[Json::json_pointer(place)] = value;
    if (signed_anew)
      json["checksum"] = detail::manifest_checksum(detail::Field(detail::Document(json.dump())));
    return json.dump();
  };
  EXPECT_THAT(refusal_of(""), HasSubstr("not valid"));
  EXPECT_THAT(refusal_of(whole.substr(0, whole.size() / 2)), HasSubstr("not valid"));
  EXPECT_THAT(refusal_of(R"({"name": "an app"})"),
              HasSubstr("not the manifest of an mpx checkpoint"));
  EXPECT_THAT(refusal_of(with("/version", 2, false)),
              HasSubstr("format version is 2, but this mpx reads up to 1"));
  EXPECT_THAT(refusal_of(with("/parameters/0/steps", 3, false)), HasSubstr("checksum is wrong"));
  EXPECT_THAT(refusal_of(with("/options/lr", 0.5000000000000001, false)),
              HasSubstr("checksum is wrong"));
  EXPECT_THAT(refusal_of(with("/options/lr", -1)), HasSubstr("lr is -1"));
  EXPECT_THAT(refusal_of(with("/shards/0/file", "../elsewhere")),
              HasSubstr("not the name of a shard"));
  EXPECT_THAT(refusal_of(with("/parameters/0/parts/0/shard", 2)), HasSubstr("names no shard"));
  EXPECT_THAT(refusal_of(with("/parameters/0/count", 1e15)), HasSubstr("do not add up"));
  EXPECT_THAT(refusal_of(with("/scaler/scale", 0)), HasSubstr("scale is 0"));
}

TEST_F(Damage, ACheckpointOfOtherParametersOrBuffersIsAMismatch) {
  World{2}.run([&](const Communicator& comm) {
    const auto refusal = [&](Net net, const std::vector<NamedBuffer>& buffers = {},
                             const std::string& group = "") {
      std::vector<Parameter> parameters = net.parameters();
      parameters[0].group = group;
      ShardedAdamW adam(comm, parameters, {.groups = {{"g", {}}}});
      return error_of(ErrorCode::mismatch, [&] { load_checkpoint(folder.path(), adam, buffers); });
    };
    const Net same({200, 60});
    EXPECT_THAT(refusal(Net({200})),
                HasSubstr("the checkpoint has parameter 'p1', which the optimizer lacks"));
    EXPECT_THAT(refusal(Net({200, 60, 1})), HasSubstr("the checkpoint has no parameter 'p2'"));
    EXPECT_THAT(refusal(Net({200, 61})),
                HasSubstr("parameter 'p1' has 61 elements, but 60 in the checkpoint"));
    EXPECT_THAT(refusal(same, {}, "g"), HasSubstr("is in group 'g'"));
    float value = 0;
    EXPECT_THAT(refusal(same, {{"other", {}}}), HasSubstr("no buffer 'other'"));
    EXPECT_THAT(refusal(same, {{"own", {&value, 1, DType::int32}}}),
                HasSubstr("was saved per rank"));
    EXPECT_THAT(refusal(same, {{"own", {&value, 1}, true}}),
                HasSubstr("is 1 of fp32, but 1 of int32"));

    Net net = same;
    ShardedAdamW adam(comm, net.parameters());
    LossScaler scaler(comm);
    save_checkpoint(folder.path(), adam);
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { load_checkpoint(folder.path(), adam, scaler); }),
        HasSubstr("has no scaler"));
  });
}

TEST_F(Damage, InOneGroupsCheckpointKeepsAllGroupsFromLoading) {
  const TemporaryFolder later;
  save(later.path(), 3);
  World{4}.run_in_groups(2, [&](const Communicator& all, const Communicator& group) {
    Net net({200, 60});
    ShardedAdamW adam(group, net.parameters());
    LossScaler scaler(all);
    const auto load = [&](const fs::path& second) {
      load_checkpoint(all.rank() < 2 ? folder.path() : second, adam, scaler);
    };
    EXPECT_THAT(error_of(ErrorCode::file, [&] { load(later.path() / "nowhere"); }),
                HasSubstr("ranks 2-3: there is no checkpoint"));
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { load(later.path()); }),
                HasSubstr("differs: ranks 0-1 have 2, ranks 2-3 have 3"));
    EXPECT_EQ(adam.step_count(0), 0);
    load(folder.path());
    EXPECT_EQ(adam.step_count(0), 2);
  });
}

TEST_F(Damage, AfterVerificationStopsTheOptimizerUntilALoadSucceeds) {
  World{2}.run([&](const Communicator& comm) {
    Net net({200, 60});
    ShardedAdamW adam(comm, net.parameters());
    int reads = 0;
    disk_hook() = [&](auto&&...) { return ++reads, 0; };
    load_checkpoint(folder.path(), adam);
    disk_hook() = [&](auto&&...) { return --reads == 0 && comm.rank() == 1 ? EIO : 0; };
    EXPECT_THAT(error_of(ErrorCode::file, [&] { load_checkpoint(folder.path(), adam); }),
                HasSubstr("Input/output error"));
    disk_hook() = {};
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { adam.step(); }),
                HasSubstr("failed half way (load_checkpoint: rank 1"));
    EXPECT_THAT(
        error_of(ErrorCode::invalid_argument, [&] { save_checkpoint(folder.path(), adam); }),
        HasSubstr("failed half way (load_checkpoint: rank 1"));
    load_checkpoint(folder.path(), adam);
    EXPECT_TRUE(adam.step().applied());
  });
}

TEST(Safetensors, HeadersNeedNoPaddingAndMustCoverTheDataExactly) {
  const std::string header =
      R"({"b":{"dtype":"U8","shape":[],"data_offsets":[24,25]},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}})";
  const std::uint64_t length = header.size();
  ASSERT_NE(length % 8, 0);
  EXPECT_EQ(
      detail::read_header_length({reinterpret_cast<const char*>(&length), 8}, 8 + length + 25),
      length);
  EXPECT_EQ(detail::read_header(header, 25).at("a").count, 6);
  const auto refusal = [](const std::string& json, std::size_t bytes) {
    return error_of(ErrorCode::format, [&] { detail::read_header(json, bytes); });
  };
  EXPECT_THAT(refusal(header, 26), HasSubstr("hole"));
  EXPECT_THAT(refusal(header, 24), HasSubstr("outside the file"));
  EXPECT_THAT(
      refusal(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0),
      HasSubstr("impossible shape"));
  EXPECT_THAT(refusal(R"({"a":{"dtype":"F16","shape":[1],"data_offsets":[0,4]}})", 4),
              HasSubstr("does not fit"));
}

}  // namespace
}  // namespace mpx::test
