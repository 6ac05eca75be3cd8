// Checkpoints that are whole.
#include <cstring>
#include <nlohmann/json.hpp>

#include "support/disk_hook.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/resaved.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using Json = nlohmann::json;
using Fingerprint = std::vector<std::uint64_t>;
using testing::HasSubstr;

const std::vector<std::size_t> kCounts = {5000, 0, 3, 1301};

// A network in which one parameter has a group, and one a format, of its own.
struct Session {
  Session(const Communicator& communicator, AdamWOptions options,
          const std::vector<std::size_t>& counts = kCounts, DType dtype = DType::bf16)
      : comm(communicator),
        net(counts, dtype),
        adam(comm, parameters(), with_group(std::move(options))),
        scaler(comm, {.growth_interval = 3}) {}

  std::vector<Parameter> parameters() {
    net.randomize_weights();
    std::vector<Parameter> list = net.parameters();
    list[0].name = "blocks.0/\"na\xC3\xAFve\" weight";
    list.back().group = "last";
    list[list.size() / 2].state = StateFormat::fp32;
    return list;
  }
  static AdamWOptions with_group(AdamWOptions options) {
    options.groups["last"];
    return options;
  }

  void steps(int first, int end) { train(comm, net, adam, first, end, &scaler); }

  Communicator comm;
  Net net;
  ShardedAdamW adam;
  LossScaler scaler;
};

Fingerprint save_after_steps(const fs::path& path, int ranks, const AdamWOptions& options,
                             const std::vector<std::size_t>& counts = kCounts) {
  Fingerprint saved;
  World{ranks}.run([&](const Communicator& comm) {
    Session run(comm, options, counts);
    run.steps(0, 3);
    save_checkpoint(path, run.adam, run.scaler);
    const Fingerprint now = fingerprint(run.adam);
    if (comm.rank() == 0) saved = now;
  });
  return saved;
}

TEST(Checkpoint, TenStepsASaveALoadAndTenStepsGiveTheBitsOfTwenty) {
  for (const StateFormat state : all_state_formats()) {
    for (const bool amsgrad : {false, true}) {
      const TemporaryFolder folder;
      World{2}.run([&](const Communicator& comm) {
        const fs::path path = folder.path() / "run/latest/";
        Session run(comm, {0.02,
                           0.8,
                           0.9,
                           1e-5,
                           0.3,
                           amsgrad,
                           true,
                           {{"last", {.lr = 0.5, .maximize = false}}},
                           0.5,
                           INFINITY,
                           DType::bf16,
                           Wire::fp8,
                           state,
                           128,
                           ~0ULL});
        run.steps(0, 10);
        save_checkpoint(path, run.adam, run.scaler);
        run.steps(10, 20);

        Session resumed(comm, {.amsgrad = state == StateFormat::hif8, .state = state});
        resumed.steps(50, 51);
        resumed.adam.reduce(std::vector<std::size_t>{0}, resumed.scaler);
        load_checkpoint(path, resumed.adam, resumed.scaler);
        resumed.steps(10, 20);
        EXPECT_EQ(fingerprint(resumed.adam), fingerprint(run.adam)) << to_string(state);
        EXPECT_EQ(resumed.scaler.save_state(), run.scaler.save_state());
      });
    }
  }
}

TEST(Checkpoint, PassesThroughOtherNumbersOfRanksWithTheSameCodesScalesAndSteps) {
  for (const StateFormat state : all_state_formats()) {
    const TemporaryFolder folder;
    const Fingerprint saved = save_after_steps(folder.path(), 4, {.state = state});
    const Json before = Json::parse(read_file(folder.manifest()));
    for (const int ranks : {3, 1, 9, 4}) {
      World{ranks}.run([&](const Communicator& comm) {
        Session run(comm, {.state = state});
        load_checkpoint(folder.path(), run.adam, run.scaler);
        EXPECT_EQ(fingerprint(run.adam), saved);
        save_checkpoint(folder.path(), run.adam, run.scaler);
      });
      EXPECT_EQ(folder.files().size(), ranks + 1);
    }
    const Json after = Json::parse(read_file(folder.manifest()));
    for (int rank = 0; rank < 4; ++rank)
      EXPECT_EQ(after["shards"][rank]["tensors"], before["shards"][rank]["tensors"]);
  }
}

