"""Keeps a group's collectives in the order in which they were made, whoever runs them."""

import atexit
import contextlib
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._in_flight import run_has_failed
from .._side_stream import SideStream
from .work import DoneWork, HostWork, StreamWork

# It returns None if it has done its part, or else the inner backend's Work.
Action = Callable[[], Any]


def _complete(action: Action) -> None:
    if (work := action()) is not None:
        work.wait()


class HostLane:
    """Asynchronous calls run on a thread, which starts with the first. Others run at once."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._tasks: queue.Queue[tuple[Action, HostWork] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._passed: deque[Any] = deque()  # What Gloo is still working on.

    def run(self, action: Action, outputs: list[Tensor], used: Any, blocking: bool) -> Any:
        # A future's callback may make a call and wait for it.
        in_callback = threading.current_thread() is self._thread
        if blocking and (in_callback or not self._tasks.unfinished_tasks):
            self._take_turn(action)
            return DoneWork(outputs)
        work = HostWork(outputs)
        if in_callback:
            self._work_on(action, work)
        else:
            self._start()
            self._tasks.put((action, work))
        if blocking:
            work.wait()
        return work

    def pass_on(self, action: Action, outputs: list[Tensor], used: Any, blocking: bool) -> Any:
        """Starts a Gloo call directly if no call is queued, and otherwise queues it."""
        if self._tasks.unfinished_tasks:
            return self.run(action, outputs, used, blocking)
        with self._turn:
            while self._passed and self._passed[0].is_completed():
                self._passed.popleft()
            work = action()
            if work is not None and not blocking:
                self._passed.append(work)
        return work

    def close(self) -> None:
        """Waits for the calls so far."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._tasks.put(None)
            if thread is not threading.current_thread():
                thread.join()
        self._passed.clear()

    def _take_turn(self, action: Action) -> None:
        with self._turn:
            while self._passed:
                with contextlib.suppress(RuntimeError):  # Its own Work has the error.
                    self._passed.popleft().wait()
            _complete(action)

    def _work_on(self, action: Action, work: HostWork) -> None:
        try:
            self._take_turn(action)
        except BaseException as error:
            work.finish(error)
        else:
            work.finish(None)

    def _start(self) -> None:
        with _starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="mpx", daemon=True)
                self._thread.start()
                _started.add(self)

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            self._work_on(*task)
            self._tasks.task_done()  # First, so that the waiter's next call finds the lane free.
            task[1].wake()
            del task
        self._tasks.task_done()


_starting = threading.Lock()
_started: "weakref.WeakSet[HostLane]" = weakref.WeakSet()


@atexit.register
def _finish_calls() -> None:
    """After a clean run, as for mpx's own asynchronous calls."""
    if not run_has_failed():
        for lane in list(_started):
            lane.close()


class DeviceLane:
    """Asynchronous calls go on a stream of their own, and others on the current one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = SideStream(device)
        self._mixed = False  # mpx and NCCL each keep their own calls in order, but not the other's.

    def run(self, action: Action, outputs: list[Tensor], used: Any, blocking: bool) -> Any:
        if blocking:
            if self._mixed and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(self.device).wait_stream(self._side.stream)
            _complete(action)
            return StreamWork(outputs, self.device)
        with self._side.sending():
            _complete(action)
            for tensor in used:
                tensor.record_stream(self._side.stream)
            return StreamWork(outputs, self.device)

    def pass_on(self, action: Action, outputs: list[Tensor], used: Any, blocking: bool) -> Any:
        self._mixed = True
        return self.run(action, outputs, used, blocking)

    def synchronize(self) -> None:
        self._side.stream.synchronize()
        torch.cuda.current_stream(self.device).synchronize()
