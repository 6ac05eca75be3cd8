#include "reduce/runtime/device_status.hpp"

#include <algorithm>
#include <map>

#include "reduce/arguments.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {

void Alarm::raise(const Error& error) {
  std::call_once(once_, [&] {
    error_ = error;
    raised_.store(true, std::memory_order_release);
  });
}

Error Alarm::report() {
  reported_ = true;
  return *error_;
}

Error Alarm::peer_failure(std::uint64_t failed) {
  if ((failed & StatusData::kMismatch) != 0) {
    return {ErrorCode::mismatch,
            "on the device, the ranks were in different calls or had different arguments; with "
            "check_arguments on, a call outside a graph says which"};
  }
  return {ErrorCode::transport,
          "on the device, a message came from a rank that had failed or was in another call"};
}

class DeviceStatus::Pool {
 public:
  // Never destroyed, since CUDA may be gone by then.
  static Pool& of(int device) {
    static std::mutex mutex;
    static auto* const pools = new std::map<int, Pool>;
    const std::lock_guard lock(mutex);
    return (*pools)[device];
  }

  std::shared_ptr<DeviceStatus> take(DeviceKernels& kernels, Stream stream) {
    const std::lock_guard lock(mutex_);
    // A caller that drops each Result finds the same one again at once.
    for (std::size_t tried = 0; tried < statuses_.size(); ++tried) {
      const std::shared_ptr<DeviceStatus>& status = statuses_[next_];
      if (status.use_count() == 1 && recycle(*status, stream)) return status;
      next_ = (next_ + 1) % statuses_.size();
    }
    next_ = statuses_.size();
    for (std::size_t i = 0; i < std::max<std::size_t>(next_, kFirstSize); ++i) {
      statuses_.push_back(std::make_shared<DeviceStatus>(kernels, next_place(kernels), true));
    }
    return statuses_[next_];
  }

  std::shared_ptr<DeviceStatus> unreadable(DeviceKernels& kernels) {
    const std::lock_guard lock(mutex_);
    if (!unreadable_)
      unreadable_ = std::make_shared<DeviceStatus>(kernels, next_place(kernels), false);
    return unreadable_;
  }

 private:
  static constexpr std::size_t kFirstSize = 64;
  static constexpr std::size_t kPlacesInBlock = 4096;

  static bool recycle(DeviceStatus& status, Stream stream) {
    const std::lock_guard lock(status.mutex_);
    if (status.captured_) return false;
    if (status.last_stream_.value_or(stream).handle != stream.handle && !status.sequence_->done())
      return false;
    status.alarms_.clear();
    return true;
  }

  StatusData* next_place(DeviceKernels& kernels) {
    if (places_ % kPlacesInBlock == 0)
      blocks_.push_back(kernels.allocate(kPlacesInBlock * sizeof(StatusData)));
    return reinterpret_cast<StatusData*>(blocks_.back().get()) + places_++ % kPlacesInBlock;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<DeviceStatus>> statuses_;
  std::size_t next_ = 0;
  std::shared_ptr<DeviceStatus> unreadable_;
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::size_t places_ = 0;
};

std::shared_ptr<DeviceStatus> DeviceStatus::take(DeviceKernels& kernels, Stream stream) {
  return Pool::of(kernels.device()).take(kernels, stream);
}

std::shared_ptr<DeviceStatus> DeviceStatus::unreadable(DeviceKernels& kernels) {
  return Pool::of(kernels.device()).unreadable(kernels);
}

DeviceStatus::DeviceStatus(DeviceKernels& kernels, StatusData* data, bool readable)
    : device_(kernels.device()),
      data_(data),
      readable_(readable),
      sequence_(kernels.make_sequence()) {}

StatusData* DeviceStatus::enter(DeviceKernels& kernels, Stream stream) {
  if (!readable_) return data_;
  const std::lock_guard lock(mutex_);
  cached_.reset();
  last_stream_ = stream;
  captured_ = captured_ || kernels.capturing(stream);
  sequence_->enter(stream);
  return data_;
}

void DeviceStatus::leave(DeviceKernels& kernels, Stream stream) {
  kernels.flush();
  if (readable_) sequence_->leave(stream);
}

void DeviceStatus::listen_to(const std::shared_ptr<Alarm>& alarm) {
  const std::lock_guard lock(mutex_);
  if (std::find(alarms_.begin(), alarms_.end(), alarm) == alarms_.end()) alarms_.push_back(alarm);
}

void DeviceStatus::check_readable() const {
  if (readable_) return;
  reject("this call was captured in a graph, so it has no Result; name a Status in its options");
}

bool DeviceStatus::ready() const {
  check_readable();
  return sequence_->done();
}

StatusData DeviceStatus::read() {
  check_readable();
  const std::lock_guard lock(mutex_);
  if (!cached_ || captured_) {
    sequence_->wait();
    StatusData data;
    kernels_on(Device::cuda(device_)).download(&data, data_, sizeof data);
    cached_ = data;
  }
  if (cached_->failed == 0) return *cached_;
  for (const std::shared_ptr<Alarm>& alarm : alarms_) {
    if (alarms_.size() == 1) alarm->raise(Alarm::peer_failure(cached_->failed));
    if (alarm->raised()) throw alarm->report();
  }
  throw Alarm::peer_failure(cached_->failed);
}

}  // namespace mpx::detail
