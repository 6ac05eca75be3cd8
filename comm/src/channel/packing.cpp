#include "channel/packing.hpp"

#include <algorithm>
#include <utility>

namespace mpx::detail {
namespace {

// Bytes per second from or to one rank. On a faster link, the codec gains too little to be worth a
// trial.
constexpr double kSlowLink = 1.3e9;
constexpr double kLeastGain = 1.05;

}  // namespace

void Packing::plan(bool could_be_packed) {
  counted_ = could_be_packed && mode_ == Compress::automatic;
  const bool by_trial = calls_ >= kTrials && (calls_ < 2 * kTrials ? tries_ : chosen_);
  on_ = could_be_packed && (mode_ == Compress::on || (counted_ && by_trial));
}

// The first rank's clock decides. A call takes about as long on all, and noise only slows one down.
bool Packing::finish(Handshake& handshake, int rank) {
  if (!counted_) return false;
  if (calls_ == 0) fastest_ = {};
  if (is_on_trial()) {
    const std::chrono::duration<double> took = Clock::now() - start_;
    double& fastest = fastest_[on_ ? 1 : 0];
    fastest = std::max(fastest, static_cast<double>(moved_) / took.count());
  }
  calls_ = (calls_ + 1) % kPeriod;
  if (calls_ == kTrials) tries_ = handshake.share_flag(rank == 0 && fastest_[0] < kSlowLink);
  if (calls_ != 2 * kTrials) return false;
  const bool pays =
      tries_ && handshake.share_flag(rank == 0 && fastest_[1] > kLeastGain * fastest_[0]);
  return std::exchange(chosen_, pays) != pays;
}

}  // namespace mpx::detail
