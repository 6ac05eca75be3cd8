#include "peer/regions.hpp"

#include <unistd.h>

#include <list>
#include <mutex>

#include "message/message.hpp"

namespace mpx::detail {
namespace {

// CUDA exports memory in these units, and a region must not share one with other data.
constexpr std::size_t kExportUnit = std::size_t{2} << 20;

struct RegionAddress {
  std::byte* pointer = nullptr;
  IpcHandle handle = {};
};

// A pid alone may be that of a process in another container too.
Token this_process() {
  static const Token token = new_token();
  return token + getpid();
}

}  // namespace

struct Regions::Own {
  // Never destroyed, since CUDA may be gone by then.
  struct Left {
    std::mutex mutex;
    std::list<std::shared_ptr<Own>> all;
  };
  static Left& left() {
    static auto* const only = new Left;
    return *only;
  }

  int device = 0;
  std::size_t ranks = 0;
  SharedFile file;
  Counter* finished = nullptr;  // How many of the host's ranks have let go of all regions.
  std::shared_ptr<std::byte> memory;
  // The list's entry for this, so that a destructor allocates nothing.
  std::list<std::shared_ptr<Own>> entry{1};
};

Regions::~Regions() {
  all_.clear();
  if (!own_ || own_->finished == nullptr) return;
  ++*own_->finished;
  {
    const std::lock_guard lock(Own::left().mutex);
    own_->entry.front() = own_;
    Own::left().all.splice(Own::left().all.end(), own_->entry);
  }
  sweep(device_);
}

// Freeing waits for the GPU. Another thread's might be running a kernel that waits for this one.
void Regions::sweep(int device) {
  std::list<std::shared_ptr<Own>> unused;
  const std::lock_guard lock(Own::left().mutex);
  auto& all = Own::left().all;
  for (auto next = all.begin(); next != all.end();) {
    const Own& own = **next;
    const auto entry = next++;
    if (own.device == device && *own.finished == own.ranks) unused.splice(unused.end(), all, entry);
  }
}

std::string Regions::connect(Control& control, std::span<const GpuIdentity> gpus,
                             std::size_t bytes) {
  const Group& group = control.group();
  const std::vector<int>& members = group.local_ranks;
  sweep(device_);
  own_ = std::make_shared<Own>();
  own_->device = device_;
  own_->ranks = members.size();
  std::string why_not = own_->file.connect(control, sizeof(Counter), [&] {
    own_->file.reserve(0, sizeof(Counter));
    own_->finished = reinterpret_cast<Counter*>(own_->file.map(sizeof(Counter)));
  });
  own_->file.close();
  if (!why_not.empty()) return why_not;

  const std::vector<Token> processes = control.gather(this_process());
  const auto is_thread = [&](int rank) { return processes[rank] == this_process(); };
  RegionAddress own;
  Fault fault = attempt([&] {
    if (members.size() == 1) return;
    own_->memory = kernels_.allocate(bytes_ = round_up(bytes, kExportUnit));
    own.pointer = own_->memory.get();
    if (!std::ranges::all_of(members, is_thread)) own.handle = export_memory(device_, own.pointer);
  });
  if (const Fault any = control.compare({{}, fault})) return any->what();

  const std::vector<RegionAddress> addresses = control.gather(own);
  fault = attempt([&] {
    for (const int rank : members) {
      if (is_thread(rank)) {
        reach_gpu(device_, gpus[rank].index);
        all_.emplace_back(std::shared_ptr<void>(), addresses[rank].pointer);
      } else {
        all_.push_back(import_memory(device_, addresses[rank].handle));
      }
    }
  });
  const Fault any = control.compare({{}, fault});
  return any ? any->what() : "";
}

}  // namespace mpx::detail
