"""The stream on which gradients are reduced while the backward pass goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class SideStream:
    """A high-priority stream for collectives. On the CPU, PyTorch's streams do nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        # Its kernels wait for other ranks, who should not also wait for this rank's backward pass.
        self.stream = self._module.Stream(priority=-1, **_on(device))
        self._producers: set[Any] = set()
        self._users: set[Any] = set()  # All producers since join().
        self._held: list[object] = []

    def follow(self) -> None:
        """What is sent next depends on the work of the current stream."""
        self._producers.add(self._module.current_stream(self._device))

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Makes this stream current, after it waits for the current and the followed streams."""
        self.follow()
        self._users |= self._producers
        while self._producers:
            self.stream.wait_stream(self._producers.pop())
        with self._module.stream(self.stream):
            yield

    def hold(self, memory: object) -> None:
        """Keeps it from PyTorch's allocator, which knows nothing of this stream, until join()."""
        self._held.append(memory)

    def let_go(self) -> None:
        """Frees the held memory, after making its streams wait for this one."""
        for stream in self._users if self._held else ():
            stream.wait_stream(self.stream)
        self._held.clear()

    def join(self) -> None:
        """Makes the current stream wait for what was sent."""
        if self._users:
            self._module.current_stream(self._device).wait_stream(self.stream)
        self._held.clear()
        self._producers.clear()
        self._users.clear()


def _on(device: torch.device) -> dict[str, torch.device]:
    return {} if device.type == "cpu" else {"device": device}
