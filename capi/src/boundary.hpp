// How arguments come in from C, and how results and errors go back.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <memory_resource>
#include <string>
#include <tuple>
#include <vector>

#include "comm/agreement.hpp"
#include "mpx/adamw.hpp"
#include "mpx/error.hpp"
#include "mpx/mpx.h"

namespace mpx::capi {

[[noreturn]] void invalid(const std::string& reason);
[[noreturn, gnu::noinline]] void invalid_null(const char* name);

// Makes the exception being handled the thread's last error.
mpx_error_t report(const char* function) noexcept;

template <class Action>
mpx_error_t guarded(const char* function, const Action& action) noexcept {
  try {
    action();
    return MPX_SUCCESS;
  } catch (...) {
    return report(function);
  }
}

// Reads the arguments of a collective call. If that throws, the call fails on all ranks.
template <class Read>
void read_or_refuse(const Communicator& comm, const Read& read) {
  try {
    read();
  } catch (const std::bad_alloc&) {
    detail::fail_collectively("reading the arguments", comm);
  } catch (const std::exception& fault) {
    comm.refuse(fault.what());
  }
}

// Makes the handle of what make() builds collectively.
template <class Handle, class Make>
Handle* new_collectively(const std::shared_ptr<const Communicator>& comm, const Make& make) try {
  return new Handle{comm, make()};
} catch (const std::bad_alloc&) {
  detail::fail_collectively("making the handle", *comm);
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) invalid_null(name);
  return *pointer;
}

inline const char* text_of(const char* text, const char* name) { return &required(text, name); }

template <class T, class Value>
void store_if_wanted(T* place, Value value) {
  if (place != nullptr) *place = value;
}

// The last enumerator of each type that crosses the boundary.
inline constexpr std::tuple kLasts = {ErrorCode::device,
                                      DType::uint8,
                                      Memory::device,
                                      DeviceType::cuda,
                                      Op::min,
                                      Wire::int8,
                                      Algorithm::peer,
                                      ScalerMode::off,
                                      StateFormat::adaptive8,
                                      MasterFormat::remainder,
                                      StateKind::max_second_moment};
template <class Enum>
inline constexpr auto kLast = static_cast<std::int32_t>(std::get<Enum>(kLasts));

template <class Enum>
Enum enum_of(std::int64_t value, const char* name) {
  if (value < 0 || value > kLast<Enum>) {
    invalid(std::string(name) + " is " + std::to_string(value) + ", but must be from 0 to " +
            std::to_string(kLast<Enum>));
  }
  return static_cast<Enum>(value);
}

inline DType dtype_of(mpx_dtype_t dtype, const char* name = "dtype") {
  return enum_of<DType>(dtype, name);
}
inline Op op_of(mpx_op_t op) { return enum_of<Op>(op, "op"); }
inline Wire wire_of(mpx_wire_t wire) { return enum_of<Wire>(wire, "wire"); }
inline Stream stream_of(void* stream) { return static_cast<CUstream_st*>(stream); }

// A caller's struct may be shorter than this release's type, so it is only ever touched as bytes.
// Returns its size. What it has in common with the `known` bytes goes to `copy`, if that is set,
// even when the rest is refused.
std::size_t read_bytes(const void* given, void* copy, std::size_t known, const char* name);
void write_bytes(void* given, const void* value, std::size_t known, const char* name);

template <class T>
T read_struct(const T* given, T defaults, const char* name) {
  read_bytes(given, &defaults, sizeof(T), name);
  return defaults;
}

template <class T>
T read_options(const T* given, T defaults) {
  return given != nullptr ? read_struct(given, defaults, "options") : defaults;
}

template <class T>
void write_struct(T* given, const T& value, const char* name) {
  write_bytes(given, &value, sizeof(T), name);
}

// The first element's size is the stride.
template <class T, class Use>
void read_array(const T* array, std::size_t length, const T& defaults, const char* name,
                const Use& use) {
  if (length == 0) return;
  const auto* at = reinterpret_cast<const std::byte*>(&required(array, name));
  std::size_t stride = 0;
  for (std::size_t i = 0; i < length; ++i, at += stride) {
    try {
      T element = defaults;
      const std::size_t size = read_bytes(at, &element, sizeof(T), "the struct");
      if (i > 0 && size != stride) invalid("its struct_size is not that of the first");
      stride = size;
      use(element);
    } catch (const std::runtime_error& fault) {
      invalid(std::string(name) + "[" + std::to_string(i) + "]: " + fault.what());
    }
  }
}

std::vector<std::size_t> numbers_of(const std::size_t* array, std::size_t length, const char* name);

ConstBuffer read_input(const mpx_buffer_t* buffer, const char* name);
Buffer read_output(const mpx_buffer_t* buffer, const char* name);

// The buffers of one call. A few need no allocation.
class Buffers {
 public:
  void read_inputs(const mpx_buffer_t* array, std::size_t length, const char* name);
  void read_outputs(const mpx_buffer_t* array, std::size_t length, const char* name);

  [[nodiscard]] ConstBufferList inputs() const { return inputs_; }
  [[nodiscard]] BufferList outputs() const { return outputs_; }

 private:
  alignas(ConstBuffer) std::array<std::byte, 1024> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size(),
                                              std::pmr::new_delete_resource()};
  std::pmr::vector<ConstBuffer> inputs_{&memory_};
  std::pmr::vector<Buffer> outputs_{&memory_};
};

// Collective. Reads the options, and wraps the communicator that `make` builds in a handle.
void connect(const mpx_comm_options_t* options, mpx_comm_t* comm,
             const std::function<Communicator(const CommOptions&)>& make);

}  // namespace mpx::capi
