"""PyTorch's Gloo process group as the transport."""

import itertools
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._errors import Error

Messages = list[tuple[int, memoryview]]


class GlooTransport:
    """It has a group of its own, since a timeout breaks one, and an NCCL group takes no bytes."""

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        self.rank = rank
        self.size = size
        self._open: dict[int, list[tuple[int, dist.Work]]] = {}
        self._numbers = itertools.count()
        number = store.add(f"mpx/communicators/{rank}", 1)
        self._store = dist.PrefixStore(f"mpx/{number}", store)
        timeout = timedelta(seconds=min(seconds, 1e6))
        self._call_the_roll(timeout)
        try:
            self._group: Any = dist.ProcessGroupGloo(self._store, rank, size, timeout)
        except RuntimeError as error:
            raise Error(f"mpx.init: Gloo could not connect: {error}", "transport") from error

    def _call_the_roll(self, timeout: timedelta) -> None:
        keys = [f"present/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], "1")
        try:
            self._store.wait(keys, timeout)
        except RuntimeError:  # Each kind of store has its own.
            late = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
            if late:
                raise Error(
                    f"mpx.init: rank {self.rank} timed out after {timeout.total_seconds():g} s "
                    f"waiting for rank {', '.join(late)}; every rank of the group must call it "
                    "(MPX_TIMEOUT sets the limit)",
                    "timeout",
                ) from None

    def post(self, sends: Messages, receives: Messages) -> int:
        works = [
            (peer, start([torch.frombuffer(memory, dtype=torch.uint8)], peer, 0))
            for start, messages in ((self._group.recv, receives), (self._group.send, sends))
            for peer, memory in messages
        ]
        number = next(self._numbers)
        self._open[number] = works
        return number

    def wait(self, batch: int, seconds: float) -> list[int]:
        """Returns the peer that it still waited for at the deadline, if any."""
        deadline = time.monotonic() + seconds
        for peer, work in self._open[batch]:
            # Gloo counts whole milliseconds, and takes 0 for no limit.
            left = max(deadline - time.monotonic(), 0) + 0.002
            try:
                work.wait(timedelta(seconds=left))
            except RuntimeError as error:
                if time.monotonic() < deadline:
                    raise RuntimeError(f"the connection to rank {peer} failed: {error}") from error
                return [peer]
        del self._open[batch]
        return []
