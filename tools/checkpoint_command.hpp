#pragma once

#include <string>
#include <vector>

namespace mpx {

// mpx-checkpoint, for its program and for Python's package. Returns the exit status.
int checkpoint_command(const std::vector<std::string>& arguments);

}  // namespace mpx
