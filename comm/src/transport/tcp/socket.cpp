#include "transport/tcp/socket.hpp"

#include <netinet/tcp.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>
#include <utility>

#include "mpx/error.hpp"

namespace mpx::detail {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

std::mutex list_mutex;
Socket* first_open = nullptr;

[[noreturn]] void throw_socket_error(const char* action, const Address* address = nullptr) {
  const std::string cause = std::generic_category().message(errno);
  throw Error(ErrorCode::transport,
              action + (address != nullptr ? address->place() : std::string()) + ": " + cause);
}

}  // namespace

void Socket::watch_forks() {
  [[maybe_unused]] static const int once =
      pthread_atfork([] { list_mutex.lock(); }, [] { list_mutex.unlock(); }, close_all_in_child);
}

template <class Make>
bool Socket::open(const Make& make) {
  watch_forks();
  const std::lock_guard lock(list_mutex);
  number_ = make();
  if (number_ < 0) return false;
  next_ = std::exchange(first_open, this);
  points_here_ = &first_open;
  if (next_ != nullptr) next_->points_here_ = &next_;
  const int on = 1;
  setsockopt(number_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return true;
}

void Socket::unlist() noexcept {
  *points_here_ = next_;
  if (next_ != nullptr) next_->points_here_ = points_here_;
}

void Socket::close() noexcept {
  if (!is_open()) return;
  const std::lock_guard lock(list_mutex);
  unlist();
  ::close(std::exchange(number_, -1));
}

void Socket::close_all_in_child() {
  for (Socket* each = std::exchange(first_open, nullptr); each != nullptr; each = each->next_)
    ::close(std::exchange(each->number_, -1));
  list_mutex.unlock();
}

void Socket::listen(Address& address) {
  socklen_t size = address.size();
  if (!open([&] { return socket(address.data()->sa_family, SOCK_STREAM | kFlags, 0); }) ||
      bind(number_, address.data(), size) != 0 || ::listen(number_, SOMAXCONN) != 0 ||
      getsockname(number_, address.data(), &size) != 0)
    throw_socket_error("listening on ", &address);
}

void Socket::dial(const Address& address) {
  if (!open([&] { return socket(address.data()->sa_family, SOCK_STREAM | kFlags, 0); }) ||
      (connect(number_, address.data(), address.size()) != 0 && errno != EINPROGRESS))
    throw_socket_error("connecting to ", &address);
}

// Other errors are those of a caller that has already gone.
void Socket::accept(const Socket& listener) {
  if (!open([&] { return accept4(listener.number_, nullptr, nullptr, kFlags); }) &&
      (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS))
    throw_socket_error("accepting a connection");
}

void Socket::take_over(Socket& other) {
  open([&] {
    other.unlist();
    return std::exchange(other.number_, -1);
  });
}

}  // namespace mpx::detail
