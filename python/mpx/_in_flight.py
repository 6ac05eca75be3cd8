"""Keeps alive what calls in the background use, whether or not the caller keeps their results."""

import atexit
import os
import threading
import time
from typing import Protocol


class _Call(Protocol):
    def ready(self) -> bool: ...


_calls: list[tuple[_Call, object]] = []
_lock = threading.Lock()


def hold(call: _Call, needs: object) -> None:
    release_finished()
    with _lock:
        _calls.append((call, needs))


def release_finished() -> None:
    if not _calls:
        return
    with _lock:
        before = _calls.copy()
        _calls[:] = [entry for entry in before if not entry[0].ready()]
    del before  # Outside the lock, since destructors run here.


def any_held() -> bool:
    return bool(_calls)


@atexit.register
def wait_for_all() -> None:
    """Each call has a deadline, so this ends."""
    release_finished()
    while _calls:
        time.sleep(0.001)
        release_finished()


def _disown() -> None:
    # A forked child has no thread that could finish them.
    global _calls, _lock, _inherited
    _inherited, _calls, _lock = _calls, [], threading.Lock()


_inherited: object = None
os.register_at_fork(after_in_child=_disown)
