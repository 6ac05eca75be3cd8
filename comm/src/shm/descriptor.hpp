// File descriptors, and the two ways in which one reaches another process of the host. Failures
// throw an Error with the code `system`.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <utility>

namespace mpx::detail {

[[noreturn]] void throw_system_error(const char* action, int error = errno);

class Descriptor {
 public:
  Descriptor() = default;
  // Takes the result of a system call, and throws if that failed.
  Descriptor(int result, const char* action) : number_(result) {
    if (result < 0) throw_system_error(action);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  // Negative if there is none.
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_ = -1;
};

// A random name that a stranger cannot guess. It is never 0.
using Token = std::uint64_t;
Token new_token();
std::string name_of(Token token);

// Opens a memfd with that name anew. It needs the process's pid namespace and its user namespace.
Descriptor open_through_proc(const std::string& process, int number, Token token);

// An abstract Unix socket, which needs the sender's network namespace. Neither end ever blocks.
class Inbox {
 public:
  Inbox();
  [[nodiscard]] Token address() const { return address_; }

  static void send(Token address, const Descriptor& file, Token token);
  // The descriptor that has been sent with `token`.
  [[nodiscard]] Descriptor receive(Token token) const;

 private:
  Token address_;
  Descriptor socket_;
};

}  // namespace mpx::detail
