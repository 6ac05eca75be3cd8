// The fused update alone. A step has thousands of arrays, so they come as addresses.
#include "mpx/local_adamw.hpp"

#include "binding.hpp"

namespace mpx::python {
namespace {

// Its address, its count and its dtype's number.
using Array = std::tuple<std::uintptr_t, std::size_t, std::uint8_t>;
// The weights, the gradient, the master and the moments; the step, and the seed.
using Tensor = std::tuple<std::vector<Array>, std::int64_t, std::uint64_t>;

AdamWOptions options_of(double lr, double beta1, double beta2, double eps, double weight_decay,
                        bool amsgrad, bool maximize, std::string_view state) {
  return {.lr = lr,
          .beta1 = beta1,
          .beta2 = beta2,
          .eps = eps,
          .weight_decay = weight_decay,
          .amsgrad = amsgrad,
          .maximize = maximize,
          .state = parse_state_format(state)};
}

void update(const std::vector<Tensor>& given, bool on_gpu, const AdamWOptions& options,
            std::uintptr_t stream) {
  std::vector<AdamWTensor> tensors;
  tensors.reserve(given.size());
  for (const Tensor& tensor : given) {
    const auto buffer = [&, &arrays = std::get<0>(tensor)](std::size_t index) {
      if (index >= arrays.size()) return Buffer();
      const auto& [address, count, dtype] = arrays[index];
      return buffer_at(address, count, dtype, on_gpu);
    };
    tensors.push_back({buffer(0),
                       buffer(1),
                       buffer(2),
                       {buffer(3), buffer(4), buffer(5)},
                       std::get<1>(tensor),
                       std::get<2>(tensor)});
  }
  adamw_update(tensors, options, stream_at(stream));
}

std::array<Buffer, 3> moments_of(const Views& stored) {
  std::array<Buffer, 3> moments;
  for (std::size_t i = 0; i < stored.size(); ++i) moments.at(i) = stored[i]->buffer;
  return moments;
}

}  // namespace

void bind_local_adamw(nb::module_& module) {
  module.def("group_options", &options_of);
  module.def("adamw_update", &update, WithoutGil());
  module.def("moment_bytes", [](std::size_t count, std::uint8_t kind, const AdamWOptions& options) {
    return moment_bytes(count, static_cast<StateKind>(kind), options);
  });
  module.def(
      "decode_moment",
      [](const Views& stored, std::uint8_t kind, const AdamWOptions& options, const View& values) {
        decode_moment(moments_of(stored), static_cast<StateKind>(kind), options, values.buffer);
      },
      WithoutGil());
  module.def(
      "encode_moment",
      [](const View& values, std::uint8_t kind, const AdamWOptions& options, const Views& stored) {
        encode_moment(values.buffer, static_cast<StateKind>(kind), options, moments_of(stored));
      },
      WithoutGil());
}

}  // namespace mpx::python
