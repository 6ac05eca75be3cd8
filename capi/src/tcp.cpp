#include "mpx/tcp.hpp"

#include "boundary.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the C header names it.
struct mpx_tcp_endpoint {
  mpx::TcpEndpoint endpoint;
};

using namespace mpx;
using namespace mpx::capi;

mpx_error_t mpx_tcp_listen(const char* interface_name, mpx_tcp_endpoint_t* endpoint) {
  return guarded(__func__, [&] {
    required(endpoint, "endpoint") = nullptr;
    *endpoint = new mpx_tcp_endpoint{TcpEndpoint(interface_name != nullptr ? interface_name : "")};
  });
}

mpx_error_t mpx_tcp_address(mpx_tcp_endpoint_t endpoint, const char** address) {
  return guarded(__func__, [&] {
    required(address, "address") = required(endpoint, "endpoint").endpoint.address().c_str();
  });
}

mpx_error_t mpx_tcp_connect(mpx_tcp_endpoint_t endpoint, const char* const* addresses,
                            size_t length, const mpx_comm_options_t* options, mpx_comm_t* comm) {
  return guarded(__func__, [&] {
    store_if_wanted(comm, nullptr);
    TcpEndpoint& own = required(endpoint, "endpoint").endpoint;
    std::vector<std::string> texts;
    for (const char* address : std::span(&required(addresses, "addresses"), length))
      texts.emplace_back(text_of(address, "an address"));
    connect(options, comm, [&](const CommOptions& chosen) { return own.connect(texts, chosen); });
  });
}

void mpx_tcp_destroy(mpx_tcp_endpoint_t endpoint) { delete endpoint; }
