#include "mpx/version.hpp"

std::string_view mpx::version() { return MPX_VERSION; }