TEST(Checkpoint, OfManyPiecesAndLapsLoadsAndConvertsWithEachRankReadingItsShare) {
  const std::vector<std::size_t> counts = {4'300'001, 5, 9000};
  const TemporaryFolder folder;
  const Fingerprint saved = save_after_steps(folder.path(), 2, {.block_size = 4096}, counts);
  World{3}.run([&](const Communicator& comm) {
    Session same(comm, {.block_size = 4096}, counts);
    int reads = 0;
    disk_hook() = [&](auto&&...) { return ++reads, 0; };
    load_checkpoint(folder.path(), same.adam);
    disk_hook() = {};
    EXPECT_LT(reads, 70) << "two passes over all the pieces take over 100";
    EXPECT_EQ(fingerprint(same.adam), saved);

    Session wide(comm, {.state = StateFormat::fp32}, counts);
    load_checkpoint(folder.path(), wide.adam);
    EXPECT_EQ(fingerprint(wide.adam), saved) << "fp32 holds every decoded value";
  });
}

TEST(Checkpoint, LoadsIntoAnotherFormatAsTheNearestCodes) {
  const TemporaryFolder folder;
  World{2}.run([&](const Communicator& comm) {
    Net net({3});
    net.set_gradient(0, {1e-3F, -1e-12F, 0});
    ShardedAdamW exact(comm, net.parameters(),
                       {.beta1 = 0, .beta2 = 0, .state = StateFormat::fp32});
    exact.step();
    save_checkpoint(folder.path(), exact);
    ShardedAdamW narrow(comm, net.parameters(), {.state = StateFormat::mxfp8});
    load_checkpoint(folder.path(), narrow);
    // The block's scale is 2^-35, and a positive second moment keeps at least the smallest code.
    EXPECT_THAT(state_of(narrow, 0, StateKind::second_moment),
                testing::ElementsAre(0x1p-20F, 0x1p-51F, 0));
    EXPECT_THAT(state_of(narrow, 0, StateKind::first_moment), testing::ElementsAre(0x1p-10F, 0, 0));
    EXPECT_EQ(narrow.options().state, StateFormat::mxfp8);
    EXPECT_EQ(narrow.options().beta2, 0);
  });
}

TEST(Checkpoint, ConvertsBetweenAllFormatsAndBlockSizesAlikeOnAnyNumberOfRanks) {
  for (const StateFormat from : all_state_formats()) {
    const TemporaryFolder folder;
    save_after_steps(folder.path(), 2, {.state = from, .block_size = 512});
    for (const StateFormat to : all_state_formats()) {
      Fingerprint on_one;
      for (const int ranks : {1, 3}) {
        World{ranks}.run([&](const Communicator& comm) {
          Session source(comm, {.state = from, .block_size = 512});
          Session target(comm, {.state = to, .block_size = 64}, kCounts, DType::fp16);
          for (Session* run : {&source, &target}) load_checkpoint(folder.path(), run->adam);
          EXPECT_EQ(state_of(target.adam, 0, StateKind::master),
                    state_of(source.adam, 0, StateKind::master));
          const Values expected = state_of(source.adam, 0, StateKind::second_moment);
          const Values converted = state_of(target.adam, 0, StateKind::second_moment);
          for (std::size_t i = 0; i < expected.size(); ++i)
            ASSERT_NEAR(converted[i] / expected[i], 1, 0.21) << i;
          const Fingerprint now = fingerprint(target.adam);
          if (ranks == 1) on_one = now;
          EXPECT_EQ(now, on_one);
        });
      }
    }
  }
}

TEST(Checkpoint, MatchesParametersByNameAndSavesWeightsThatTheTrainerChanged) {
  const TemporaryFolder folder;
  World{2}.run([&](const Communicator& comm) {
    Net net({300, 500}, DType::bf16);
    ShardedAdamW adam(comm, net.parameters());
    net.randomize_weights();
    save_checkpoint(folder.path(), adam);
    Net other({300, 500}, DType::bf16);
    ShardedAdamW reversed(comm, {other.parameters()[1], other.parameters()[0]});
    load_checkpoint(folder.path(), reversed);
    EXPECT_EQ(other.weights, net.weights);
  });
}

