"""The commands mpx-checkpoint and mpx-history, as a wheel installs them."""

import signal
import sys
from collections.abc import Callable

from . import _core


def _run(command: Callable[[list[str]], int]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the library.
    return command(sys.argv[1:])


def checkpoint() -> int:
    return _run(_core.checkpoint_command)


def history() -> int:
    return _run(_core.history_command)
