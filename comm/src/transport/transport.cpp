#include "mpx/transport.hpp"

#include <sys/utsname.h>

std::string mpx::Transport::host() const {
  utsname names{};
  uname(&names);
  return names.nodename;
}
