#include "mpx/local.hpp"

#include <vector>

#include "reduce/arguments.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx {

Result convert(const ConstBuffer& input, const Buffer& output, const LocalOptions& options) {
  detail::Place place(options.stream);
  detail::check_pair(input, output, place);
  detail::LocalCall call(place, options.status);
  detail::convert_pair(call, input, output, options.stream);
  return call.finish();
}

Result reduce_local(ConstBufferList inputs, const Buffer& output, Op op, DType accum, double scale,
                    const LocalOptions& options) {
  if (inputs.size() == 0) detail::reject("reduce_local needs at least one input");
  if (output.memory == Memory::device && inputs.size() > detail::kMostScatteredSources) {
    detail::reject("on a device, reduce_local takes at most " +
                   std::to_string(detail::kMostScatteredSources) + " inputs");
  }
  detail::Place place(options.stream);
  thread_local std::vector<detail::Source> sources;  // Kept, so that small calls do not allocate.
  sources.resize(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    detail::check_pair(inputs[i], output, place);
    sources[i] = detail::source_of(inputs[i]);
  }
  const float factor = detail::reduction_factor(op, scale, inputs.size());
  const DType partial = detail::partial_type(inputs[0].dtype, op, accum, scale);
  detail::LocalCall call(place, options.status);
  call.kernels().reduce({.sources = sources,
                         .op = op,
                         .accum = partial,
                         .factor = factor,
                         .out = output.dtype,
                         .sinks = {output.data},
                         .count = output.count,
                         .status = call.status()},
                        options.stream);
  return call.finish();
}

}  // namespace mpx
