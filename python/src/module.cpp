// The module itself: arrays, and what needs no communicator.
#include "binding.hpp"
#include "mpx/local.hpp"
#include "mpx/policy.hpp"
#include "mpx/version.hpp"

namespace mpx::python {
namespace {

bool is_contiguous(const nb::ndarray<nb::ro>& array) {
  std::int64_t expected = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) != 1 && array.stride(axis) != expected) return array.size() == 0;
    expected *= static_cast<std::int64_t>(array.shape(axis));
  }
  return true;
}

Memory memory_of(const nb::ndarray<nb::ro>& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Memory::host;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Memory::device;
    default: throw nb::value_error("it is neither in host memory nor on a CUDA device");
  }
}

template <class Array>
View view_of(const Array& given, std::string_view dtype_name, float multiplier) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it converts a writable one.
  const nb::ndarray<nb::ro> array(given);
  // mpx takes `e4m3` as short for `e4m3fn`, but ml_dtypes has another format of that name.
  if (dtype_name == "float8_e4m3")
    throw nb::value_error("float8_e4m3, which has inf, is not a format of mpx; use float8_e4m3fn");
  const DType dtype = parse_dtype(dtype_name);
  if (array.itemsize() != size_of(dtype)) {
    throw nb::value_error(("its elements have " + std::to_string(array.itemsize()) +
                           " bytes, but " + std::string(to_string(dtype)) + " has " +
                           std::to_string(size_of(dtype)))
                              .c_str());
  }
  if (!is_contiguous(array)) {
    throw nb::value_error("it is not contiguous; pass a contiguous copy, and copy the result back");
  }
  return {
      array, {const_cast<void*>(array.data()), array.size(), dtype, memory_of(array)}, multiplier};
}

void bind_arrays(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def_prop_ro("on_device",
                   [](const View& view) { return view.buffer.memory == Memory::device; })
      .def_prop_ro("address", [](const View& view) {
        return view.buffer.count != 0 ? reinterpret_cast<std::uintptr_t>(view.buffer.data) : 0;
      });
  // A conversion would make a copy, to which writes are lost.
  module.def("readable", &view_of<nb::ndarray<nb::ro>>, nb::arg().noconvert(), nb::arg(), nb::arg(),
             nb::sig("def readable(array: object, dtype: str, multiplier: float, /) -> View"));
  module.def("writable", &view_of<nb::ndarray<>>, nb::arg().noconvert(), nb::arg(), nb::arg(),
             nb::sig("def writable(array: object, dtype: str, multiplier: float, /) -> View"));
  module.def("dtype_number",
             [](std::string_view name) { return static_cast<int>(parse_dtype(name)); });
  module.def("view_at",
             [](std::uintptr_t address, std::size_t count, std::uint8_t dtype, bool on_gpu) {
               return View{{}, buffer_at(address, count, dtype, on_gpu)};
             });
  nb::class_<Result>(module, "Result")
      .def("ready", &Result::ready)
      .def("found_inf", &Result::found_inf, WithoutGil());
  nb::class_<Status>(module, "Status")
      .def("found_inf", &Status::found_inf, WithoutGil())
      .def("reset", [](Status& status, std::uintptr_t stream) { status.reset(stream_at(stream)); });
  module.def("status", [](std::string_view device) { return Status(parse_device(device)); });
  module.def(
      "convert",
      [](const View& input, const View& output, std::uintptr_t stream, Status* status) {
        return convert(input.input(), output.buffer, {stream_at(stream), status});
      },
      nb::arg("input"), nb::arg("output"), nb::arg("stream"), nb::arg("status").none(),
      WithoutGil());
}

void bind_policies(nb::module_& module) {
  module.def("policy", [](std::string_view name) {
    const PrecisionPolicy policy = parse_policy(name);
    return std::tuple(policy.name, to_string(policy.parameter), to_string(policy.compute),
                      to_string(policy.accum), to_string(policy.scaler_mode));
  });
  module.def("recommended_policy",
             [](int major, int minor) { return recommended_policy(major, minor).name; });
}

}  // namespace
}  // namespace mpx::python

NB_MODULE(_core, module) {  // NOLINT: the macro's names and parameters are nanobind's.
  using namespace mpx::python;
  // A failed communicator keeps its transport for good, and a trainer's globals outlive the module.
  nb::set_leak_warnings(false);
  bind_calls(module);
  bind_diagnostics(module);
  module.def("version", &mpx::version);
  bind_arrays(module);
  bind_policies(module);
  bind_communicator(module);
  bind_training(module);
  bind_local_adamw(module);
}
