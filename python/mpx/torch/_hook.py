"""A communication hook for DistributedDataParallel."""

import functools
from collections import deque
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._communicator import Communicator, ErrorFeedback, Result, convert
from .._errors import Error
from ._side_stream import SideStream


class _Scaler(Protocol):
    def get_scale(self) -> float: ...


class HookState:
    """The options and state of allreduce_hook, for one model.

    `comm` must have the ranks of DDP's process group. `accum` and `wire` are as in
    Communicator.allreduce(). `error_feedback` carries a lossy wire's rounding error over to the
    next step. If the loss is scaled, pass `scaler` too, so that those residuals follow the scale.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        accum: Any = "fp32",
        wire: str = "exact",
        error_feedback: bool = False,
        scaler: _Scaler | None = None,
    ) -> None:
        self._comm = comm
        self._accum = accum
        self._wire = wire
        self._error_feedback = error_feedback
        self._scaler = scaler
        self._results: list[Result] = []
        self._side: SideStream | None = None
        # By bucket. DDP lays its buckets out again after the first step, so each has its layout.
        self._feedback: dict[int, tuple[list[int], ErrorFeedback]] = {}
        self._open: deque[tuple[Result, torch.futures.Future[Any], torch.Tensor]] = deque()

    def found_inf(self) -> bool:
        """Returns whether the last backward pass had inf, NaN or an overflow on any rank."""
        return any(result.found_inf() for result in self._results)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # DDP drops its hook when it is copied or saved, but keeps the state in a list.
        return type(None), ()

    def _begin_pass(self) -> None:
        results, self._results = self._results, []
        self._open.clear()
        # That step was skipped, so none of its buckets may leave a residual.
        if self._feedback and any(result.found_inf() for result in results):
            for _, feedback in self._feedback.values():
                feedback.undo()

    def _finish_pass(self) -> None:
        """Waits ahead of DDP, whose own wait runs no signal handler."""
        while self._open:
            result, done, gradients = self._open.popleft()
            try:
                result.wait()
            except Error as error:
                done.set_exception(error)
            else:
                done.set_result(gradients)

    def _reduce(self, bucket: dist.GradBucket) -> Result:
        if bucket.buffer().element_size() == 8:
            return self._reduce_fp64(bucket.buffer())
        result = self._comm.allreduce(
            bucket.buffer(),
            op="mean",
            accum=self._accum,
            wire=self._wire,
            feedback=self._feedback_of(bucket) if self._error_feedback else None,
            async_op=True,
        )
        self._results.append(result)
        return result

    def _reduce_fp64(self, gradients: torch.Tensor) -> Result:
        """The library has no fp64, so each rank adds up the gradients of all."""
        every = gradients.new_empty((self._comm.size, *gradients.shape))
        self._comm.allgather(gradients.view(torch.uint8), every.view(torch.uint8))
        gradients.copy_(functools.reduce(torch.add, every) / self._comm.size)
        flag = torch.where(gradients.isfinite().all(), 0.0, torch.inf).float()
        self._results.append(convert(flag, flag))
        return self._results[-1]

    def _queue(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """A future on a GPU holds the stream that finished it, and DDP's wait joins that."""
        gradients = bucket.buffer()
        if self._side is None:
            self._side = SideStream(gradients.device)
        queued: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=[gradients.device]
        )
        gradients.record_stream(self._side.stream)
        with self._side.sending():
            self._reduce(bucket)
            queued.set_result(gradients)
        return queued

    def _feedback_of(self, bucket: dist.GradBucket) -> ErrorFeedback:
        layout = [id(parameter) for parameter in bucket.parameters()]
        known = self._feedback.get(bucket.index())
        if known is None or known[0] != layout:
            known = self._feedback[bucket.index()] = (layout, ErrorFeedback())
        if self._scaler is not None:
            known[1].set_loss_scale(self._scaler.get_scale())
        return known[1]


def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that averages each gradient bucket with mpx.

    Register it with `model.register_comm_hook(HookState(comm), allreduce_hook)`.
    """
    if not isinstance(state, HookState):
        raise TypeError("the state of allreduce_hook must be an mpx.torch.HookState(comm)")
    if bucket.index() == 0:
        state._begin_pass()
    gradients = bucket.buffer()
    if gradients.is_sparse:
        state._comm.refuse(
            "allreduce_hook: a gradient is sparse; pass sparse=False to its layer, or use the "
            'backend "mpx" in place of the hook'
        )
    if gradients.is_cuda:
        return state._queue(bucket)

    result = state._reduce(bucket)
    done: torch.futures.Future[Any] = torch.futures.Future()
    # DDP would take an exception for the result, unless it comes from a callback.
    outcome: torch.futures.Future[torch.Tensor] = done.then(lambda finished: finished.value())
    state._open.append((result, done, gradients))
    if bucket.is_last():
        state._finish_pass()
    elif torch._C._current_graph_task_id() != -1:
        # DDP may leave out a last bucket whose parameters were not used.
        torch.autograd.Variable._execution_engine.queue_callback(state._finish_pass)
    return outcome
