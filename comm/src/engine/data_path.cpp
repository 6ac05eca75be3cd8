#include "engine/data_path.hpp"

#include <algorithm>

#include "channel/shm_channel.hpp"
#include "channel/transport_channel.hpp"

namespace mpx::detail {
namespace {

bool all_share(const HostLayout& layout, const Arena* arena) {
  return arena != nullptr && !layout.nested();
}

std::unique_ptr<Mailbox> mailbox_of_partners(const HostLayout& layout, Link& link, Arena* arena,
                                             std::size_t parcel_bytes, const Tuning& tuning) {
  if (all_share(layout, arena)) {
    return std::make_unique<ShmMailbox>(*arena, tuning.first_sequence,
                                        link.allocate(Mailbox::kDepth * parcel_bytes));
  }
  std::vector<TransportMailbox::Member> members;
  for (const int rank : layout.partners()) members.push_back({rank, layout.host_of(rank)});
  return std::make_unique<TransportMailbox>(link, std::move(members), layout.hosts(),
                                            parcel_bytes * Direct::most_terms_of_a_host(layout));
}

std::unique_ptr<Mailbox> mailbox_of_neighbours(const HostLayout& layout, Link& link, Arena* arena,
                                               std::size_t parcel_bytes, const Tuning& tuning) {
  const auto size = static_cast<int>(layout.neighbours().size());
  if (size == 1) return nullptr;
  if (arena != nullptr) return std::make_unique<ShmMailbox>(*arena, tuning.first_sequence, nullptr);
  std::vector<TransportMailbox::Member> members;
  for (const int rank : layout.neighbours()) members.push_back({rank, layout.index_on_host(rank)});
  return std::make_unique<TransportMailbox>(link, std::move(members), size,
                                            parcel_bytes * layout.most_duties(layout.host()));
}

// For Payload's sums of groups of terms. On a lossy wire, those are up to four times as wide as
// anything that travels.
std::span<std::byte> spare_parcels(const HostLayout& layout, Link& link, std::size_t parcel_bytes) {
  const auto ranks = static_cast<std::size_t>(link.roster().size);
  if (!layout.nested() || ranks <= kMostScatteredSources) return {};
  const std::size_t bytes = (ranks / kMostScatteredSources + 1) * 4 * parcel_bytes;
  return {link.allocate(bytes), bytes};
}

}  // namespace

std::size_t link_parcel_bytes(const HostLayout& layout, Memory memory, bool shared,
                              const Tuning& tuning) {
  std::size_t near = 0;
  for (int host = 0; host < layout.hosts(); ++host) {
    const std::size_t ranks = layout.ranks_on(host).size();
    if (ranks > 1) near = std::max(near, ranks * layout.most_duties(host));
  }
  const std::size_t far = layout.most_partners() * Direct::most_terms_of_a_host(layout);
  const std::size_t parcels =
      far * TransportMailbox::kSlots + near * (shared ? Mailbox::kDepth : TransportMailbox::kSlots);
  if (memory == Memory::device)
    return parcel_capacity(tuning.device_budget, parcels, tuning.device_slot_bytes);
  return parcel_capacity(layout.nested() ? tuning.two_level_budget : tuning.transport_budget,
                         parcels, tuning.transport_slot_bytes);
}

DataPath::DataPath(const Call& call, const HostLayout& layout, Memory memory, Link& link,
                   Arena* arena, const Tuning& tuning)
    : status(reinterpret_cast<StatusData*>(link.allocate(sizeof(StatusData)))),
      parcel_bytes(all_share(layout, arena)
                       ? arena->slot_bytes()
                       : link_parcel_bytes(layout, memory, arena != nullptr, tuning)),
      payload(call, link.kernels(), status, spare_parcels(layout, link, parcel_bytes),
              tuning.streaming_bytes),
      partners(mailbox_of_partners(layout, link, arena, parcel_bytes, tuning)),
      neighbours(mailbox_of_neighbours(layout, link, arena, parcel_bytes, tuning)),
      direct(payload, layout,
             {*partners, neighbours.get(), parcel_bytes,
              /*relay=*/!all_share(layout, arena) && call.size > 2}) {
  if (all_share(layout, arena)) return;
  const std::size_t bytes =
      memory == Memory::host ? tuning.doubling_bytes : tuning.device_doubling_bytes;
  doubling.emplace(payload, link, parcel_capacity(bytes, 1, bytes));
}

void DataPath::reserve_for(const Call& call) {
  if (call.segments.size() <= reserved_segments) return;
  direct.reserve();
  if (doubling) doubling->reserve();
  reserved_segments = call.segments.size();
}

}  // namespace mpx::detail
