"""The command mpx-checkpoint, as a wheel installs it."""

import signal
import sys

from . import _core


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the library.
    return _core.checkpoint_command(sys.argv[1:])
