#include "mpx/error_feedback.hpp"

#include <xxhash.h>

#include <array>
#include <cmath>

#include "comm/feedback_state.hpp"
#include "reduce/arguments.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::array<char, 8> kMagic = {'m', 'p', 'x', '-', 'f', 'e', 'e', 'd'};
constexpr std::uint64_t kVersion = 1;

// All zeros until it is used.
struct FeedbackHeader {
  std::array<char, 8> magic = {};
  std::uint64_t version = 0;
  std::uint64_t layout = 0;
  std::array<std::uint64_t, 5> zeros = {};

  bool operator==(const FeedbackHeader&) const = default;
};
constexpr std::size_t kHeaderBytes = sizeof(FeedbackHeader);

}  // namespace

void ResidualLayout::add(std::uint64_t value) {
  hash_ = XXH3_64bits_withSeed(&value, sizeof value, hash_);
}

FeedbackState::FeedbackState(std::size_t saved_bytes, const Device& device) {
  if (saved_bytes == 0) return;
  if (saved_bytes < kHeaderBytes || saved_bytes % sizeof(float) != 0 || saved_bytes >> 60 != 0)
    reject("no state of error feedback has " + std::to_string(saved_bytes) + " bytes");
  allocate((saved_bytes - kHeaderBytes) / sizeof(float), device);
}

void FeedbackState::allocate(std::size_t count, const Device& device) {
  memory_ = kernels_on(device).allocate(2 * kHeaderBytes + 2 * count * sizeof(float));
  count_ = count;
  device_ = device;
}

float* FeedbackState::now() const { return reinterpret_cast<float*>(memory_.get() + kHeaderBytes); }

float* FeedbackState::before() const { return now() + (count_ + 15) / 16 * 16; }

void FeedbackState::read_header() {
  FeedbackHeader header;
  kernels_on(device_).download(&header, memory_.get(), sizeof header);
  if (header != FeedbackHeader()) {
    if (header.magic != kMagic) reject("its state holds bytes that no error feedback has saved");
    if (header.version != kVersion) {
      reject("its state has format version " + std::to_string(header.version) +
             ", and this mpx reads " + std::to_string(kVersion));
    }
    layout_ = header.layout;
    used_ = true;
  }
  exposed_ = false;
}

void FeedbackState::fit(std::size_t count, const ResidualLayout& layout, const Device& device) {
  const auto take = [&] {
    if (exposed_) read_header();
    if (used_ && device != device_)
      reject("it is on " + to_string(device_) + ", but the buffers are on " + to_string(device));
    if (used_ && (count != count_ || layout.hash() != layout_)) {
      reject(
          "it has served another call, other ranks or another layout of hosts; give each call its "
          "own, and take a new one after such a change");
    }
    if (used_) return;
    if (!memory_ || count != count_ || device != device_) allocate(count, device);
    const FeedbackHeader header = {kMagic, kVersion, layout_ = layout.hash()};
    kernels_on(device_).upload(memory_.get(), &header, sizeof header);
  };
  about([] { return std::string("the error feedback"); }, take);
}

void FeedbackState::restore(std::size_t first, std::size_t count, Stream stream,
                            const StatusData* if_flagged) const {
  Kernels& kernels = kernels_on(device_);
  const std::size_t bytes = count * sizeof(float);
  if (if_flagged == nullptr) return kernels.copy(now() + first, before() + first, bytes, stream);
  kernels.copy_if_flagged(now() + first, before() + first, bytes, if_flagged, stream);
}

void FeedbackState::undo(Stream stream) const {
  if (!undoable_ || has_optimizer) return;
  restore(0, count_, stream);
  kernels_on(device_).flush();
}

Buffer FeedbackState::saved() {
  exposed_ = memory_ != nullptr;
  return {memory_.get(), memory_ ? kHeaderBytes + count_ * sizeof(float) : 0, DType::uint8,
          device_.memory()};
}

}  // namespace detail

ErrorFeedback::ErrorFeedback() : state_(std::make_shared<detail::FeedbackState>()) {}

ErrorFeedback::ErrorFeedback(std::size_t state_bytes, const Device& device)
    : state_(std::make_shared<detail::FeedbackState>(state_bytes, device)) {}

void ErrorFeedback::undo(Stream stream) { state_->undo(stream); }

void ErrorFeedback::set_loss_scale(double loss_scale) {
  detail::check_value(loss_scale > 0 && std::isfinite(loss_scale), "the loss scale", loss_scale,
                      "finite and above 0");
  state_->loss_scale = loss_scale;
}

Buffer ErrorFeedback::state() const { return state_->saved(); }

}  // namespace mpx
