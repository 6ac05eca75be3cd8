#include "transport/tcp/address.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <sstream>

#include "engine/settings.hpp"
#include "reduce/arguments.hpp"
#include "shm/descriptor.hpp"

namespace mpx::detail {
namespace {

// Skips IPv6 link-local addresses, which mean nothing on another host.
std::optional<Address> usable(const sockaddr* given) {
  if (given == nullptr || (given->sa_family != AF_INET && given->sa_family != AF_INET6)) return {};
  Address address;
  address.storage.sin6_family = given->sa_family;
  std::memcpy(&address.storage, given, address.size());
  if (given->sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.storage.sin6_addr)) return {};
  return address;
}

// The first address of `host` that is wanted.
template <class Wanted>
std::optional<Address> resolve(const char* host, const char* port, int flags,
                               const Wanted& wanted) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host, port, &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    if (const auto address = usable(found->ai_addr); address && wanted(*address)) return address;
  }
  return {};
}

bool can_bind(const Address& address) {
  const int number = socket(address.data()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return number >= 0 &&
         bind(Descriptor(number, "socket").number(), address.data(), address.size()) == 0;
}

Address named(std::string_view names) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) throw_system_error("listing the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, freeifaddrs);
  std::set<std::string_view> others;
  std::istringstream list{std::string(names)};
  for (std::string name; std::getline(list, name, ',');) {
    for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
      const std::optional address = usable(each->ifa_addr);
      if (!address || (each->ifa_flags & IFF_UP) == 0) continue;
      if (each->ifa_name == trimmed(name)) return *address;
      others.insert(each->ifa_name);
    }
  }
  std::string message = "no network interface '" + std::string(names) +
                        "' is up and has an address; set MPX_SOCKET_IFNAME to one of:";
  for (const std::string_view other : others) message.append(" ").append(other);
  reject(message);
}

Address of_host_name() {
  utsname names{};
  uname(&names);
  const std::optional address = resolve(names.nodename, "0", 0, can_bind);
  return address ? *address : named("lo");
}

}  // namespace

Address Address::of_interface(std::string_view names) {
  const std::string_view chosen = names.empty() ? socket_interface() : names;
  Address address = chosen.empty() ? of_host_name() : named(chosen);
  if (getentropy(address.key.data(), address.key.size()) != 0) throw_system_error("getentropy");
  for (char& digit : address.key) digit = "0123456789abcdef"[digit & 15];
  return address;
}

Address Address::parse(std::string_view text) {
  text = trimmed(text);
  const std::size_t slash = text.find('/');
  const std::size_t colon = text.rfind(':', slash);
  std::optional<Address> address;
  if (colon < slash && slash < text.size() && text.size() - slash - 1 == Key().size()) {
    address = resolve(std::string(text.substr(0, colon)).c_str(),
                      std::string(text.substr(colon + 1, slash - colon - 1)).c_str(),
                      AI_NUMERICHOST | AI_NUMERICSERV, [](const Address&) { return true; });
  }
  if (!address) reject("it is not the address of a TcpEndpoint");
  std::ranges::copy(text.substr(slash + 1), address->key.begin());
  return *address;
}

std::string Address::place() const {
  std::array<char, INET6_ADDRSTRLEN> host{};
  std::array<char, 8> port{};
  getnameinfo(data(), size(), host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return std::string(host.data()).append(":").append(port.data());
}

std::string Address::to_text() const { return place().append("/").append(key.data(), key.size()); }

}  // namespace mpx::detail
