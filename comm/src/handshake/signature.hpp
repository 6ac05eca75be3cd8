#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/call.hpp"
#include "handshake/control.hpp"
#include "mpx/error.hpp"

namespace mpx::detail {

// What the ranks must agree on in a call, as a list of fields. Calls compare a hash of it. The
// fields themselves travel only to explain a disagreement.
class Signature {
 public:
  using Hash = std::array<std::uint64_t, 2>;

  void assign(const Call& call);
  [[nodiscard]] Hash hash() const;

  // Collective, once the ranks know that something is wrong. `fault` is what is invalid on this
  // rank, if anything. Every rank gets the same error.
  Error explain(Control& control, const std::optional<Error>& fault) const;

 private:
  enum class Kind : std::uint32_t {
    collective,
    buffers,
    memory,
    op,
    accum,
    scale,
    wire,
    feedback,
    root,
    check_inf,
    // Of a segment:
    in,
    out,
    owner,
    unequal,
    count,
    slice,
  };
  struct Field {
    Kind kind;
    std::uint32_t segment;
    std::uint64_t value;
  };

  [[nodiscard]] static std::string name(const std::vector<Field>& fields, std::size_t position);
  [[nodiscard]] static std::string text(Kind kind, std::uint64_t value);

  // Each field's kind follows from the values before it. So where two ranks first differ, they
  // differ in the value of one field.
  std::vector<Field> fields_;
};

}  // namespace mpx::detail
