#include "mpx/error.hpp"

#include <array>

#include "reduce/names.hpp"

namespace mpx {

std::string_view to_string(ErrorCode code) {
  static constexpr std::array<detail::Names, 10> kNames = {{{"invalid_argument"},
                                                            {"mismatch"},
                                                            {"timeout"},
                                                            {"transport"},
                                                            {"aborted"},
                                                            {"system"},
                                                            {"diverged"},
                                                            {"file"},
                                                            {"format"},
                                                            {"device"}}};
  return detail::canonical_name(kNames, "error code", static_cast<std::size_t>(code) - 1);
}

}  // namespace mpx
