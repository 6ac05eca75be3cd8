// What the parts of the extension share. The package's Python code is the interface for users.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "calls.hpp"
#include "mpx/communicator.hpp"

namespace mpx::python {

// An array's elements, which live as long as it does. The library gets only `buffer`, which may be
// copied and dropped without the GIL.
struct View {
  [[nodiscard]] ConstBuffer input() const { return buffer.times(multiplier); }

  nb::ndarray<nb::ro> owner;
  Buffer buffer;
  float multiplier = 1;
};

using Views = std::vector<const View*>;

// For memory that the caller keeps alive.
inline Buffer buffer_at(std::uintptr_t address, std::size_t count, std::uint8_t dtype,
                        bool on_gpu) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(address), count, static_cast<DType>(dtype),
          on_gpu ? Memory::device : Memory::host};
}

inline Stream stream_at(std::uintptr_t handle) {
  return reinterpret_cast<CUstream_st*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

// A type that Python only hands back.
template <class T>
void bind_opaque(nb::module_& module, const char* name) {
  const nb::class_<T> type(module, name);
}

void bind_calls(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_diagnostics(nb::module_& module);
void bind_training(nb::module_& module);
void bind_local_adamw(nb::module_& module);

}  // namespace mpx::python
