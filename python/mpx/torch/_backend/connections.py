"""What a group connects: mpx's communicators, and the inner Gloo and NCCL backends."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import _core, _store
from ..._communicator import Communicator
from ..._errors import Error


class Connections:
    """Each is made by the first call that needs it, so a group that is not used costs little."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.timeout = timeout
        self.aborted = False
        self._comms: dict[torch.device, Communicator] = {}
        self._limits: dict[torch.device, timedelta] = {}
        self._inner: dict[str, Any] = {}

    def comm(self, device: torch.device, timeout: timedelta) -> Communicator:
        """Collective. `timeout` is the call's own, if it is above 0."""
        limit = timeout if timeout > _NONE else self.timeout
        if self._limits.get(device) != limit:
            if device not in self._comms:
                self._comms[device] = self._connect(device, limit)
            self._comms[device]._core.set_timeout(limit.total_seconds())
            self._limits[device] = limit
        self._check_open()
        return self._comms[device]

    def inner(self, device_type: str) -> Any:
        """Collective for Gloo."""
        self._check_open()
        if device_type not in self._inner:
            store = dist.PrefixStore(f"inner/{device_type}", self._store)
            make: Any = dist.ProcessGroupGloo if device_type == "cpu" else dist.ProcessGroupNCCL
            self._inner[device_type] = make(store, self._rank, self._size, self.timeout)
        return self._inner[device_type]

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for inner in self._inner.values():
            inner.set_timeout(timeout)

    def abort(self) -> None:
        """Any thread may call it."""
        self.aborted = True
        for comm in list(self._comms.values()):
            comm._core.abort()
        for inner in list(self._inner.values()):
            inner.abort()

    def close(self) -> None:
        if not self.aborted:
            for inner in self._inner.values():
                inner.shutdown()
        self.aborted = True
        self._limits, self._comms, self._inner = {}, {}, {}

    def _check_open(self) -> None:
        if self.aborted:
            raise Error("the process group has been aborted or destroyed", "aborted")

    def _connect(self, device: torch.device, limit: timedelta) -> Communicator:
        self._check_open()
        seconds = limit.total_seconds()
        options = _core.comm_options(seconds, None, str(device), None, None)
        if self._size == 1:
            return Communicator(_core.alone(options))
        store = dist.PrefixStore(device.type, self._store)
        check = self._watch_peers(limit) if device.type == "cpu" else self._check_open
        core = _store.connect(store, self._rank, self._size, seconds, options, check=check)
        return Communicator(core)

    def _watch_peers(self, limit: timedelta) -> Callable[[], None]:
        """The store cannot tell a rank that has died from one that is late, but Gloo can."""
        options = dist.BarrierOptions()
        options.timeout = limit + timedelta(seconds=1)
        meeting = self.inner("cpu").barrier(options)

        def check() -> None:
            self._check_open()
            if meeting.is_completed():
                meeting.wait()

        return check


_NONE = timedelta(0)
