// The device's kernels give the bits of the host's, which the other suites hold to the oracle.
#include <cmath>
#include <cstring>

#include "device/streams.hpp"
#include "oracle/device_memory.hpp"
#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using oracle::Code;
using oracle::mix;

struct Outcome {
  std::vector<Bytes> outputs;
  bool flag = false;
};

void expect_the_hosts(const std::function<Outcome()>& run) {
  const Outcome expected = on_host(run);
  const Outcome got = run();
  EXPECT_EQ(got.flag, expected.flag);
  for (std::size_t i = 0; i < got.outputs.size(); ++i) {
    const auto [mine, theirs] = std::ranges::mismatch(got.outputs[i], expected.outputs[i]);
    ASSERT_TRUE(mine == got.outputs[i].end())
        << "output " << i << ", byte " << mine - got.outputs[i].begin() << ": " << +*mine << " for "
        << +*theirs;
  }
}

Bytes packed(DType dtype, std::size_t count, const std::function<Code(std::size_t)>& code_at) {
  Bytes bytes(count * size_of(dtype));
  for (std::size_t i = 0; i < count; ++i) {
    const Code code = code_at(i);
    std::memcpy(&bytes[i * size_of(dtype)], &code, size_of(dtype));
  }
  return bytes;
}

// At offset 0 the fused kernels and the hardware's conversions run, and otherwise the general
// kernel.
void expect_conversion(DType in, const Bytes& input, DType out) {
  for (const std::size_t offset : {0, 1}) {
    SCOPED_TRACE(std::string(to_string(in)) + " to " + std::string(to_string(out)) + " from " +
                 std::to_string(offset));
    expect_the_hosts([&] {
      Elements from(in, input);
      Elements to(out, from.size());
      const std::size_t count = from.size() - offset;
      const bool flag = convert(from.part(offset, count), to.part(offset, count)).found_inf();
      return Outcome{{to.bytes()}, flag};
    });
  }
}

TEST(Kernels, ConvertEveryCodeToEveryType) {
  for (const DType in : std::span(kFloatTypes).subspan(1)) {
    const Bytes codes =
        packed(in, std::size_t{1} << (8 * size_of(in)), [](std::size_t i) { return i; });
    for (const DType out : kFloatTypes) expect_conversion(in, codes, out);
  }
}

TEST(Kernels, RoundAtAndBesideEveryTie) {
  constexpr std::array<Code, 10> kLow = {0,      1,      0x0FFF, 0x1000, 0x1001,
                                         0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF};
  const Bytes values = packed(DType::fp32, kLow.size() << 16, [&](std::size_t i) {
    return i / kLow.size() << 16 | kLow[i % kLow.size()];
  });
  for (const DType out : kFloatTypes) expect_conversion(DType::fp32, values, out);
}

TEST(Kernels, ReduceInEveryCombinationOfTypes) {
  std::uint64_t seed = 0;
  for (const DType in : kFloatTypes) {
    for (const DType out : kFloatTypes) {
      for (const std::size_t sources : {1, 2, 3, 5, 8, 9, 19}) {
        const std::uint64_t random = mix(++seed, 0);
        // Mostly what the fused kernels take.
        const bool plain = out == in || out == DType::fp32 || in == DType::fp32 ||
                           (size_of(in) == 1 && out == DType::bf16);
        const DType accum = plain ? DType::fp32 : kFloatTypes[random % 8];
        const auto op = static_cast<Op>(random / 8 % (plain ? 2 : 4));
        const std::size_t count = 8200 + random / 32 % 64;
        const bool finite = random / 2048 % 4 != 0;
        SCOPED_TRACE(testing::Message() << sources << " of " << to_string(in) << " to "
                                        << to_string(out) << ", seed " << seed);
        expect_the_hosts([&] {
          std::vector<Elements> data;
          std::vector<ConstBuffer> inputs;
          Elements weight = floats({0.37F});
          for (std::size_t s = 0; s < sources; ++s) {
            data.push_back(finite ? elements_of(in, gaussian(count, mix(seed, s)))
                                  : Elements(in, packed(in, count, [&](std::size_t i) {
                                               return mix(seed + s, i);
                                             })));
            inputs.push_back(data.back().buffer());
            if (s % 4 == 1)
              inputs.back().multiplier = static_cast<const float*>(weight.buffer().data);
            if (s % 4 == 2) inputs.back().multiplier = -0.5F;
          }
          Elements output(out, count);
          const bool flag =
              reduce_local(inputs, output.buffer(), op, accum, op == Op::mean ? 0.3 : 1)
                  .found_inf();
          return Outcome{{output.bytes()}, flag};
        });
      }
    }
  }
}

TEST(Kernels, RefuseMoreScatteredInputsThanTheyTake) {
  Elements ones = floats(Values(200, 1));
  Elements sum(DType::fp32, 1);
  std::vector<Buffer> inputs(65);
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = ones.part(i * i % 197, 1);
  EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { reduce_local(inputs, sum.buffer()); }),
              testing::HasSubstr("at most 64 inputs"));
  inputs.pop_back();
  reduce_local(inputs, sum.buffer());
  EXPECT_EQ(sum.values()[0], 64);
}

std::vector<BlockFormat> block_formats() {
  std::vector<BlockFormat> formats = {{DType::e4m3fn, BlockScale::amax, 64, 100}};
  for (const DType dtype : {DType::e4m3fn, DType::e5m2, DType::fp16, DType::hif8, DType::uint8}) {
    for (const std::size_t size : {32, 128, 512, 4096})
      formats.push_back({dtype, BlockScale::amax, size});
  }
  for (const DType dtype : {DType::e4m3fn, DType::e5m2}) {
    for (const BlockScale scale : {BlockScale::mx, BlockScale::mx_floor})
      formats.push_back({dtype, scale});
  }
  return formats;
}

