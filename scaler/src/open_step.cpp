#include "scaler/open_step.hpp"

#include <algorithm>

#include "reduce/arguments.hpp"
#include "reduce/formats.hpp"

namespace mpx::detail {

bool OpenStep::found_inf() {
  std::optional<Error> failure;
  // The last first, so that only it is waited for.
  for (; !calls_.empty(); calls_.pop_back()) {
    try {
      found_inf_ |= calls_.back().found_inf();
    } catch (const Error& error) {
      failure = error;
      found_inf_ = true;
    }
  }
  if (failure) throw Error(*failure);
  return found_inf_;
}

void OpenStep::note_unscaled(const ConstBuffer& gradient) {
  if (gradient.count == 0) return;
  auto begin = reinterpret_cast<std::uintptr_t>(gradient.data);
  std::uintptr_t end = begin + gradient.count * width(gradient.dtype);
  for (auto other = unscaled_.lower_bound(begin); other != unscaled_.end() && other->second <= end;
       other = unscaled_.erase(other)) {
    begin = std::min(begin, other->second);
    end = std::max(end, other->first);
  }
  unscaled_[end] = begin;
}

void OpenStep::check_still_scaled(const ConstBuffer& gradient) const {
  const auto begin = reinterpret_cast<std::uintptr_t>(gradient.data);
  const auto other = unscaled_.upper_bound(begin);
  if (gradient.count == 0 || other == unscaled_.end() ||
      other->second >= begin + gradient.count * width(gradient.dtype))
    return;
  reject("the scaler has unscaled this gradient since its last update, and would do so twice");
}

}  // namespace mpx::detail
