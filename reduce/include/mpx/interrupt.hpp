// Ending a wait before its deadline, as for Ctrl-C.
#pragma once

#include "mpx/export.hpp"

namespace mpx {

/// A thread that has waited in mpx for 50 ms calls `check`, and again every 50 ms. So do mpx's own
/// threads. If it returns true, the wait ends with an Error whose code is `aborted`. The
/// communicator has then failed, unless the wait was only for a Result or a Status.
///
/// There is one check for the process, and null removes it. It must not throw. It is not called in
/// a wait for a device, nor inside a Transport's wait() unless that `resumes_waits()`.
MPX_EXPORT void set_interrupt_check(bool (*check)());

/// Calls that check and returns its answer, or false if none is set. A Transport can poll it in
/// its own wait().
MPX_EXPORT bool interrupt_requested();

}  // namespace mpx
