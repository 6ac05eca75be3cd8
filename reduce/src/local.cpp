#include "mpx/local.hpp"

#include <vector>

#include "reduce/arguments.hpp"
#include "reduce/formats.hpp"
#include "reduce/kernels.hpp"

namespace mpx {
namespace {

using detail::refuse;

detail::Source checked_source(const ConstBuffer& input, const Buffer& output) {
  detail::check_pair(input, output);
  return {input.data, input.dtype, input.multiplier};
}

}  // namespace

Result convert(const ConstBuffer& input, const Buffer& output) {
  detail::StatusData status;
  detail::host_kernels().convert({.source = checked_source(input, output),
                                  .out = output.dtype,
                                  .sinks = {output.data},
                                  .count = output.count,
                                  .check_inf = true,
                                  .status = &status},
                                 {});
  return Result(status.found_inf != 0);
}

Result reduce_local(ConstBufferList inputs, const Buffer& output, Op op, DType accum,
                    double scale) {
  if (inputs.size() == 0) refuse("reduce_local needs at least one input");
  thread_local std::vector<detail::Source> sources;  // Kept, so that small calls do not allocate.
  sources.resize(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) sources[i] = checked_source(inputs[i], output);
  const float factor = detail::reduction_factor(op, scale, inputs.size());
  detail::StatusData status;
  detail::host_kernels().reduce({.sources = sources,
                                 .op = op,
                                 .accum = detail::partial_type(inputs[0].dtype, op, accum, scale),
                                 .factor = factor,
                                 .out = output.dtype,
                                 .sinks = {output.data},
                                 .count = output.count,
                                 .status = &status},
                                {});
  return Result(status.found_inf != 0);
}

}  // namespace mpx
