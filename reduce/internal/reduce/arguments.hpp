// The rules that buffers and arithmetic options obey in every call. Each check throws an Error
// with the code invalid_argument, and allocates only when it does.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "mpx/buffer.hpp"
#include "mpx/op.hpp"

namespace mpx::detail {

[[noreturn]] void refuse(const std::string& message);

// The shortest text that reads back as `value`.
std::string number_text(double value);

void check_dtype(DType dtype);

// `role` names the buffer in messages: "input" or "output".
void check_buffer(const ConstBuffer& buffer, std::string_view role);

// Whether elements of `input` can become elements of `output`.
void check_conversion(const ConstBuffer& input, const Buffer& output);

// Whether two checked buffers share a byte.
bool overlap(const ConstBuffer& a, const ConstBuffer& b);

// The memory that a multiplier is read from. Empty if it is a value.
ConstBuffer multiplier_buffer(const Multiplier& multiplier);

// A multiplier is read again for each chunk, so it must not lie in the output.
void check_multiplier(const Multiplier& multiplier, const Buffer& output);

// Checks the options of a reduction of `n` inputs, and returns the factor of its final product.
float reduction_factor(Op op, double scale, std::size_t n);

// Checks the options against the inputs' dtype, and returns the type that partial results have.
DType partial_type(DType input, Op op, DType accum, double scale);

}  // namespace mpx::detail
