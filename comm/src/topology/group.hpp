// Who is in a communicator, and how errors speak of them.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace mpx {
class Communicator;
}

namespace mpx::detail {

struct Group {
  int rank = 0;
  int size = 0;
  std::chrono::nanoseconds timeout{};
  std::vector<std::string> hosts;       // By rank. Empty until set-up has exchanged them.
  std::vector<int> host_indices = {};   // Likewise. Hosts count in the order of their first ranks.
  std::vector<int> local_ranks = {};    // Those of this host.
  std::vector<int> machine_ranks = {};  // Those on this rank's physical machine.
  // As the launcher numbers them, if that is known and not as this group does. -1 is unknown.
  std::vector<int> job_ranks = {};

  // From the name of each rank's machine. If `ranks_per_host` is set, each machine is split into
  // simulated hosts of that size.
  void set_hosts(std::span<const std::string> machines, int ranks_per_host);
  [[nodiscard]] int local_rank() const {
    return static_cast<int>(std::ranges::find(local_ranks, rank) - local_ranks.begin());
  }
  [[nodiscard]] bool is_local(int other) const {
    return host_indices.empty() || host_indices[other] == host_indices[rank];
  }

  // "rank 1 on a; ranks 4-7 on b", or "rank 1 on a (rank 5 of the job)"
  [[nodiscard]] std::string locate(std::span<const int> ranks) const;
  [[nodiscard]] std::string locate(int one) const { return locate(std::span(&one, 1)); }

  [[noreturn]] void throw_timeout(std::vector<int> late) const;
};

const Group& group_of(const Communicator& comm);

// "rank 3" or "ranks 0, 2-7", from ascending ranks.
std::string rank_list(std::span<const int> ranks);

// Sorts them, and drops repeats.
void sort_ranks(std::vector<int>& ranks);

// The ranks whose value is not the most common one, or all of them after a tie. A rank with no
// value is left out.
std::vector<int> outlier_ranks(std::span<const std::optional<std::uint64_t>> values);

// Throws an Error, which starts with `subject`, unless it is one of `size` ranks.
void check_rank(const char* subject, int rank, int size);

// Of each rank's value.
template <class T>
bool all_equal(const std::vector<T>& values) {
  return std::equal(values.begin() + 1, values.end(), values.begin());
}

// Each rank's text, from all of them end to end.
std::vector<std::string> split_texts(const char* all, std::span<const std::size_t> lengths);

// "rank 0 has 1000, ranks 1-3 have 998", from each rank's value.
std::string values_by_rank(std::span<const std::string> values);

// "rank 1: the input is null", from each rank's fault or empty string. Empty if none has one.
std::string faults_by_rank(std::span<const std::string> faults);

}  // namespace mpx::detail
