#include "engine/call.hpp"

#include <algorithm>
#include <bit>
#include <string>
#include <tuple>

#include "reduce/arguments.hpp"
#include "topology/group.hpp"

namespace mpx::detail {
namespace {

using std::to_string;

ConstBuffer input_of(const Segment& s) {
  return {s.input, s.given.size(), s.in, Memory::host, s.multiplier};
}
ConstBuffer output_of(const Segment& s) { return {s.output, s.kept.size(), s.out}; }

}  // namespace

std::string_view to_string(Collective collective) {
  return range_name(collective) + std::size("mpx::") - 1;
}

void Call::assign(const Request& request) {
  planned = planned && differs_only_in_addresses(request);
  static_cast<Request&>(*this) = request;
  const std::size_t buffers = outputs.size();
  const auto for_each_buffer = [&](const auto& visit) {
    for (std::size_t i = 0; i < buffers; ++i)
      buffers == 1 ? visit(i) : about_buffer(i, [&] { visit(i); });
    if (buffers > 1) check_segments_apart();
  };
  if (planned) {
    return for_each_buffer([&](std::size_t i) {
      check_buffers(inputs[i], outputs[i]);
      point_at(segments[i], inputs[i], outputs[i]);
    });
  }

  segments.clear();
  bounds.clear();
  blocks = 0;
  output_bytes = 0;
  memory = memory_of(inputs, outputs);
  factor = reduction_factor(op, scale, size);
  check_dtype(accum);
  if (op == Op::max || op == Op::min) accum = DType::fp32;  // Ignored, so ranks may differ in it.
  if (is_lossy(wire)) to_string(wire);                      // It rejects a number that has no name.
  lossy_ = is_lossy(wire) && size > 1;                      // A single rank sends nothing.
  plan.format = format_of(wire);
  check_rank("root ", root, size);
  check_same_length(inputs, outputs);
  if (!counts.empty() && collective == Collective::allreduce) {
    reject("counts are for reduce_scatter; leave them empty");
  }
  if (!counts.empty() && counts.size() != buffers * size) {
    reject("counts has " + to_string(counts.size()) + " entries, but needs " +
           to_string(buffers * size) + ": one for each rank and buffer");
  }

  for_each_buffer([&](std::size_t i) { add_segment(i); });
  plan.assign(*this);
}

bool Call::differs_only_in_addresses(const Request& other) const {
  const auto options = [](const Request& r) {
    return std::tuple(r.collective, r.op, r.accum, std::bit_cast<std::uint64_t>(r.scale), r.wire,
                      r.root, r.check_inf, r.inputs.size(), r.outputs.size());
  };
  // Their segments do not say how long an input was that is not read.
  if (collective == Collective::broadcast && rank != root) return false;
  if (!other.is_plain() || options(other) != options(*this)) return false;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const auto shape = [](const ConstBuffer& b) { return std::tuple(b.count, b.dtype, b.memory); };
    if (shape(other.inputs[i]) != shape(input_of(segments[i])) ||
        shape(other.outputs[i]) != shape(output_of(segments[i])))
      return false;
  }
  return true;
}

void Call::check_buffers(const ConstBuffer& input, const Buffer& output) const {
  check_buffer(input, "input");
  check_buffer(output, "output");
  check_conversion(input, output);
  if ((input.count != 0 && input.memory != memory) ||
      (output.count != 0 && output.memory != memory))
    reject("it is not in the same kind of memory as the other buffers");
}

void Call::point_at(Segment& segment, const ConstBuffer& input, const Buffer& output) const {
  segment.input = static_cast<const std::byte*>(input.data);
  segment.output = static_cast<std::byte*>(output.data);
  segment.multiplier = input.multiplier;
  check_in_place(segment);
  if (input.count != 0) check_multiplier(input, output);
}

void Call::add_segment(std::size_t index) {
  ConstBuffer input = inputs[index];
  const Buffer& output = outputs[index];
  const std::span shares = counts.empty() ? counts : counts.subspan(index * size, size);
  const Ownership own = ownership.empty() ? Ownership{Segment::kShared} : ownership[index];
  const std::size_t input_count = input.count;
  if (collective == Collective::broadcast && rank != root) input.count = 0;  // It is never read.
  check_buffers(input, output);

  Segment segment{.count = collective == Collective::reduce_scatter ? input_count : output.count,
                  .given = {0, input.count},
                  .kept = {0, output.count},
                  .in = input.dtype,
                  .out = output.dtype,
                  .partial = reduces() ? partial_type(input.dtype, op, accum, scale) : output.dtype,
                  .narrower = width(input.dtype) < width(output.dtype) ? input.dtype : output.dtype,
                  .coded = plan.format.dtype,
                  .first_block = blocks,
                  .owner = own.owner,
                  .in_norm = own.in_norm,
                  .first_residual = own.first_residual};
  if (collective == Collective::reduce_scatter) {
    cut_slices(segment, output.count, shares);
    segment.kept = owned(segment, Cut::slices, rank);
  } else if (collective == Collective::allgather) {
    cut_slices(segment, input_count, shares);
    segment.given = owned(segment, Cut::slices, rank);
  } else if (input_count != output.count) {
    reject("input has " + to_string(input_count) + " elements, but output has " +
           to_string(output.count));
  }
  point_at(segment, input, output);
  blocks += (segment.count + kBlockElements - 1) / kBlockElements;
  output_bytes += output.count * width(output.dtype);
  segments.push_back(segment);
}

