"""Connects ranks through a PyTorch store, into a Gloo group of mpx's own."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from ._errors import Error

T = TypeVar("T")
Check = Callable[[], None]  # It is called during a wait, and may end that with an exception.


def _limit(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, 1e6))


def _interruptibly(what: str, call: Callable[[], T]) -> T:
    """PyTorch's own waits run no signal handler, so another thread makes the call."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="mpx-init", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.05)  # The signal may have gone to another thread.
    if (error := outcome.exception()) is not None:
        late = "timed out" in str(error).lower()
        raise Error(f"mpx.init: {what}: {error}", "timeout" if late else "transport") from error
    return outcome.result()


def store_of_launcher(seconds: float) -> tuple[dist.Store, int, int]:
    """With the rank and the size. The program can still make its default group."""
    found: Iterator[tuple[dist.Store, int, int]]
    found = dist.rendezvous("env://", timeout=_limit(seconds))
    return _interruptibly("no store at MASTER_ADDR and MASTER_PORT", lambda: next(found))


class _RollCall:
    """Agrees on a name that is new, in a store that earlier calls and restarts have written.

    Nothing that a rank counts will do, since torchrun's agents count restarts each for itself. So
    rank 0 offers a random name. Each other rank answers the latest offer with a random word of its
    own, and goes on once rank 0 has sent that answer back.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, seconds: float, check: Check
    ) -> None:
        self._store, self._check = dist.PrefixStore("mpx", store), check
        self._rank, self._size, self._seconds = rank, size, seconds

    def run(self) -> str:
        word = secrets.token_hex(8)
        return self._lead(word) if self._rank == 0 else self._follow(word)

    def _lead(self, name: str) -> str:
        self._store.set("offer", name)
        absent = list(range(1, self._size))
        for _ in self._turns():
            while absent and self._has_answered(absent[-1], name):
                absent.pop()
            if not absent:
                for rank in range(1, self._size):
                    self._store.set(f"reply/{rank}", self._read(f"answer/{rank}"))
                return name
        self._give_up(name)

    def _follow(self, word: str) -> str:
        name = ""
        for _ in self._turns():
            # The offer first: rank 0 may make that of its next call once it has replied.
            offer = self._read("offer")
            if self._read(f"reply/{self._rank}") == f"{name} {word}":
                return name
            if offer != name:
                name = offer
                self._store.set(f"answer/{self._rank}", f"{name} {word}")
        self._give_up(name)

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _has_answered(self, rank: int, name: str) -> bool:
        return self._read(f"answer/{rank}").startswith(f"{name} ")

    def _turns(self) -> Iterator[None]:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < self._seconds:
            yield
            self._check()
            time.sleep(min(0.001 + waited / 8, 0.1))

    def _give_up(self, name: str) -> NoReturn:
        late = [r for r in range(1, self._size) if name and not self._has_answered(r, name)]
        raise Error(
            f"mpx.init: rank {self._rank} timed out after {self._seconds:g} s waiting for rank "
            f"{', '.join(map(str, late or [0]))}; every rank of the group must call it "
            "(MPX_TIMEOUT sets the limit)",
            "timeout",
        )


def new_group(
    store: dist.Store, rank: int, size: int, seconds: float, check: Check = lambda: None
) -> Any:
    """Collective. The program's own will not do: a failure breaks it, and NCCL takes no bytes."""
    try:
        name = _RollCall(store, rank, size, seconds, check).run()
    except dist.DistError as error:
        raise Error(f"mpx.init: the store failed: {error}", "transport") from error
    own = dist.PrefixStore(f"mpx/{name}", store)
    return _interruptibly(
        "Gloo could not connect", lambda: dist.ProcessGroupGloo(own, rank, size, _limit(seconds))
    )
