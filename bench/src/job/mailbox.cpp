#include "job/mailbox.hpp"

#include <ifaddrs.h>
#include <mpi.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <span>

namespace mpx::bench {
namespace {

sockaddr_in socket_address(std::uint32_t address, std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = port, .sin_addr = {address}, .sin_zero = {}};
}

// Lists every external address, since it is unknown which ones the other hosts can reach.
void list_addresses(std::span<std::uint32_t> addresses) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return;
  std::size_t count = 0;
  for (const ifaddrs* each = all; each != nullptr && count < addresses.size();
       each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == AF_INET &&
        (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
      addresses[count++] = reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr.s_addr;
  }
  freeifaddrs(all);
}

}  // namespace

// Socket errors need no checks here: the test message is then lost, and works() is false.
Mailbox::Mailbox() : socket_(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  std::random_device random;
  Card own{};
  own.key = std::uint64_t{random()} << 32 | random();
  gethostname(own.host.data(), own.host.size() - 1);
  exchange(own);

  const bool one_host =
      std::ranges::all_of(cards_, [&](const Card& c) { return c.host == own.host; });
  sockaddr_in address = socket_address(htonl(one_host ? INADDR_LOOPBACK : INADDR_ANY), 0);
  socklen_t length = sizeof address;
  if (bind(socket_, reinterpret_cast<sockaddr*>(&address), length) == 0)
    getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &length);
  own.port = address.sin_port;
  if (!one_host) list_addresses(own.addresses);
  exchange(own);

  for (int copy = 0; copy < 2; ++copy) send((rank_ + 1) % size(), {{"kind", "hello"}});
  int heard = receive(std::chrono::seconds(2)) ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &heard, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  works_ = heard != 0;
}

Mailbox::~Mailbox() { close(socket_); }

void Mailbox::exchange(const Card& own) {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  cards_.resize(ranks);
  MPI_Allgather(&own, sizeof own, MPI_BYTE, cards_.data(), sizeof own, MPI_BYTE, MPI_COMM_WORLD);
}

void Mailbox::send(int to, Json message) const {
  message.update({{"key", cards_[0].key}, {"from", rank_}});
  const std::string text = message.dump(-1, ' ', false, Json::error_handler_t::replace);
  const Card& card = cards_[to];
  const decltype(card.addresses) loopback = {htonl(INADDR_LOOPBACK)};
  for (const std::uint32_t each : card.host == cards_[rank_].host ? loopback : card.addresses) {
    if (each == 0 || card.port == 0) break;
    const sockaddr_in address = socket_address(each, card.port);
    sendto(socket_, text.data(), text.size(), 0, reinterpret_cast<const sockaddr*>(&address),
           sizeof address);
  }
}

std::optional<Json> Mailbox::receive(std::chrono::milliseconds within) const {
  pollfd readable{socket_, POLLIN, 0};
  if (poll(&readable, 1, static_cast<int>(within.count())) != 1) return {};
  std::string text(65536, '\0');
  text.resize(std::max<ssize_t>(0, recv(socket_, text.data(), text.size(), 0)));
  // A datagram without the job's key is dropped before it is parsed.
  if (text.find(std::to_string(cards_[0].key)) == std::string::npos) return {};
  Json message = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!message.is_object()) return {};
  return message;
}

}  // namespace mpx::bench
