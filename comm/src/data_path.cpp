#include "data_path.hpp"

#include <numeric>

#include "shm_mailbox.hpp"
#include "transport_mailbox.hpp"

namespace mpx::detail {
namespace {

std::unique_ptr<Mailbox> make_mailbox(Memory memory, Link& link, Arena* arena,
                                      const Tuning& tuning) {
  if (arena != nullptr) return std::make_unique<ShmMailbox>(*arena, tuning.first_sequence);
  std::vector<int> everyone(link.roster().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  const bool host = memory == Memory::host;
  return std::make_unique<TransportMailbox>(
      link, std::move(everyone), host ? tuning.transport_slot_bytes : tuning.device_slot_bytes,
      host ? tuning.transport_budget : tuning.device_budget);
}

}  // namespace

DataPath::DataPath(const Call& call, Memory memory, Link& link, Arena* arena, const Tuning& tuning)
    : status(reinterpret_cast<StatusData*>(link.allocate(sizeof(StatusData)))),
      payload(call, link.kernels(), status, tuning.streaming_bytes),
      mailbox(make_mailbox(memory, link, arena, tuning)),
      direct(payload, *mailbox, /*relay=*/arena == nullptr && call.size > 2) {
  if (arena != nullptr) return;
  const std::size_t bytes =
      memory == Memory::host ? tuning.doubling_bytes : tuning.device_doubling_bytes;
  doubling.emplace(payload, link, parcel_capacity(bytes, 1, bytes));
}

}  // namespace mpx::detail