DType scale_type(const BlockFormat& format) {
  return format.scale == BlockScale::amax ? DType::fp32 : DType::uint8;
}

TEST(Kernels, QuantizeAndDequantizeInEveryFormat) {
  std::uint64_t seed = 0;
  for (const BlockFormat& format : block_formats()) {
    for (const bool finite : {true, false}) {
      // Blocks of zeros and near both ends of the range, and a short one last.
      ++seed;
      Values values = gaussian(9 * format.block_size + 16'400 + seed, seed);
      constexpr std::array kExponents = {0, -140, 120, -1000, 13, -70};
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = std::ldexp(
            values[i], kExponents[i / format.block_size % 6] - static_cast<int>(i % 3 * (i % 11)));
      if (!finite) values[1] = -NAN, values.back() = -INFINITY;
      const DType wide = seed % 3 == 0 ? DType::bf16 : DType::fp32;
      const std::size_t offset = seed / 2 % 2;
      const std::size_t count = values.size() - offset;
      SCOPED_TRACE(testing::Message() << to_string(format.dtype) << " in blocks of "
                                      << format.block_size << ", seed " << seed);
      expect_the_hosts([&] {
        Elements input = elements_of(wide, values);
        Elements codes(format.dtype, values.size());
        Elements scales(scale_type(format), block_count(format, count));
        Elements back(wide, count);
        EXPECT_EQ(quantize(input.part(offset, count).times(0.75F), format,
                           codes.part(offset, count), scales.buffer())
                      .found_inf(),
                  !finite);
        const bool flag =
            dequantize(codes.part(offset, count), scales.buffer(), format, back.buffer())
                .found_inf();
        return Outcome{{codes.bytes(), scales.bytes(), back.bytes()}, flag};
      });
    }
  }
}

TEST(Kernels, DequantizeAnyCodesUnderAnyScales) {
  for (const BlockFormat& format : block_formats()) {
    const std::size_t count = 40 * format.block_size + 3;
    SCOPED_TRACE(testing::Message()
                 << to_string(format.dtype) << " in blocks of " << format.block_size);
    expect_the_hosts([&] {
      Elements codes(format.dtype,
                     packed(format.dtype, count, [](std::size_t i) { return mix(1, i); }));
      Elements scales(scale_type(format), packed(scale_type(format), block_count(format, count),
                                                 [](std::size_t i) { return mix(2, i) >> 33; }));
      Elements output(DType::fp32, count);
      const bool flag =
          dequantize(codes.buffer(), scales.buffer(), format, output.buffer()).found_inf();
      return Outcome{{output.bytes()}, flag};
    });
  }
}

TEST(Kernels, MeasureAndCastEveryType) {
  const auto run = [] {
    Outcome outcome;
    World{1}.run([&](const Communicator& comm) {
      Fp8Scaler fp8(comm);
      Values found;
      for (const DType dtype : kFloatTypes) {
        Elements data = elements_of(dtype, gaussian(20'011, size_of(dtype)));
        const std::array list = {data.part(0, 16'400).times(3), data.part(16'401, 3610).times(1)};
        for (const double p : {1.0, 2.0, 3.5, double{INFINITY}})
          found.push_back(grad_norm(comm, list, {.norm_type = p}));
        for (const TensorRole role : {TensorRole::forward, TensorRole::gradient}) {
          Elements codes(fp8.dtype(role), list[0].count);
          fp8.cast(to_string(role), role, list[0], codes.buffer());
          fp8.update();
          outcome.outputs.push_back(codes.bytes());
          found.push_back(fp8.history(to_string(role)).back());
        }
      }
      outcome.outputs.push_back(floats(found).bytes());
    });
    return outcome;
  };
  expect_the_hosts(run);
}

TEST(Kernels, UpdateInEveryFormat) {
  EXPECT_EQ(varied_run(), on_host([] { return varied_run(); }));
}

TEST(Kernels, UpdateWeightsAtAnyOffset) {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    expect_the_hosts([&] {
      Outcome outcome;
      World{2}.run([&](const Communicator& comm) {
        Elements weights = elements_of(dtype, gaussian(9000, 0));
        Elements gradients = elements_of(dtype, gaussian(9000, 1 + comm.rank()));
        std::vector<Parameter> parameters;
        for (std::size_t first = 0, count = 1; first + count < 9000; first += count++)
          parameters.push_back(
              {std::to_string(count), weights.part(first, count), gradients.part(first, count)});
        ShardedAdamW adam(comm, parameters, {.max_grad_norm = 1});
        for (int step = 0; step < 3; ++step) adam.step();
        if (comm.rank() == 0) outcome.outputs = {weights.bytes()};
      });
      return outcome;
    });
  }
}

// `count` bytes, of which the last few are 2.0 in e5m2.
float norm_of_zeros_and_twos(std::size_t count) {
  float norm = 0;
  World{1}.run([&](const Communicator& comm) {
    const auto memory = oracle::allocate_on_device(count);
    check_cuda(cudaMemsetAsync(memory.get(), 0, count - 9));
    check_cuda(cudaMemsetAsync(memory.get() + count - 9, 0x40, 9));
    const Buffer all{memory.get(), count, DType::e5m2, Memory::device};
    convert(all.times(2), all);
    norm = grad_norm(comm, std::array{all});
  });
  return norm;
}

TEST(Kernels, SumMoreTilesThanAGridHasBlocks) { EXPECT_EQ(norm_of_zeros_and_twos(68'000'001), 12); }

TEST(Huge, KernelsIndexBeyond32Bits) {
  EXPECT_EQ(norm_of_zeros_and_twos((std::size_t{1} << 32) + 24), 12);
}

}  // namespace
}  // namespace mpx::test
