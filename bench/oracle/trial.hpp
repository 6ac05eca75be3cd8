#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mpx/communicator.hpp"
#include "oracle/problem.hpp"
#include "oracle/wire_bound.hpp"

namespace mpx::oracle {

// What one rank found in its outputs.
struct Findings {
  std::uint64_t compared = 0;
  std::uint64_t mismatches = 0;  // Wrong elements, and damaged guards and inputs.
  double max_difference = 0;     // Infinite where just one of two values is finite.
  double total_difference = 0;
  bool expects_flag = false;  // For the elements compared.
  bool allows_flag = false;   // On a lossy wire, a value may or may not have overflowed.
  std::string first;          // The first mismatch, with its index and both values.

  void add_fault(const std::string& what);
  // Counts an element, which is wrong unless it lies in the interval.
  void add_bounded(DType dtype, std::size_t index, Code got, Interval allowed);
  void merge(const Findings& other);
};

// One rank's buffers for a problem, between guard bytes. In device memory they have copies on the
// host, where they are filled and verified.
class Trial {
 public:
  Trial(Problem problem, int rank);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const ConstBuffer& input(std::size_t buffer) const { return inputs_[buffer]; }
  [[nodiscard]] const Buffer& output(std::size_t buffer) const { return outputs_[buffer]; }

  // Fills the inputs, and poisons the rest.
  void reset();
  // Collective. The second returns the flag. For a lossy wire, `comm` must outlive verify().
  Result call(const Communicator& comm, Stream stream = {}) const;
  bool run(const Communicator& comm) const { return call(comm).found_inf(); }

  // Where all ranks get the same output, each need only verify its share, and compare hashes.
  enum class Scope { share, all };
  Findings verify(Scope scope);
  // After verify() or visit(). 0 in a reduce_scatter, whose outputs differ.
  [[nodiscard]] std::uint64_t hash() const;

  // Calls visit(data, position, code) for each output element in the scope, as far as one period.
  template <class Visit>
  void visit(Scope scope, const Visit& visit) {
    fetch();
    for (Pair& pair : pairs_) {
      const Span span = scope_of(pair, scope, pair.data.spec().period);
      for (std::size_t i = span.begin; i < span.end; ++i) visit(pair.data, i, pair.code_at(i));
    }
  }

 private:
  struct Region {
    std::unique_ptr<std::byte, void (*)(void*)> memory{nullptr, std::free};
    std::byte* data = nullptr;
    std::size_t bytes = 0;
    std::shared_ptr<std::byte> on_device = {};  // Laid out as `memory` is.

    [[nodiscard]] std::size_t used() const;
    // Where the call finds what lies at `position` here.
    [[nodiscard]] std::byte* for_call(std::byte* position) const {
      return on_device ? on_device.get() + (position - memory.get()) : position;
    }
  };
  struct Pair {
    Data data;
    Span given;
    Span kept;
    std::vector<std::byte> pristine = {};  // The input, as far as one period.
    std::vector<Region> regions = {};      // One if in place, and otherwise two.
    std::byte* input = nullptr;
    std::byte* output = nullptr;
    std::shared_ptr<void> multiplier = {};
    std::vector<Rounded> share = {};  // What is expected there, once it has been asked for.
    std::optional<WireBound> bound = {};

    [[nodiscard]] Code code_at(std::size_t position) const;
  };

  void add_pair(const BufferSpec& spec);
  void fetch();
  [[nodiscard]] Span scope_of(const Pair& pair, Scope scope, std::size_t most) const;
  void verify_bounds(Pair& pair, Scope scope, Findings& findings) const;
  void verify_values(Pair& pair, Scope scope, Findings& findings) const;
  static void verify_surroundings(const Pair& pair, Findings& findings);

  Problem problem_;
  int rank_;
  std::vector<Pair> pairs_;
  std::vector<ConstBuffer> inputs_;
  std::vector<Buffer> outputs_;
  mutable ReduceOptions reduce_options_;  // A call sets their stream.
  mutable GatherOptions gather_options_;
  mutable const Communicator* comm_ = nullptr;  // Of the last call.
};

}  // namespace mpx::oracle
