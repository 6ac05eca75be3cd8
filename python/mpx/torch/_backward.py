"""Reduces gradients in buckets, as the backward pass makes them."""

import contextlib
import functools
import weakref
from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _core, _in_flight
from .._errors import Error
from . import _tensors
from ._edits import Version, matches, remove_hooks, version_of
from ._shards import Shards
from ._side_stream import SideStream


def _buckets(parameters: list[Tensor], bucket_bytes: int) -> list[list[int]]:
    """The last parameters first, as the backward pass usually finishes them."""
    buckets: list[list[int]] = []
    room = 0
    for index in reversed(range(len(parameters))):
        if room <= 0:
            buckets.append([])
            room = bucket_bytes
        buckets[-1].append(index)
        room -= parameters[index].nbytes
    return buckets


def _call(watch: "weakref.ref[BackwardWatch]", index: int, _: Tensor) -> None:
    if (alive := watch()) is not None:
        alive._on_gradient(index)


class BackwardWatch:
    """With `bucket_bytes`, every rank sends all buckets once per step, in one order.

    If `may_release` says so at the first bucket, gradients are dropped as they are sent.
    """

    def __init__(
        self,
        shards: Shards,
        bucket_bytes: int | None,
        capturable: bool,
        may_release: Callable[[], bool],
    ) -> None:
        self._may_release = may_release
        self._releasing = False
        self._last: _core.GradientTransfer | None = None
        self.released = False  # Whether the library has the only copy of some gradient.
        # For each micro-batch that the library has in this step, whether this rank had a gradient.
        self.accumulated: list[bool] = []
        self._shards = shards
        self._capturable = capturable
        self._side = SideStream(shards.parameters[0].device)
        self._buckets = _buckets(shards.parameters, bucket_bytes) if bucket_bytes else []
        self._unhooked = set(range(len(shards.parameters)) if self._buckets else ())
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, remove_hooks, self._handles)
        self.sending = True
        # The scaler that the next step is expected to have.
        self.scaler: _core.LossScaler | None = None
        self._sent: dict[int, Version] = {}
        self._sent_buckets = 0
        self._sent_scales: set[tuple[int, float]] = set()
        self._ready: set[int] = set()
        self.reset()

    def reset(self) -> None:
        """Prepares for the next backward pass."""
        self._releasing = self.released = False
        self._last = None
        self._side.join()
        self._sent.clear()
        self._sent_buckets = 0
        self._sent_scales.clear()
        self._ready.clear()
        _in_flight.release_finished()
        for index in list(self._unhooked):
            parameter = self._shards.parameters[index]
            if parameter.requires_grad:
                hook = functools.partial(_call, weakref.ref(self), index)
                self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
                self._unhooked.remove(index)

    def _on_gradient(self, index: int) -> None:
        if not self.sending:
            return
        self._ready.add(index)
        self._side.follow()
        while self._sent_buckets < len(self._buckets) and self._is_ready(self._sent_buckets):
            self._send_next()

    def _is_ready(self, bucket: int) -> bool:
        parameters = self._shards.parameters
        # In reverse, since the bucket's last gradient is usually the missing one.
        return all(
            i in self._ready or not parameters[i].requires_grad
            for i in reversed(self._buckets[bucket])
        )

    def _send_next(self) -> None:
        shards, indices = self._shards, self._buckets[self._sent_buckets]
        if self._sent_buckets == 0:
            self._releasing = self._may_release()
        if self._releasing:
            self._let_go()
        self._sent_buckets += 1
        shards.core.set_gradients(indices, [None] * len(indices))
        views = None
        # A gradient that cannot be sent is found again by the step, which tells all ranks.
        with contextlib.suppress(ValueError):
            views = shards.set_gradients(indices)
        for index in indices:
            parameter = shards.parameters[index]
            if self._releasing and views is not None and parameter.grad is not None:
                parameter.grad, self.released = None, True
            gradient = _tensors.gradient_of(parameter)
            self._sent[index] = version_of(gradient if views is not None else None)
        self._sent_scales.add(self._scale())
        self._side.hold(views)
        with self._side.sending():
            self._last = shards.core.reduce_async(indices, self.scaler, shards.stream())
        _in_flight.hold(self._last, shards.comm, (shards, views))

    def _let_go(self) -> None:
        """Waits for the previous bucket and frees it, so that sent buckets do not pile up."""
        if self._last is not None:
            with contextlib.suppress(Error):  # The step reports it.
                self._last.wait()
        self._side.let_go()
        _in_flight.release_finished()

    def send_rest(self) -> bool:
        """Collective. Returns whether the library's optimizer has all gradients as they are now."""
        if not self._buckets:
            return False
        while self._sent_buckets < len(self._buckets):
            self._send_next()
        self._side.join()
        parameters = self._shards.parameters
        return self._sent_scales == {self._scale()} and all(
            matches(version, _tensors.gradient_of(parameters[index]))
            for index, version in self._sent.items()
        )

    def abandon(self, on_all_ranks: bool = False) -> None:
        """Drops what this step has sent. It is collective if the backward pass has sent any."""
        if self._ready or on_all_ranks:
            self.send_rest()
        self._shards.core.discard()
        self.accumulated.clear()
        self.reset()

    def complete(self) -> None:
        """Sends the remaining buckets, so that all ranks agree on the next collective."""
        if self._ready:
            self.send_rest()

    def _scale(self) -> tuple[int, float]:
        """Where the device keeps the scale, reading it would wait. The library then checks it."""
        scale = 1.0 if self.scaler is None or self._capturable else self.scaler.scale
        return id(self.scaler), scale
