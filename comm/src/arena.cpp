#include "arena.hpp"

#include <algorithm>
#include <numeric>

#include "mailbox.hpp"
#include "parcel.hpp"

namespace mpx::detail {
namespace {

// For the slots of one rank. Larger ones would only push each other out of the cache.
constexpr std::size_t kBudget = std::size_t{2} << 20;
constexpr std::size_t kPage = 4096;

// A region is the failure word (used in the first alone), the progress, the notices and the slots.
constexpr std::size_t kProgressAt = kApart;
constexpr std::size_t kNoticesAt = kProgressAt + kApart;
static_assert(sizeof(Arena::Progress) <= kLine);

std::vector<int> all_ranks(const Link& link) {
  std::vector<int> ranks(link.roster().size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

// Every rank reads every rider, so they shrink as ranks grow.
Arena::Arena(Link& link, const Tuning& tuning)
    : Arena(link, all_ranks(link),
            parcel_capacity(kBudget, Mailbox::kDepth * link.roster().size, tuning.shm_slot_bytes),
            kApart + parcel_capacity(tuning.shm_rider_budget, link.roster().size,
                                     tuning.shm_rider_budget)) {}

Arena::Arena(Link& link, std::span<const int> members, std::size_t slot_bytes,
             std::size_t notice_bytes)
    : link_(link),
      members_(members.begin(), members.end()),
      index_(static_cast<int>(std::ranges::find(members, roster().rank) - members.begin())),
      notice_bytes_(round_up(notice_bytes, kApart)),
      slot_bytes_(round_up(slot_bytes, kApart)),
      region_bytes_(round_up(
          kNoticesAt + 2 * notice_bytes_ + Mailbox::kDepth * size() * slot_bytes_, kPage)) {}

std::string Arena::connect(Control& control) {
  const std::size_t bytes = region_bytes_ * size();
  std::string fault;
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      fault = error.what();
    }
  };

  SharedFile::Address address;
  if (index_ == 0) attempt([&] { address = file_.create(bytes); });
  address = control.gather(address)[members_.front()];
  if (address.descriptor >= 0) {
    attempt([&] {
      if (index_ != 0) file_.open(address);
      file_.reserve(index_ * region_bytes_, region_bytes_);
      data_ = file_.map(bytes);
    });
  }
  std::string why_not = faults_by_rank(control.gather_text(fault));
  file_.close();
  return why_not;
}

Counter& Arena::failure() const { return *reinterpret_cast<Counter*>(data_); }

Arena::Progress& Arena::progress(int rank) const {
  return *reinterpret_cast<Progress*>(region(rank) + kProgressAt);
}

std::byte* Arena::notice(int rank, std::size_t index) const {
  return region(rank) + kNoticesAt + index * notice_bytes_;
}

std::byte* Arena::slot(int rank, int owner, std::size_t index) const {
  return notice(rank, 2) + (index * size() + owner) * slot_bytes_;
}

bool Arena::keep_waiting(Backoff::Clock::duration waited) const {
  // With other hosts, this rank has transfers of its own under way.
  if (waited >= Backoff::kYieldFor || size() < roster().size) link_.transport().progress();
  return waited < roster().timeout && failure().load(std::memory_order_acquire) == 0;
}

void Arena::throw_late(std::vector<int> late) const {
  const std::uint64_t first = failure().load(std::memory_order_acquire);
  if (first == 0) roster().throw_timeout(std::move(late));
  std::sort(late.begin(), late.end());
  const Error error = given_up(first);
  throw Error(error.code(), error.what() + (", while rank " + std::to_string(roster().rank)) +
                                " was waiting for " + roster().locate(late));
}

// The failure word holds the first rank that gave up, and its error code, which is never 0.
void Arena::give_up(ErrorCode code) {
  std::uint64_t none = 0;
  failure().compare_exchange_strong(
      none, (static_cast<std::uint64_t>(roster().rank) << 8) | static_cast<std::uint64_t>(code));
}

void Arena::check_nobody_gave_up() const {
  const std::uint64_t first = failure().load(std::memory_order_acquire);
  if (first != 0) throw given_up(first);
}

Error Arena::given_up(std::uint64_t failure) const {
  const auto code = static_cast<ErrorCode>(failure & 0xFF);
  const std::array culprit = {static_cast<int>(failure >> 8)};
  return {code, roster().locate(culprit) + (code == ErrorCode::timeout ? " timed out and gave up"
                                                                       : " failed and gave up")};
}

}  // namespace mpx::detail
