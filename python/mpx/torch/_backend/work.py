"""The handles of calls."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work, WorkResult

from ..._errors import Error


def _future_of(value: Any, devices: Any = None) -> Any:
    future: Any = torch.futures.Future(devices=devices)
    future.set_result(value)
    return future


_SUCCESS = _future_of(WorkResult.SUCCESS.value)


class DoneWork(Work):
    """A finished call. Without a Work, the flight recorder would report the call as hanging."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        return _future_of(self._outputs)

    def get_future_result(self) -> Any:
        return _SUCCESS


class HostWork(Work):
    """Another thread calls finish() and then wake()."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._finished = False
        self._error: BaseException | None = None
        self._awake = threading.Event()
        self._done: Any = torch.futures.Future()

    def finish(self, error: BaseException | None) -> None:
        """It runs the futures' callbacks."""
        self._error, self._finished = error, True
        self._done.set_result(None)

    def wake(self) -> None:
        self._awake.set()

    def is_completed(self) -> bool:
        return self._finished

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self._finished and not self._awake.wait(timeout.total_seconds() or None):
            raise Error(f"Operation timed out after {timeout.total_seconds():g} s", "timeout")
        self.result()
        return True

    def result(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self._outputs

    def get_future(self) -> Any:
        # PyTorch's C++ sees an exception only if it comes from a callback.
        return self._done.then(lambda _: self.result())

    def get_future_result(self) -> Any:
        return self._done.then(lambda _: self._outcome().value)

    def _outcome(self) -> WorkResult:
        if self._error is None:
            return WorkResult.SUCCESS
        late = getattr(self._error, "code", None) == "timeout"
        return WorkResult.TIMEOUT if late else WorkResult.COMM_ERROR


class StreamWork(Work):
    """Completes with the work that is queued on the current stream so far."""

    def __init__(self, outputs: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self._outputs, self._device = outputs, device
        self._stream = torch.cuda.current_stream(device)
        self._event = self._stream.record_event()

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        with torch.cuda.stream(self._stream):
            return _future_of(self._outputs, [self._device])

    def get_future_result(self) -> Any:
        from torch.distributed._watchdog import stream_complete

        outcome: Any = torch.futures.Future()
        stream_complete(lambda: outcome.set_result(WorkResult.SUCCESS.value), event=self._event)
        return outcome


class JointWork(Work):
    """Combines the calls between start_coalescing() and end_coalescing()."""

    def __init__(self, works: Sequence[Any]) -> None:
        super().__init__()
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def get_future(self) -> Any:
        every = torch.futures.collect_all([work.get_future() for work in self._works])
        return every.then(lambda done: [t for future in done.value() for t in future.value()])
