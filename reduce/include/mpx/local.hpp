// The collectives' arithmetic on one process's own buffers. Nothing here is collective.
//
// A call's buffers are all on the host or all on one device, where the call is queued on a stream.
#pragma once

#include <string_view>

#include "mpx/buffer.hpp"
#include "mpx/export.hpp"
#include "mpx/op.hpp"
#include "mpx/result.hpp"

namespace mpx {

/// Rounds each element of `input`, times its multiplier, once to the type of `output`, and flags
/// inf, NaN and overflow. Within one dtype, with no multiplier, it copies the bits. The buffers
/// are the same bytes or do not overlap. Throws an Error for invalid arguments.
MPX_EXPORT Result convert(const ConstBuffer& input, const Buffer& output,
                          const LocalOptions& options = {});

/// Gives the bits and the flag of an allreduce in which rank r holds `inputs[r]`. Each input is
/// the same bytes as `output` or does not overlap it. A device takes up to 64 inputs. Throws an
/// Error for invalid arguments.
MPX_EXPORT Result reduce_local(ConstBufferList inputs, const Buffer& output, Op op = Op::sum,
                               DType accum = DType::fp32, double scale = 1,
                               const LocalOptions& options = {});

/// The instruction set that the host kernels use on this processor, such as `AVX2` or `NEON`.
MPX_EXPORT std::string_view simd_target();

}  // namespace mpx
