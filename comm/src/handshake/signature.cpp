#include "handshake/signature.hpp"

#include <xxhash.h>

#include <algorithm>
#include <bit>

#include "reduce/arguments.hpp"

namespace mpx::detail {

void Signature::assign(const Call& call) {
  fields_.clear();
  std::uint32_t index = 0;
  const auto add = [&](Kind kind, auto value) {
    fields_.push_back({kind, index, static_cast<std::uint64_t>(value)});
  };
  add(Kind::collective, call.collective);
  add(Kind::buffers, call.segments.size());
  add(Kind::memory, call.memory);
  add(Kind::wire, call.wire);
  if (call.wire != Wire::exact) add(Kind::feedback, call.has_feedback);
  if (call.reduces()) {
    add(Kind::op, call.op);
    add(Kind::accum, call.accum);
    add(Kind::scale, std::bit_cast<std::uint64_t>(call.scale));
  } else {
    add(Kind::root, call.root);
    add(Kind::check_inf, call.check_inf);
  }
  const bool gathers = call.collective == Collective::allgather;
  for (const Segment& segment : call.segments) {
    add(Kind::in, segment.in);
    add(Kind::out, segment.out);
    const bool unequal = segment.bounds != Segment::kEqual;
    const bool sliced = gathers || call.collective == Collective::reduce_scatter;
    if (sliced) add(Kind::owner, segment.owner);
    if (sliced) add(Kind::unequal, unequal);
    if (unequal) {
      for (int r = 0; r < call.size; ++r)
        add(Kind::slice, call.owned(segment, Cut::slices, r).size());
    } else {
      add(Kind::count,
          gathers && segment.owner == Segment::kShared ? segment.given.size() : segment.count);
    }
    ++index;
  }
}

Signature::Hash Signature::hash() const {
  const XXH128_hash_t hash = XXH3_128bits(fields_.data(), fields_.size() * sizeof(Field));
  return {hash.low64, hash.high64};
}

Error Signature::explain(Control& control, const std::optional<Error>& fault) const {
  const std::string faults = faults_by_rank(control.gather_text(fault ? fault->what() : ""));
  if (!faults.empty()) {
    const std::vector<ErrorCode> codes =
        control.gather(fault ? fault->code() : ErrorCode::invalid_argument);
    const bool lacks_memory = std::ranges::count(codes, ErrorCode::system) != 0;
    return {lacks_memory ? ErrorCode::system : ErrorCode::invalid_argument, faults};
  }

  struct Difference {
    std::uint64_t position;  // Of this rank's first field that is not rank 0's.
    std::uint64_t value;
  };
  const std::vector<Field> first = control.broadcast(std::span(fields_));
  const auto [mine, theirs] =
      std::mismatch(fields_.begin(), fields_.end(), first.begin(), first.end(),
                    [](const Field& a, const Field& b) { return a.value == b.value; });
  const std::vector<Difference> differences = control.gather(Difference{
      static_cast<std::uint64_t>(theirs - first.begin()), mine == fields_.end() ? 0 : mine->value});

  std::size_t position = first.size();
  for (const Difference& difference : differences)
    position = std::min(position, difference.position);
  if (position == first.size()) {
    return {ErrorCode::transport, "the ranks' arguments agree, so a header was damaged in transit"};
  }
  std::vector<std::string> values;
  values.reserve(differences.size());
  for (const Difference& difference : differences) {
    const bool differs = difference.position == position;
    values.push_back(
        text(first[position].kind, differs ? difference.value : first[position].value));
  }
  return {ErrorCode::mismatch, name(first, position) + " differs: " + values_by_rank(values)};
}

std::string Signature::name(const std::vector<Field>& fields, std::size_t position) {
  static constexpr std::array kNames = {"collective",  "number of buffers",
                                        "memory",      "op",
                                        "accumulator", "scale",
                                        "wire",        "whether there is error feedback",
                                        "root",        "check_inf",
                                        "input dtype", "output dtype",
                                        "owner",       "the list of counts",
                                        "count",       "count"};
  const Field& field = fields[position];
  std::string text = kNames.at(static_cast<std::size_t>(field.kind));
  if (field.kind == Kind::slice) {
    std::size_t rank = 0;
    while (fields[position - rank - 1].kind == Kind::slice) ++rank;
    text += " for rank " + std::to_string(rank);
  }
  if (field.kind >= Kind::in && fields.back().segment > 0) {
    text += " of buffer " + std::to_string(field.segment);
  }
  return text;
}

std::string Signature::text(Kind kind, std::uint64_t value) {
  switch (kind) {
    case Kind::collective: return std::string(to_string(static_cast<Collective>(value)));
    case Kind::memory: return static_cast<Memory>(value) == Memory::host ? "host" : "device";
    case Kind::op: return std::string(to_string(static_cast<Op>(value)));
    case Kind::accum:
    case Kind::in:
    case Kind::out: return std::string(to_string(static_cast<DType>(value)));
    case Kind::scale: return number_text(std::bit_cast<double>(value));
    case Kind::wire: return std::string(to_string(static_cast<Wire>(value)));
    case Kind::feedback:
    case Kind::check_inf: return value != 0 ? "true" : "false";
    case Kind::owner:
      return static_cast<int>(value) == Segment::kShared ? "none" : std::to_string(value);
    case Kind::unequal: return value != 0 ? "unequal counts" : "equal counts";
    default: return std::to_string(value);
  }
}

}  // namespace mpx::detail
