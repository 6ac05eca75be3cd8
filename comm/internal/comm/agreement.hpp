// The failure rules, for collective operations that are built on a communicator: if one rank has a
// fault, or the ranks disagree, all throw the same error, and the communicator stays usable.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/collectively.hpp"
#include "mpx/communicator.hpp"
#include "mpx/error.hpp"

namespace mpx::detail {

// The values that the ranks must agree on. They are hashed, and become text only to explain a
// disagreement. Each name follows from the values before it.
class Terms {
 public:
  explicit Terms(bool as_text) : as_text_(as_text) {}

  // Until the next call, names are followed by "of <kind> '<name>'". An empty kind ends that.
  void about(std::string_view kind, std::string_view name = {});
  void add(std::string_view name, std::string_view value);
  void add(std::string_view name, double value);
  void add_flag(std::string_view name, bool value) { add(name, value ? "true" : "false"); }

  struct Line {
    std::string name;
    std::string value;
  };
  [[nodiscard]] std::uint64_t hash() const { return hash_; }
  [[nodiscard]] const std::vector<Line>& lines() const { return lines_; }

 private:
  bool as_text_;
  std::uint64_t hash_ = 0;
  std::string subject_;
  std::vector<Line> lines_;
};

using Fault = std::optional<Error>;
using Describe = std::function<void(Terms&)>;
// A few numbers that each rank tells the others in the same exchange.
using Share = std::array<double, 6>;

// Runs `action`, which is local, and returns what it threw.
Fault attempt(const std::function<void()>& action);

// The same for an action that is collective over `comm`, and throws on all ranks or on none. The
// communicator's failure is thrown on, since nothing more can be agreed.
Fault attempt_together(const Communicator& comm, const std::function<void()>& action);

// Collective. `what` names the operation, in errors and as the first term. `describe` may be empty,
// and is not called on a rank with a fault. Returns the ranks' shares.
std::vector<Share> agree(const Communicator& comm, std::string_view what, const Fault& fault,
                         const Describe& describe = {}, const Share& share = {});

// Collective. Every rank's record, in rank order. It has no padding.
template <class Record>
std::vector<Record> gather(const Communicator& comm, const Record& mine) {
  std::vector<Record> all(comm.size());
  comm.allgather(ConstBuffer{&mine, sizeof mine, DType::uint8},
                 Buffer{all.data(), all.size() * sizeof mine, DType::uint8});
  return all;
}

// Collective. Every rank's text, in rank order.
std::vector<std::string> gather_texts(const Communicator& comm, std::string_view mine);

// The same for texts that may be long, or will be stored. If a rank has no memory for them, or one
// is damaged in transit, all ranks throw, and the communicator stays usable.
std::vector<std::string> gather_documents(const Communicator& comm, std::string_view what,
                                          std::string_view mine);

}  // namespace mpx::detail
