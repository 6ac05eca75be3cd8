// The failure rules for lack of memory, in operations that are made of several collectives.
//
// Large allocations run under attempt(), so that the communicator survives them. Any other can fail
// too, and the peers are then on their way to a collective that this rank will not make. So it
// abandons the communicator: that collective fails on all ranks at once, with the code `system`.
#pragma once

#include <exception>
#include <string_view>

#include "mpx/communicator.hpp"
#include "mpx/error.hpp"

namespace mpx::detail {

bool has_failed(const Communicator& comm);

// Every public operation that is collective calls this for any std::exception. It is on `comm`, and
// on `wider` if that is set. Both are abandoned if memory ran out in the operation or on either.
// It throws on, with an Error in place of std::bad_alloc.
[[noreturn]] void fail_collectively(std::string_view what, const Communicator& comm,
                                    const Communicator* wider = nullptr);

}  // namespace mpx::detail
