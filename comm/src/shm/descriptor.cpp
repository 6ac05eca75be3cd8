#include "shm/descriptor.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <system_error>

#include "mpx/error.hpp"

namespace mpx::detail {
namespace {

Descriptor new_socket() {
  return {socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "making a Unix socket"};
}

sockaddr_un socket_address(Token token) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name_of(token).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

// A token, with room for one descriptor.
struct Datagram {
  Datagram() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }
  Datagram(const Datagram&) = delete;
  Datagram& operator=(const Datagram&) = delete;

  Token token = 0;
  iovec data = {&token, sizeof token};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

}  // namespace

void throw_system_error(const char* action, int error) {
  throw Error(ErrorCode::system,
              std::string(action) + ": " + std::generic_category().message(error));
}

Token new_token() {
  Token token = 0;
  if (getentropy(&token, sizeof token) != 0) throw_system_error("getentropy");
  return token | 1;
}

std::string name_of(Token token) { return "mpx-" + std::to_string(token); }

Descriptor open_through_proc(const std::string& process, int number, Token token) {
  constexpr const char* kAction = "opening the first rank's memory in /proc";
  const std::string path = "/proc/" + process + "/fd/" + std::to_string(number);
  // In another pid namespace the path may lead to a stranger's file, which must not be opened.
  std::array<char, 128> target{};
  if (readlink(path.c_str(), target.data(), target.size() - 1) < 0) throw_system_error(kAction);
  if (std::string_view(target.data()).find(name_of(token)) == std::string_view::npos)
    throw_system_error(kAction, ESRCH);
  return {open(path.c_str(), O_RDWR | O_CLOEXEC), kAction};
}

Inbox::Inbox() : address_(new_token()), socket_(new_socket()) {
  const sockaddr_un address = socket_address(address_);
  if (bind(socket_.number(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    throw_system_error("binding a Unix socket");
}

void Inbox::send(Token address, const Descriptor& file, Token token) {
  sockaddr_un to = socket_address(address);
  Datagram datagram;
  datagram.token = token;
  datagram.header.msg_name = &to;
  datagram.header.msg_namelen = sizeof to;
  cmsghdr* const rights = CMSG_FIRSTHDR(&datagram.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = file.number();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  const Descriptor sender = new_socket();
  if (sendmsg(sender.number(), &datagram.header, MSG_NOSIGNAL) < 0)
    throw_system_error("passing shared memory to a rank that cannot open it in /proc");
}

Descriptor Inbox::receive(Token token) const {
  constexpr const char* kAction = "receiving the first rank's memory over a Unix socket";
  // Any process can send to an abstract socket, so what lacks the token is dropped.
  for (int dropped = 0; dropped < 1024; ++dropped) {
    Datagram datagram;
    if (recvmsg(socket_.number(), &datagram.header, MSG_CMSG_CLOEXEC) < 0)
      throw_system_error(kAction, errno == EAGAIN ? ENOMSG : errno);
    cmsghdr* const rights = CMSG_FIRSTHDR(&datagram.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    Descriptor file(number, kAction);
    if (datagram.token == token) return file;
  }
  throw_system_error(kAction, ENOMSG);
}

}  // namespace mpx::detail
