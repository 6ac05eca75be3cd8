#include "mpx/interrupt.hpp"

#include <atomic>

namespace mpx {
namespace {

std::atomic<bool (*)()> interrupt_check = nullptr;

}  // namespace

void set_interrupt_check(bool (*check)()) { interrupt_check = check; }

bool interrupt_requested() {
  const auto check = interrupt_check.load();
  return check != nullptr && check();
}

}  // namespace mpx
