"""Keeps alive what calls in the background use, and ends all calls when the interpreter exits."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from . import _core
from ._errors import Error

if TYPE_CHECKING:
    from ._communicator import Communicator


class _Call(Protocol):
    def ready(self) -> bool: ...


class _Held(NamedTuple):
    call: _Call
    comm: "Communicator | None"
    needs: object
    daemon: bool


_held: list[_Held] = []
_lock = threading.RLock()  # A signal handler may call in while the main thread holds it.


def hold(call: _Call, comm: "Communicator | None", needs: object) -> None:
    """Keeps `needs` alive until the call finishes, even if the caller drops its result."""
    entry = _Held(call, comm, needs, threading.current_thread().daemon)
    with _lock:
        _held.append(entry)
    release_finished()


def _has_finished(call: _Call) -> bool:
    try:
        return call.ready()
    except Error:  # A graph has captured it, and its arrays are the caller's to keep.
        return True


def release_finished() -> None:
    if not _held:
        return
    with _lock:
        before = _held.copy()
        _held[:] = [entry for entry in before if not _has_finished(entry.call)]
    del before  # Outside the lock, since destructors run here.


def any_held() -> bool:
    return bool(_held)


def _wait_while(busy: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _finishes_after_python(entry: _Held) -> bool:
    if entry.comm is None or not entry.comm._over_mpi:
        return False
    mpi = sys.modules.get("mpx._mpi")
    return mpi is not None and bool(mpi.finish_after_python(entry.comm._core, entry))


def run_has_failed() -> bool:
    """Whether an exception is ending the process. An interactive session outlives its own."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


@atexit.register
def _end_calls() -> None:
    """Stops background calls. After a clean run, those of non-daemon threads finish first."""
    failed = run_has_failed()
    _core.begin_exit(failed)
    wanted = [] if failed else [e for e in _held if not e.daemon and not e.call.ready()]
    now = [entry for entry in wanted if not _finishes_after_python(entry)]
    try:
        _wait_while(lambda: not all(entry.call.ready() for entry in now))
    finally:
        others = _held.copy() if len(now) == len(wanted) else []
        _core.stop_background(bool(others))
        _wait_while(lambda: _core.any_running() or not all(e.call.ready() for e in others), 2)
        _core.stop_background(False)


def _disown() -> None:
    # A forked child has no thread that could finish them.
    global _held, _lock, _inherited
    _inherited, _held, _lock = _held, [], threading.RLock()
    _core.watch_signals(threading.get_ident())


_inherited: object = None
os.register_at_fork(after_in_child=_disown)
_core.watch_signals(threading.main_thread().ident or 0)
