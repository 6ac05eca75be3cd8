"""Diagnostics for a job that hangs."""

import logging
import os

from . import _core


def log_long_wait(message: str, call: str, rank: int, late: list[int], seconds: float) -> None:
    """Logs a stall warning. The C++ library calls this too, from its own thread."""
    details = {"call": call, "rank": rank, "late": late, "seconds": seconds}
    fields = {f"mpx_{name}": value for name, value in details.items()}
    logging.getLogger("mpx").warning("mpx: %s", message, extra=fields)


def dump_history(directory: str | os.PathLike[str]) -> None:
    """Writes the recent calls of this process's communicators to `directory`, for `mpx-history`.

    It is not collective, and any thread or signal handler may call it. If `MPX_HISTORY_DIR` is set,
    a long wait, a failure or a mismatch triggers it automatically.
    """
    _core.dump_history(os.fspath(directory))
