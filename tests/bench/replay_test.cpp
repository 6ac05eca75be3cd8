// mpx-bench replay, on files that are written here byte by byte.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "bench/output.hpp"
#include "support/folder.hpp"

namespace mpx::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

struct Tensor {
  template <class T>
  Tensor(std::string its_name, std::string its_type, std::vector<int> its_shape,
         const std::vector<T>& values)
      : name(std::move(its_name)),
        type(std::move(its_type)),
        shape(std::move(its_shape)),
        bytes(values.empty() ? "" : reinterpret_cast<const char*>(values.data()),
              values.size() * sizeof(T)) {}

  std::string name;
  std::string type;
  std::vector<int> shape;
  std::string bytes;
};

std::string file_of(const std::vector<Tensor>& tensors) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::string data;
  for (const auto& [name, type, shape, bytes] : tensors) {
    header[name] = {{"dtype", type},
                    {"shape", shape},
                    {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  const std::string text = header.dump() + " ";
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data;
}

Tensor floats(const std::string& name, const std::vector<float>& values) {
  return {name, "F32", {static_cast<int>(values.size())}, values};
}

class Replay : public testing::Test {
 protected:
  std::string command(const std::vector<std::string>& contents) {
    std::string line = "mpx-bench replay";
    for (std::size_t rank = 0; rank < contents.size(); ++rank) {
      const fs::path path = folder.path() / std::to_string(rank);
      write_file(path, contents[rank]);
      line += " " + path.string();
    }
    return line;
  }

  std::string refusal(const std::vector<std::string>& contents, const std::string& more = "") {
    const Outcome run = shell("\"" MPX_BIN_DIR "\"/" + command(contents) + more);
    EXPECT_EQ(run.status, 2) << run.out << run.err;
    return run.err;
  }

  TemporaryFolder folder;
};

TEST_F(Replay, ShowsWhatARingLosesAndWhatOverflowsOrIsFlushed) {
  // In bf16, 256 + 1 is 256 again. In fp16, 1e-9 is zero and 3 * 30000 is too large.
  const auto rank = [](float first) {
    return file_of({floats("ring", {first, first, first}), floats("tiny", {1e-9F}),
                    floats("large", {30'000, 0})});
  };
  const json results = results_of(
      3, command({rank(256), rank(1), rank(1)}) + " -d bf16,fp16 --accum fp32 --wire exact");
  EXPECT_EQ(results["elements"], 6);
  const json& rows = results["results"];
  ASSERT_EQ(rows.size(), 4);
  const auto error_in = [](const json& row, const std::string& name) {
    for (const json& tensor : row["worst"]) {
      if (tensor["name"] == name) return tensor["error"].get<double>();
    }
    return 0.0;
  };
  // Two of the three slices meet 256 before the ones have met.
  EXPECT_EQ(rows[0]["by"], "ring");
  EXPECT_NEAR(error_in(rows[0], "ring"), 2.0 / 258 * std::sqrt(2.0 / 3), 1e-9);
  EXPECT_EQ(error_in(rows[1], "ring"), 0);
  EXPECT_EQ(rows[1]["overflows"], 0);
  EXPECT_EQ(rows[3]["overflows"], 1);
  EXPECT_EQ(rows[3]["flagged_tensors"], 1);
  EXPECT_EQ(rows[3]["flushed"], 0.25);
  EXPECT_EQ(rows[3]["worst"][0]["name"], "large");
  EXPECT_EQ(rows[3]["worst"][1]["name"], "tiny");

  const json scaled = results_of(
      1, command({rank(256), rank(1), rank(1)}) + " -d fp16 --wire exact -o avg --loss-scale 2");
  EXPECT_EQ(scaled["results"][1]["overflows"], 0);
}

TEST_F(Replay, GivesEachWiresErrorAndBytesAlikeOnProcessesAndOnThreads) {
  constexpr int kCount = 300'000;
  std::vector<std::string> files;
  std::mt19937 random(1);
  std::vector<float> values(kCount);
  for (int rank = 0; rank < 2; ++rank) {
    for (float& value : values) value = std::normal_distribution<float>(0, 1e-3F)(random);
    files.push_back(file_of({floats("w", values)}));
  }
  const std::string line =
      command(files) + " -d fp32,e4m3fn --accum fp32 --wire exact,int8 --ranks-per-host 1";
  const json rows = results_of(2, line)["results"];
  EXPECT_EQ(rows, results_of(1, line)["results"]);
  EXPECT_EQ(rows[0]["bytes_between_hosts"], 4 * kCount);
  EXPECT_LT(rows[1]["error"], 1e-7);
  EXPECT_NEAR(rows[2]["error"], 0.0091, 0.0005);
  EXPECT_NEAR(rows[2]["bytes_between_hosts"], 1.04 * kCount, 0.01 * kCount);
  // Two roundings to three mantissa bits, under a scale that keeps the values in range.
  EXPECT_NEAR(rows[4]["error"], 0.0375, 0.004);
}

TEST_F(Replay, AnEightBitScaleNeitherOverflowsNorWastesRange) {
  // Rounded up to e5m2, three of 0.58 would pass the largest value that their exact sum fits.
  const std::vector alike(3, file_of({floats("b", {0.58F})}));
  const json all = results_of(1, command(alike) + " -d e5m2,hif8")["results"];
  for (const json& row : all) EXPECT_EQ(row["flagged_tensors"], 0) << row;
  // e4m3fn spans 2^-9 to 448, and a mean needs no room for the ranks.
  const std::vector wide(8, file_of({floats("w", {1, 0x1p-16F})}));
  const json rows =
      results_of(1, command(wide) + " -d e4m3fn --accum fp32 --wire exact -o avg")["results"];
  EXPECT_EQ(rows[1]["error"], 0);
}

TEST_F(Replay, GivesAnErrorOnlyOfWhatIsFinite) {
  const std::string flags = " -d fp16 --accum fp32 --wire exact";
  const std::vector large(2, file_of({floats("w", {60'000})}));
  EXPECT_TRUE(results_of(1, command(large) + flags)["results"][1]["error"].is_null());
  const std::vector tiny(2, file_of({Tensor("w", "F64", {1}, std::vector{1e-310})}));
  EXPECT_EQ(results_of(1, command(tiny) + flags)["results"][1]["error"], 1);
}

TEST_F(Replay, ReadsAnyOrderMixedTypesScalarsAndEmptyTensors) {
  const Tensor scalar("scalar", "F64", {}, std::vector{0.1});
  const Tensor empty("empty", "F16", {0, 4}, std::vector<std::uint16_t>());
  const Tensor steps("steps", "I64", {1}, std::vector<std::int64_t>{7});
  const Tensor mask("mask", "BOOL", {3}, std::vector<char>{1, 0, 1});
  const Tensor bad("bad", "F32", {1}, std::vector{NAN});
  const json results = results_of(
      1, command({file_of({mask,
                           Tensor("w", "BF16", {1, 2}, std::vector<std::uint16_t>{0x3F80, 0x4000}),
                           scalar, steps, empty, floats("bad", {1})}),
                  file_of({bad, empty, steps, scalar,
                           Tensor("w", "F8_E4M3", {1, 2}, std::vector<char>{0x38, 0x40})})}) +
             " -d fp32 --wire exact");
  EXPECT_EQ(results["elements"], 3);
  EXPECT_THAT(results["notes"].get<Row>(),
              testing::ElementsAre(HasSubstr("mask (BOOL), steps (I64)"),
                                   HasSubstr("'bad', which has inf or NaN in")));
  const json& worst = results["results"][1]["worst"];
  ASSERT_EQ(worst.size(), 1);
  EXPECT_NEAR(worst[0]["error"], (0.1F - 0.1) / 0.1, 1e-14);
}

TEST_F(Replay, TakesADirectoryAndKeepsANameWithinItsLine) {
  // 57344, -1 and 2^-17, of which the first is too large for an fp16 sum of two.
  const Tensor odd("two\nlines", "F8_E5M2FNUZ", {3}, std::vector<std::uint8_t>{0x7F, 0xC0, 0x01});
  write_file(folder.path() / "rank10.safetensors", file_of({odd}));
  write_file(folder.path() / "rank2.safetensors",
             file_of({floats(odd.name, {57'344, 1, -0x1p-17F})}));
  write_file(folder.path() / "notes.txt", "not gradients");
  const std::string line = "mpx-bench replay " + folder.path().string() + " -d fp16 --wire exact";
  const json results = results_of(1, line);
  EXPECT_THAT(results["files"].get<Row>(),
              testing::ElementsAre(HasSubstr("rank2"), HasSubstr("rank10")));
  EXPECT_EQ(results["results"][1]["overflows"], 1);
  EXPECT_EQ(results["results"][1]["flushed"], 0);
  EXPECT_EQ(results["results"][1]["worst"][0]["name"], odd.name);
  EXPECT_THAT(launch(1, line).out, HasSubstr("two\\nlines (overflow)"));
}

TEST_F(Replay, NamesTheCauseOfAnythingElse) {
  const std::string good = file_of({floats("w", {1, 2})});
  for (const auto& [second, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "/1 is not a whole safetensors file: it is too short"},
           {good.substr(0, good.size() - 1), "'w' lies outside the file"},
           {"PK\3\4 and so on, as a zip file goes", "/1 is a zip archive, as torch.save"},
           {file_of({floats("w", {1, 2, 3})}), "/1 has the float tensor 'w' of shape [3], but "},
           {file_of({floats("v", {1}), floats("w", {1, 2})}), "/1 has the float tensor 'v'"},
           {file_of({}), "/0 has the float tensor 'w' of shape [2], but "},
           {file_of({Tensor("w", "F4", {2}, std::vector<char>{0x21})}),
            "tensor 'w' has the type F4"},
           {file_of({Tensor("w", "C64", {1}, std::vector{1.0})}), "tensor 'w' has the type C64"}}) {
    EXPECT_THAT(refusal({good, second}), HasSubstr(message));
  }
  EXPECT_THAT(refusal({good, good}, " -J " + (folder.path() / "0").string()),
              HasSubstr("-J would overwrite"));
  EXPECT_THAT(refusal({good}), HasSubstr("two or more ranks"));
  EXPECT_THAT(refusal({good}, " nowhere"), HasSubstr("nowhere: No such file"));
  EXPECT_THAT(refusal({file_of({}), file_of({})}), HasSubstr("has no tensor of finite floats"));
  EXPECT_THAT(launch(3, command({good, good})).err, HasSubstr("there are 2 files, but 3 ranks"));
}

}  // namespace
}  // namespace mpx::test
