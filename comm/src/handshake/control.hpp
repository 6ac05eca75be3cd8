#pragma once

#include <cstring>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "comm/agreement.hpp"
#include "topology/butterfly.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// Collectives on small records in host memory, for set-up and for explaining a disagreement.
// Each starts with a check-in, and allocates nothing after that.
class Control {
 public:
  explicit Control(Link& link) : link_(link), levels_(butterfly(group().rank, group().size)) {}

  [[nodiscard]] const Group& group() const { return link_.group(); }

  // Throws on all ranks if one has withdrawn. A series of exchanges must end with one of its own.
  void check_in();

  // The error that all ranks get if any has a fault, or else if they differ in what they describe.
  // Set-up calls it directly, and a collective once its handshake has found something wrong.
  Fault compare(const Agreement& agreement);

  // Every rank's record, in rank order.
  template <class Record>
  std::vector<Record> gather(const Record& mine) {
    const std::vector<std::size_t> counts(link_.group().size, 1);
    return concatenate(std::span(&mine, 1), counts);
  }

  // Every rank's text, in rank order.
  std::vector<std::string> gather_text(const std::string& mine);

  // Rank 0's records. Those of other ranks are ignored.
  template <class Record>
  std::vector<Record> broadcast(std::span<const Record> mine) {
    const std::vector<std::size_t> counts = gather(link_.group().rank == 0 ? mine.size() : 0);
    return concatenate(mine, counts);
  }

 private:
  // Rank r gives its first counts[r] records.
  template <class Record>
  std::vector<Record> concatenate(std::span<const Record> mine,
                                  std::span<const std::size_t> counts) {
    static_assert(std::has_unique_object_representations_v<Record>, "padding would be sent");
    std::vector<std::size_t> bounds = {0};
    for (const std::size_t count : counts) bounds.push_back(bounds.back() + count * sizeof(Record));
    std::vector<Record> all(bounds.back() / sizeof(Record));
    if (!all.empty()) std::memcpy(all.data(), exchange(mine.data(), bounds), bounds.back());
    return all;
  }

  // Rank r's bytes are [bounds[r], bounds[r + 1]) of the result.
  const std::byte* exchange(const void* mine, std::span<const std::size_t> bounds);
  void reserve(std::size_t bytes);

  Link& link_;
  std::vector<Level> levels_;
  std::byte* scratch_ = nullptr;
  std::size_t capacity_ = 0;
};

}  // namespace mpx::detail
