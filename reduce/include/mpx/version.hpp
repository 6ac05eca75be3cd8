#pragma once

#include <string_view>

#include "mpx/export.hpp"

namespace mpx {

/// The version of the library that is loaded, as `major.minor.patch`.
MPX_EXPORT std::string_view version();

}  // namespace mpx
