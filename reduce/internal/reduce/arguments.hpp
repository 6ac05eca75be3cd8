// The rules that buffers and arithmetic options obey in every call. Each check throws an Error
// with the code invalid_argument, and allocates only when it does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "mpx/buffer.hpp"
#include "mpx/error.hpp"
#include "mpx/op.hpp"
#include "reduce/runtime/errors.hpp"

namespace mpx::detail {

class Place;

[[noreturn, gnu::noinline]] inline void reject(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

// The shortest text that reads back as `value`.
std::string number_text(double value);

// "<name> is <value>, but must be <rule>", unless `holds`.
void check_value(bool holds, std::string_view name, double value, std::string_view rule);
void check_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most);

// The largest count of steps. Any reader of JSON keeps it exact.
inline constexpr std::int64_t kLargestCounter = std::int64_t{1} << 53;

// Runs `check`, and puts `subject()` in front of what it throws.
template <class Subject, class Check>
void about(const Subject& subject, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    throw with_subject(subject, error);
  }
}

template <class Check>
void about_buffer(std::size_t index, const Check& check) {
  about([&] { return "buffer " + std::to_string(index); }, check);
}

void check_dtype(DType dtype);

// Whether the host can tell that it changes nothing.
constexpr bool is_one(const Multiplier& multiplier) {
  return multiplier.pointer() == nullptr && multiplier.value() == 1;
}

// False for device memory and for addresses that are not mapped.
bool host_can_read(const void* data);

// `role` names the buffer in messages, such as "input".
void check_buffer(const ConstBuffer& buffer, std::string_view role);

// Whether elements of `input` can become elements of `output`.
void check_conversion(const ConstBuffer& input, const Buffer& output);

// The next three also add the buffers to `place`.

// check_buffer(), for a buffer that must hold floats.
void check_floats(const ConstBuffer& buffer, std::string_view role, Place& place);

// All that a conversion within one process needs of its input and output.
void check_pair(const ConstBuffer& input, const Buffer& output, Place& place);
// The same for lists of floats, where no output overlaps a buffer of another pair.
void check_pairs(ConstBufferList inputs, BufferList outputs, Place& place);

void check_same_length(ConstBufferList inputs, BufferList outputs);

// Where a call's buffers are. An empty one counts only if all are.
Memory memory_of(ConstBufferList inputs, BufferList outputs);

// Whether two checked buffers share a byte.
bool overlap(const ConstBuffer& a, const ConstBuffer& b);

// The memory that a multiplier is read from. Empty if it is a value.
ConstBuffer multiplier_buffer(const Multiplier& multiplier, Memory memory);

// A multiplier is read again for each chunk, so it must not lie in the output.
void check_multiplier(const ConstBuffer& input, const Buffer& output);

// Checks the options of a reduction of `n` inputs, and returns the factor of its final product.
float reduction_factor(Op op, double scale, std::size_t n);

// Checks the options against the inputs' dtype, and returns the type that partial results have.
DType partial_type(DType input, Op op, DType accum, double scale);

}  // namespace mpx::detail
