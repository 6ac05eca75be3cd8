#include "shm/arena.hpp"

#include <algorithm>
#include <numeric>

#include "channel/channel.hpp"
#include "message/message.hpp"

namespace mpx::detail {
namespace {

constexpr std::size_t kPage = 4096;

// A region is the progress, the notices and the slots.
constexpr std::size_t kNoticesAt = kApart;
static_assert(sizeof(Arena::Progress) <= kLine);

std::vector<int> all_ranks(const Link& link) {
  std::vector<int> ranks(link.group().size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

// Every rank reads every eager message, so they shrink as ranks grow.
Arena::Arena(HostLink& link, const Tuning& tuning)
    : Arena(link, all_ranks(link),
            message_capacity(tuning.shm_budget_bytes, Channel::kDepth * link.group().size,
                             tuning.shm_slot_bytes),
            kApart + message_capacity(tuning.shm_eager_bytes, link.group().size,
                                      tuning.shm_eager_bytes)) {}

Arena::Arena(HostLink& link, std::span<const int> members, std::size_t slot_bytes,
             std::size_t notice_bytes)
    : link_(link),
      members_(members.begin(), members.end()),
      index_(static_cast<int>(std::ranges::find(members, group().rank) - members.begin())),
      notice_bytes_(round_up(notice_bytes, kApart)),
      slot_bytes_(round_up(slot_bytes, kApart)),
      region_bytes_(round_up(
          kNoticesAt + 2 * notice_bytes_ + Channel::kDepth * size() * slot_bytes_, kPage)) {}

std::string Arena::connect(Control& control) {
  const std::size_t bytes = region_bytes_ * size();
  std::string why_not = file_.connect(control, members_, bytes, [&] {
    file_.reserve(index_ * region_bytes_, region_bytes_);
    data_ = file_.map(bytes);
  });
  file_.close();
  return why_not;
}

Arena::Progress& Arena::progress(int rank) const {
  return *reinterpret_cast<Progress*>(region(rank));
}

std::byte* Arena::notice(int rank, std::size_t index) const {
  return region(rank) + kNoticesAt + index * notice_bytes_;
}

std::byte* Arena::slot(int rank, int owner, std::size_t index) const {
  return notice(rank, 2) + (index * size() + owner) * slot_bytes_;
}

bool Arena::keep_waiting(Backoff::Clock::duration waited) const {
  // With other hosts, this rank has transfers of its own under way.
  if (waited >= Backoff::kYieldFor || size() < group().size) link_.transport().progress();
  return waited < group().timeout && !link_.monitor().must_stop(Backoff::Clock::now());
}

}  // namespace mpx::detail
