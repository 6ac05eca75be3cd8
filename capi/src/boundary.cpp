#include "boundary.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <new>

#include "mpx/error.hpp"
#include "mpx/version.hpp"

namespace mpx::capi {
namespace {

// It needs no allocation and no destructor, so it works without memory, and during exit.
thread_local std::array<char, 4096> last_error = {};

// A larger size is taken for one that was never initialized, and the struct is not read that far.
constexpr std::size_t kLargestStruct = 1024;
constexpr mpx_buffer_t kNoBuffer = MPX_BUFFER_INIT(nullptr, 0, MPX_DTYPE_FP32, MPX_MEMORY_HOST);

Buffer output_of(const mpx_buffer_t& buffer) {
  return {buffer.data, buffer.count, dtype_of(buffer.dtype),
          enum_of<Memory>(buffer.memory, "memory")};
}

ConstBuffer input_of(const mpx_buffer_t& buffer) {
  if (buffer.multiplier_pointer != nullptr)
    return output_of(buffer).times(buffer.multiplier_pointer);
  return output_of(buffer).times(static_cast<float>(buffer.multiplier));
}

}  // namespace

void invalid(const std::string& reason) { throw Error(ErrorCode::invalid_argument, reason); }

void invalid_null(const char* name) { invalid(std::string(name) + " is null"); }

mpx_error_t report(const char* function) noexcept {
  const auto keep = [&](ErrorCode code, const char* text) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, text);
    return static_cast<mpx_error_t>(code);
  };
  try {
    throw;
  } catch (const Error& error) {
    return keep(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return keep(ErrorCode::system, "out of memory");
  } catch (const std::exception& error) {
    return keep(ErrorCode::system, error.what());
  } catch (...) {
    return keep(ErrorCode::system, "an exception of unknown type");
  }
}

std::size_t read_bytes(const void* given, void* copy, std::size_t known, const char* name) {
  const auto* bytes = &required(static_cast<const char*>(given), name);
  std::size_t size = 0;
  std::memcpy(&size, bytes, sizeof size);
  if (size == 0 || size % sizeof size != 0 || size > kLargestStruct) {
    invalid(std::string(name) + " has the struct_size " + std::to_string(size) +
            "; initialize it with its macro");
  }
  const std::size_t common = std::min(size, known);
  if (copy != nullptr) std::memcpy(copy, bytes, common);
  if (std::any_of(bytes + common, bytes + size, [](char byte) { return byte != 0; })) {
    invalid(std::string(name) + " sets a field that mpx " + std::string(version()) +
            " does not have; it needs a newer library");
  }
  return size;
}

void write_bytes(void* given, const void* value, std::size_t known, const char* name) {
  constexpr std::size_t kTag = sizeof(std::size_t);
  const std::size_t common = std::min(read_bytes(given, nullptr, known, name), known);
  std::memcpy(static_cast<char*>(given) + kTag, static_cast<const char*>(value) + kTag,
              common - kTag);
}

std::vector<std::size_t> numbers_of(const std::size_t* array, std::size_t length,
                                    const char* name) {
  if (length == 0) return {};
  return {&required(array, name), array + length};
}

ConstBuffer read_input(const mpx_buffer_t* buffer, const char* name) {
  return input_of(read_struct(buffer, kNoBuffer, name));
}

Buffer read_output(const mpx_buffer_t* buffer, const char* name) {
  return output_of(read_struct(buffer, kNoBuffer, name));
}

void Buffers::read_inputs(const mpx_buffer_t* array, std::size_t length, const char* name) {
  read_array(array, length, kNoBuffer, name,
             [&](const mpx_buffer_t& buffer) { inputs_.push_back(input_of(buffer)); });
}

void Buffers::read_outputs(const mpx_buffer_t* array, std::size_t length, const char* name) {
  read_array(array, length, kNoBuffer, name,
             [&](const mpx_buffer_t& buffer) { outputs_.push_back(output_of(buffer)); });
}

}  // namespace mpx::capi

const char* mpx_last_error() { return mpx::capi::last_error.data(); }
