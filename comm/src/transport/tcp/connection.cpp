#include "transport/tcp/connection.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "transport/peer_lost.hpp"

namespace mpx::detail {
namespace {

constexpr std::size_t kLength = sizeof(Transfer::bytes);

// The bytes that a system call has moved, which are 0 if it would have had to wait.
std::size_t moved_by(ssize_t result, int peer) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw PeerLost(
      peer, "is gone, or has failed: " + (result == 0 ? "it closed its connection"
                                                      : std::generic_category().message(errno)));
}

msghdr header_of(std::span<iovec> parts) {
  msghdr header{};
  header.msg_iov = parts.data();
  header.msg_iovlen = parts.size();
  return header;
}

}  // namespace

bool Connection::dial(int peer, const Address& address, int own_rank) {
  if (!socket_.is_open()) socket_.dial(address);
  // A new socket takes this much whole, or not at all.
  const Hello hello{address.key, static_cast<std::uint32_t>(own_rank)};
  ready_ = ::send(socket_.number(), &hello, sizeof hello, MSG_NOSIGNAL) > 0;
  if (ready_ || errno == EAGAIN) return ready_;
  const std::string cause = std::generic_category().message(errno);
  throw PeerLost(peer, "cannot be reached at " + address.place() + ": " + cause +
                           ". If it is running, set MPX_SOCKET_IFNAME to an interface that joins "
                           "all hosts");
}

void Connection::answer(Socket& socket) {
  socket_.take_over(socket);
  ready_ = true;
}

bool Connection::send(std::span<Transfer> transfers) {
  std::array<iovec, 8> parts;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t count = 0;
  for (Transfer& each : transfers) {
    if (!each.sends || each.peer != transfers[0].peer || count + 2 > parts.size()) break;
    const std::size_t of_length = std::min(each.moved, kLength);
    const std::size_t of_data = each.moved - of_length;
    parts[count++] = {reinterpret_cast<std::byte*>(&each.bytes) + of_length, kLength - of_length};
    parts[count++] = {each.data + of_data, each.bytes - of_data};
  }
  const msghdr header = header_of(std::span(parts).first(count));
  const std::size_t sent =
      moved_by(sendmsg(socket_.number(), &header, MSG_NOSIGNAL), transfers[0].peer);
  for (std::size_t left = sent, i = 0; left != 0; ++i) {
    const std::size_t part = std::min(left, kLength + transfers[i].bytes - transfers[i].moved);
    transfers[i].moved += part;
    left -= part;
  }
  return sent != 0;
}

void Connection::take_buffered(Transfer& transfer) {
  if (transfer.moved == 0) {
    if (end_ - begin_ < kLength) return;
    const std::uint32_t room = transfer.bytes;
    std::memcpy(&transfer.bytes, &buffer_[begin_], kLength);
    if (transfer.bytes == 0 || transfer.bytes > room) {
      throw PeerLost(transfer.peer, "sent a message of " +
                                        std::to_string(std::exchange(transfer.bytes, room)) +
                                        " bytes, where there is room for " + std::to_string(room));
    }
    begin_ += transfer.moved = kLength;
  }
  const std::size_t had = transfer.moved - kLength;
  const std::size_t part = std::min(end_ - begin_, transfer.bytes - had);
  std::memcpy(transfer.data + had, buffer_.data() + begin_, part);
  begin_ += part;
  transfer.moved += part;
}

bool Connection::receive(Transfer& transfer) {
  const std::size_t before = transfer.moved;
  for (take_buffered(transfer); !transfer.done(); take_buffered(transfer)) {
    // At most a part of a length is left.
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
    const std::size_t had = transfer.moved != 0 ? transfer.moved - kLength : transfer.bytes;
    std::array parts = {iovec{transfer.data + had, transfer.bytes - had},
                        iovec{buffer_.data() + end_, buffer_.size() - end_}};
    msghdr header = header_of(parts);
    const std::size_t got = moved_by(recvmsg(socket_.number(), &header, 0), transfer.peer);
    if (got == 0) break;
    const std::size_t placed = std::min(got, parts[0].iov_len);
    transfer.moved += placed;
    end_ += got - placed;
  }
  return transfer.moved != before;
}

}  // namespace mpx::detail