TEST(Checkpoint, HoldsTheTrainersBuffers) {
  const TemporaryFolder folder;
  World{2}.run([&](const Communicator& comm) {
    EXPECT_FALSE(inspect_checkpoint(folder.path(), comm));
    EXPECT_FALSE(inspect_checkpoint(folder.path() / "nowhere", comm));
    Session run(comm, {});
    std::int32_t position = 42 + comm.rank();
    std::string random(3 + comm.rank(), 'r');
    const std::vector<NamedBuffer> buffers = {
        {"position", {&position, 1, DType::int32}},
        {"random", {random.data(), random.size(), DType::uint8}, true},
        {"empty", {}}};
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { save_checkpoint(folder.path(), run.adam, buffers); }),
        HasSubstr("without per_rank, the checksum of buffer 'position' differs"));
    position = 42;
    save_checkpoint(folder.path(), run.adam, buffers);
  });
  for (const int ranks : {2, 3}) {
    World{ranks}.run([&](const Communicator& comm) {
      const CheckpointInfo info = inspect_checkpoint(folder.path(), comm).value();
      EXPECT_EQ(info.format_version, 1);
      EXPECT_EQ(info.ranks, 2);
      EXPECT_FALSE(info.has_scaler);
      EXPECT_EQ(info.buffers.at(1).loadable, ranks == 2);
      Session run(comm, {});
      std::int32_t position = 0;
      std::string random(ranks == 2 ? info.buffers[1].count : 2, '?');
      load_checkpoint(folder.path(), run.adam,
                      {{"random", {random.data(), random.size(), DType::uint8}, true},
                       {"position", {&position, 1, DType::int32}}});
      EXPECT_EQ(position, 42);
      EXPECT_EQ(random, ranks == 2 ? std::string(3 + comm.rank(), 'r') : "??");
    });
  }
}

TEST(Checkpoint, LoadsAfterAnEditorHasSavedItsManifestAgain) {
  const TemporaryFolder folder;
  const Fingerprint saved = save_after_steps(folder.path(), 2, {.seed = ~0ULL});
  for (const std::string& text : resaved(read_file(folder.manifest()))) {
    write_file(folder.manifest(), text);
    World{2}.run([&](const Communicator& comm) {
      Session run(comm, {});
      load_checkpoint(folder.path(), run.adam, run.scaler);
      EXPECT_EQ(fingerprint(run.adam), saved);
      EXPECT_EQ(run.adam.options().seed, ~0ULL);
    });
  }
}

TEST(Checkpoint, IsMadeOfSafetensorsFiles) {
  const TemporaryFolder folder;
  World{1}.run([&](const Communicator& comm) {
    Net net({3});
    net.set_gradient(0, {1, -0.5, 0});
    ShardedAdamW adam(comm, net.parameters(),
                      {.lr = 0, .beta1 = 0, .beta2 = 0, .state = StateFormat::mxfp8});
    adam.step();
    save_checkpoint(folder.path(), adam);
  });
  const std::string file = read_file(folder.shard(0));
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), 8);
  EXPECT_EQ(length % 8, 0);
  const Json header = Json::parse(file.substr(8, length));
  const auto tensor = [&](const char* name) {
    const Json& entry = header.at(name);
    const std::size_t begin = entry["data_offsets"][0];
    return entry["dtype"].get<std::string>() + entry["shape"].dump() +
           file.substr(8 + length + begin, entry["data_offsets"][1].get<std::size_t>() - begin);
  };
  using namespace std::string_literals;
  EXPECT_EQ(tensor("master/0/p0"), "F32[3]" + std::string(12, '\0'));
  EXPECT_EQ(tensor("exp_avg/0/p0"), "F8_E4M3[3]\x78\xF0\0"s);
  EXPECT_EQ(tensor("exp_avg_scale/0/p0"), "F8_E8M0[1]\x77");
  EXPECT_EQ(tensor("exp_avg_sq/0/p0"), "F8_E5M2[3]\x78\x70\0"s);
  EXPECT_EQ(tensor("exp_avg_sq_scale/0/p0"), "F8_E8M0[1]\x70");
  EXPECT_EQ(file.size(), 8 + length + 20);
  for (const Json& value : header["__metadata__"]) EXPECT_TRUE(value.is_string());
}

