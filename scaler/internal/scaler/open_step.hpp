#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/error_feedback.hpp"
#include "mpx/result.hpp"

namespace mpx::detail {

// What a rank tells the others of its step.
struct Findings {
  bool checked = false;
  bool found_inf = false;
  bool fp8_news = false;

  void merge(const Findings& other) {
    *this = {checked || other.checked, found_inf || other.found_inf, fp8_news || other.fp8_news};
  }
};

// What this rank has found and done in the scaler's step that is under way.
class OpenStep {
 public:
  void record(bool flag) {
    checked = true;
    found_inf_ = found_inf_ || flag;
    agreed.reset();
  }
  // It does not wait for the call.
  void record(const Result& call) {
    record(false);
    calls_.push_back(call);
  }
  // Takes the findings of all ranks.
  void settle(const Findings& all) {
    if (all.checked) record(all.found_inf);
    agreed = all;
    ++agreements;
  }
  // Waits for the calls that were recorded. If any failed, it raises the flag and throws, once.
  bool found_inf();

  // These take checked buffers. The second throws an Error if any of the bytes have been noted.
  void note_unscaled(const ConstBuffer& gradient);
  void check_still_scaled(const ConstBuffer& gradient) const;

  bool checked = false;
  int agreements = 0;
  std::optional<Findings> agreed;  // Unless this rank has recorded more since.
  std::optional<float> grad_norm;
  std::set<std::uint64_t> optimizers;  // The ids of those that have finished a step.
  std::vector<std::pair<ErrorFeedback, Stream>> feedbacks;  // To undo if it is skipped.

 private:
  bool found_inf_ = false;
  std::vector<Result> calls_;
  std::map<std::uintptr_t, std::uintptr_t> unscaled_;  // From end to start. None overlap.
};

}  // namespace mpx::detail
