#pragma once

#include "comm/agreement.hpp"

namespace mpx::detail {

// Communicator::compare(), as a part of another operation, which `agreement` names. `title` says
// what a buffer is, such as "parameter 'bias'".
std::optional<Difference> compare(const Communicator& comm, ConstBufferList buffers, Stream stream,
                                  const Agreement& agreement,
                                  const std::function<std::string(std::size_t)>& title);

}  // namespace mpx::detail
