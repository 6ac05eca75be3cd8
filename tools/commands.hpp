#pragma once

#include <string>
#include <vector>

namespace mpx {

// mpx-checkpoint and mpx-history, for their programs and for Python's package. They return the exit
// status.
int checkpoint_command(const std::vector<std::string>& arguments);
int history_command(const std::vector<std::string>& arguments);

}  // namespace mpx