TEST(Checkpoint, RecordsShapesAndDtypesAndRefusesAnotherShapeByName) {
  const TemporaryFolder folder;
  using Extents = std::optional<std::vector<std::size_t>>;
  World{2}.run([&](const Communicator& comm) {
    Net net({24}, DType::bf16);
    const auto shaped = [&](const Extents& shape) {
      std::vector<Parameter> list = net.parameters();
      list[0].shape = shape;
      return ShardedAdamW(comm, list);
    };
    save_checkpoint(folder.path(), shaped({{4, 6}}));
    const Json stored = Json::parse(read_file(folder.manifest()))["parameters"][0];
    EXPECT_EQ(stored["shape"], Json({4, 6}));
    EXPECT_EQ(stored["dtype"], "bf16");
    for (const Extents& fitting : {Extents({4, 6}), Extents()}) {
      ShardedAdamW adam = shaped(fitting);
      load_checkpoint(folder.path(), adam);
    }
    ShardedAdamW turned = shaped({{6, 4}});
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { load_checkpoint(folder.path(), turned); }),
                testing::HasSubstr("'p0' has the shape [6, 4], but [4, 6] in the checkpoint"));
    EXPECT_THAT(error_of(ErrorCode::invalid_argument,
                         [&] {
                           shaped({{5, 5}});
                         }),
                testing::HasSubstr("its shape is [5, 5], but it has 24 elements"));
  });
}

TEST(Checkpoint, RefusesWeightsThatWouldOverflowTheirNewType) {
  const TemporaryFolder folder;
  struct Case {
    DType dtype;
    float largest;  // That still rounds to a finite value.
    float too_large;
  };
  World{2}.run([&](const Communicator& comm) {
    for (const Case& type :
         {Case{DType::fp16, 65'519, -65'520}, Case{DType::bf16, 3.396e38F, 3.397e38F}}) {
      Net wide({300});
      Net narrow({300}, type.dtype);
      ShardedAdamW from(comm, wide.parameters());
      ShardedAdamW to(comm, narrow.parameters());
      Values masters(300);
      masters.back() = type.too_large;
      wide.set_weights(0, masters);
      save_checkpoint(folder.path(), from);
      EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { load_checkpoint(folder.path(), to); }),
                  testing::HasSubstr("parameter 'p0': element 299 is "));
      error_of(ErrorCode::invalid_argument, [&] {
        to.set_state(0, StateKind::master, {masters.data(), masters.size()});
      });
      EXPECT_EQ(narrow.weights_of(0), Values(300));

      masters.back() = type.largest;
      wide.set_weights(0, masters);
      save_checkpoint(folder.path(), from);
      load_checkpoint(folder.path(), to);
      EXPECT_TRUE(std::isfinite(narrow.weights_of(0)[299]));
    }
  });
}

TEST(Checkpoint, ListsNamesThatAreNearAMissingOne) {
  const TemporaryFolder folder;
  World{1}.run([&](const Communicator& comm) {
    Net net({1, 1, 1});
    const auto named = [&](const std::array<const char*, 3>& names) {
      std::vector<Parameter> list = net.parameters();
      for (std::size_t i = 0; i < list.size(); ++i) list[i].name = names[i];
      return ShardedAdamW(comm, list);
    };
    std::int32_t own = 0;
    ShardedAdamW saved = named({"module.fc1.bias", "fc2.bias", "embedding"});
    save_checkpoint(folder.path(), saved, {{"position", {&own, 1, DType::int32}}});
    ShardedAdamW other = named({"fc1.bias", "fc2.bias", "head"});
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { load_checkpoint(folder.path(), other); }),
                testing::EndsWith("no parameter 'fc1.bias'; near names: 'module.fc1.bias'"));
    const std::vector<NamedBuffer> misspelt = {{"positon", {&own, 1, DType::int32}}};
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { load_checkpoint(folder.path(), saved, misspelt); }),
        testing::EndsWith("near names: 'position'"));
    EXPECT_EQ(other.index_of("head"), 2);
    EXPECT_THAT(
        error_of(ErrorCode::invalid_argument, [&] { std::ignore = other.index_of("heads"); }),
        testing::EndsWith("near names: 'head'"));
  });
}

}  // namespace
}  // namespace mpx::test