void Call::cut_slices(Segment& segment, std::size_t own_count,
                      std::span<const std::size_t> shares) {
  const bool scatters = collective == Collective::reduce_scatter;
  const auto whole = [&] {
    return (scatters ? "input has " : "output has ") + to_string(segment.count) + " elements";
  };
  const auto part = [&] {
    return (scatters ? "output has " : "input has ") + to_string(own_count);
  };

  if (segment.owner != Segment::kShared) {
    if (own_count != (segment.owner == rank ? segment.count : 0))
      reject(whole() + ", but " + part());
    return;
  }
  if (shares.empty()) {
    std::size_t total = 0;
    if (__builtin_mul_overflow(own_count, size, &total) || total != segment.count) {
      reject(whole() + " and " + part() + ", which is not a share of " + to_string(size) +
             " equal ones; for unequal shares, list the counts in the options");
    }
    return;
  }
  if (shares[rank] != own_count) {
    reject(part() + " elements, but counts gives this rank " + to_string(shares[rank]));
  }
  const std::size_t start = bounds.size();
  bounds.push_back(0);
  for (const std::size_t count : shares) {
    if (count > segment.count - bounds.back()) reject(whole() + ", but counts adds up to more");
    bounds.push_back(bounds.back() + count);
  }
  if (bounds.back() != segment.count) {
    reject(whole() + ", but counts adds up to " + to_string(bounds.back()));
  }
  // Equal counts agree with a rank that lists none.
  if (std::count(shares.begin(), shares.end(), own_count) == size) {
    bounds.resize(start);
  } else {
    segment.bounds = start;
  }
}

void Call::check_in_place(const Segment& segment) const {
  if (!overlap(input_of(segment), output_of(segment))) return;
  if (width(segment.in) != width(segment.out)) {
    reject("input and output overlap, which types of different widths must not");
  }
  const std::size_t shared = std::max(segment.given.begin, segment.kept.begin);
  if (segment.input_at(shared) == segment.output_at(shared)) return;
  reject(std::string("input and output partly overlap; in place, ") +
         (collective == Collective::reduce_scatter ? "the output is this rank's slice of the input"
          : collective == Collective::allgather    ? "the input is this rank's slice of the output"
                                                   : "they are the same elements"));
}

void Call::check_segments_apart() {
  extents_.clear();
  for (std::size_t i = 0; i < segments.size(); ++i) {
    extents_.add_pair(input_of(segments[i]), output_of(segments[i]), i);
  }
  extents_.check_apart();
}

void Call::describe(Fingerprint& fingerprint) const {
  fingerprint.add("collective", collective);
  fingerprint.add("number of buffers", segments.size());
  fingerprint.add("memory", static_cast<std::uint64_t>(memory),
                  [&] { return memory == Memory::host ? "host" : "device"; });
  fingerprint.add("wire", wire);
  fingerprint.add("whether there is error feedback", feedback != nullptr);
  if (reduces()) {
    fingerprint.add("op", op);
    fingerprint.add("accumulator", accum);
    // With the sign of a zero, which the results take.
    fingerprint.add("scale", std::bit_cast<std::uint64_t>(scale),
                    [&] { return number_text(scale); });
  } else {
    fingerprint.add("root", root);
    fingerprint.add("check_inf", check_inf);
  }
  const bool gathers = collective == Collective::allgather;
  for (const Segment& segment : segments) {
    if (fingerprint.explains() && segments.size() > 1)
      fingerprint.about("buffer " + to_string(&segment - segments.data()));
    fingerprint.add("input dtype", segment.in);
    fingerprint.add("output dtype", segment.out);
    const bool shared = segment.owner == Segment::kShared;
    const bool unequal = segment.bounds != Segment::kEqual;
    if (gathers || collective == Collective::reduce_scatter) {
      fingerprint.add("owner", segment.owner,
                      [&] { return shared ? "" : to_string(segment.owner); });
      fingerprint.add("the list of counts", unequal ? 1 : 0,
                      [&] { return unequal ? "unequal counts" : "equal counts"; });
    }
    if (!unequal)
      fingerprint.add("count", gathers && shared ? segment.given.size() : segment.count);
    for (int other = 0; unequal && other < size; ++other) {
      fingerprint.add(fingerprint.explains() ? "count for rank " + to_string(other) : "",
                      owned(segment, Cut::slices, other).size());
    }
  }
  fingerprint.about({});
  fingerprint.add("the algorithm that was selected", algorithm);
}

std::size_t Call::elements() const {
  std::size_t total = 0;
  for (const Segment& segment : segments) total += segment.count;
  return total;
}

std::size_t Call::bytes(Encoding encoding) const {
  std::size_t total = 0;
  for (const Segment& segment : segments)
    total += segment.count * width(type_of(segment, encoding));
  return total;
}

Range Call::owned(const Segment& segment, Cut cut, int owner) const {
  if (cut == Cut::whole) return {0, segment.count};
  if (cut == Cut::even) {
    const auto edge = [&](std::size_t r) {
      const std::size_t block = r * (blocks / size) + std::min(r, blocks % size);
      return std::min(segment.count, (std::max(block, segment.first_block) - segment.first_block) *
                                         kBlockElements);
    };
    return {edge(owner), edge(owner + 1)};
  }
  if (collective == Collective::broadcast) return {0, owner == root ? segment.count : 0};
  if (segment.owner != Segment::kShared) return {0, owner == segment.owner ? segment.count : 0};
  if (segment.bounds != Segment::kEqual) {
    return {bounds[segment.bounds + owner], bounds[segment.bounds + owner + 1]};
  }
  const std::size_t share = segment.count / size;
  return {share * owner, share * (owner + 1)};
}

}  // namespace mpx::detail
