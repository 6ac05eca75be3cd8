#include "support/allocations.hpp"

#include <cstdlib>
#include <new>
#include <utility>

const std::function<bool()>*& mpx::test::allocation_hook() {
  thread_local const std::function<bool()>* hook = nullptr;
  return hook;
}

[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  if (const auto* const hook = std::exchange(mpx::test::allocation_hook(), nullptr)) {
    const bool fails = (*hook)();
    mpx::test::allocation_hook() = hook;
    if (fails) return nullptr;
  }
  return std::malloc(bytes);
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* const memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
