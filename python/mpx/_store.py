"""Connects ranks over TCP. A PyTorch store only tells them each other's addresses."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch.distributed as dist

from . import _core
from ._diagnostics import log_long_wait
from ._errors import Error

T = TypeVar("T")
Check = Callable[[], None]  # It is called during a wait, and may end that with an exception.

# Kept alive: on rank 0 it may be the server, which a faster rank needs for its next communicator.
_launchers_store: dist.Store | None = None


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
    """Returns the launcher's store, the rank and the size, without creating the default group."""
    global _launchers_store
    found: Iterator[tuple[dist.Store, int, int]]
    found = dist.rendezvous("env://", timeout=timedelta(seconds=min(seconds, 1e6)))
    place = _interruptibly("no store at MASTER_ADDR and MASTER_PORT", lambda: next(found))
    _launchers_store = place[0]
    return place


class _RollCall:
    """Allgathers one string per rank through a store that may hold keys from earlier runs.

    A counter cannot tell runs apart, since each torchrun agent counts restarts separately. So rank
    0 offers a random name. Each other rank answers the latest offer with its string (`word`), which
    must be unique too, and continues once rank 0 has echoed that answer.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        seconds: float,
        warn_after: float,
        check: Check,
    ) -> None:
        self._store, self._check = dist.PrefixStore("mpx", store), check
        self._rank, self._size, self._seconds = rank, size, seconds
        self._warn_after = warn_after
        self._name = ""  # Of the offer.

    def run(self, word: str) -> list[str]:
        return self._lead(word) if self._rank == 0 else self._follow(word)

    def _lead(self, word: str) -> list[str]:
        name = self._name = secrets.token_hex(8)
        self._store.set("offer", name)
        absent = list(range(1, self._size))
        for _ in self._turns():
            while absent and self._has_answered(absent[-1], name):
                absent.pop()
            if not absent:
                answers = {rank: self._read(f"answer/{rank}") for rank in range(1, self._size)}
                words = [word, *(answer.partition(" ")[2] for answer in answers.values())]
                self._store.set(f"words/{name}", json.dumps(words))
                for rank, answer in answers.items():
                    self._store.set(f"reply/{rank}", answer)
                return words
        self._give_up()

    def _follow(self, word: str) -> list[str]:
        name = ""
        for _ in self._turns():
            # The offer first: rank 0 may make that of its next call once it has replied.
            offer = self._read("offer")
            if self._read(f"reply/{self._rank}") == f"{name} {word}":
                return list(json.loads(self._read(f"words/{name}")))
            if offer != name:
                name = self._name = offer
                self._store.set(f"answer/{self._rank}", f"{name} {word}")
        self._give_up()

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _has_answered(self, rank: int, name: str) -> bool:
        return self._read(f"answer/{rank}").startswith(f"{name} ")

    def _turns(self) -> Iterator[None]:
        start, report_at = time.monotonic(), self._warn_after
        while (waited := time.monotonic() - start) < self._seconds:
            yield
            self._check()
            if waited >= report_at:
                report_at, late = 2 * waited, self._late()
                message = (
                    f"set-up: rank {self._rank} of a group of {self._size} has waited "
                    f"{round(waited, 1):g} s for rank {', '.join(map(str, late))}"
                )
                log_long_wait(message, "set-up", self._rank, late, waited)
            time.sleep(min(0.001 + waited / 8, 0.1))

    def _late(self) -> list[int]:
        others = range(1, self._size) if self._name else ()
        return [rank for rank in others if not self._has_answered(rank, self._name)] or [0]

    def _give_up(self) -> NoReturn:
        raise Error(
            f"mpx.init: rank {self._rank} timed out after {self._seconds:g} s waiting for rank "
            f"{', '.join(map(str, self._late()))}; every rank of the group must call it "
            "(MPX_TIMEOUT sets the limit)",
            "timeout",
        )


def connect(
    store: dist.Store,
    rank: int,
    size: int,
    seconds: float,
    options: _core.CommOptions,
    interface: str = "",
    check: Check = lambda: None,
) -> _core.Communicator:
    """Collective."""
    if size == 1:
        return _core.alone(options)
    try:
        endpoint = _core.TcpEndpoint(interface)
        word = endpoint.address
    except Error as error:
        word = f"!{secrets.token_hex(8)} {error.code} rank {rank}: {error}"
    try:
        words = _RollCall(store, rank, size, seconds, options.warn_after(), check).run(word)
    except dist.DistError as error:
        raise Error(f"mpx.init: the store failed: {error}", "transport") from error
    if fault := next((word for word in words if word.startswith("!")), None):
        _, code, message = fault.split(" ", 2)
        raise Error(f"mpx.init: {message}", code)
    return endpoint.connect(words, options)
