"""The collectives."""

import weakref
from collections.abc import Callable, Iterator, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _arrays, _core, _in_flight
from ._arrays import Array
from ._errors import Error, is_lack_of_memory, pass_on_if_from_handler


class Result:
    """The outcome of one call. Any thread may wait for it."""

    def __init__(self, core: _core.Result) -> None:
        self._core = core

    def ready(self) -> bool:
        """Whether wait() would return or raise at once."""
        return self._core.ready()

    def wait(self) -> None:
        """Returns once the call has finished, or raises its Error."""
        self.found_inf()

    def found_inf(self) -> bool:
        """Waits, then says whether an input was inf or NaN or an operation overflowed.

        After a collective it is the same on every rank.
        """
        try:
            return self._core.found_inf()
        finally:
            _in_flight.release_finished()

    def __bool__(self) -> NoReturn:
        raise TypeError("a Result is neither true nor false; call found_inf()")


class Status:
    """A found-inf flag to which each call that names it adds its own.

    A call that a CUDA graph captures has no Result to ask, but each replay adds to its Status.
    """

    def __init__(self, comm: "Communicator") -> None:
        self._device = comm.device
        self._core = _core.status(comm.device)

    def found_inf(self) -> bool:
        """Waits for the calls since the last reset(), and says whether any raised the flag."""
        return self._core.found_inf()

    def reset(self) -> None:
        """On a GPU it is queued on PyTorch's current stream, and a graph can capture it."""
        self._core.reset(_arrays.torch_stream(self._device))

    def __bool__(self) -> NoReturn:
        raise TypeError("a Status is neither true nor false; call found_inf()")


class ErrorFeedback:
    """What a lossy wire has rounded away, for the next step. It serves one call that recurs."""

    def __init__(self) -> None:
        self._core = _core.ErrorFeedback()
        self._stream = 0

    def undo(self) -> None:
        """For a step that is skipped although its call was not flagged. That call has finished."""
        self._core.undo(self._stream)

    def set_loss_scale(self, loss_scale: float) -> None:
        """For calls that do not unscale: the loss scale that their outputs carry from now on."""
        self._core.set_loss_scale(loss_scale)


@dataclass(frozen=True)
class Counters:
    """What one rank has done since set-up."""

    calls: int
    messages_within_host: int
    bytes_within_host: int
    messages_between_hosts: int
    bytes_between_hosts: int
    seconds_waiting: float


@dataclass(frozen=True)
class Difference:
    """How the ranks' copies of some tensors differ. It is the same on all ranks.

    `outlier_ranks` are those whose copy is not the most common one. After a tie, it is all of them.
    """

    indices: list[int]
    outlier_ranks: list[int]
    message: str


class Communicator:
    """A group of ranks, from mpx.init(). All of them call each collective, in the same order.

    A collective takes a contiguous tensor or array, or a list of them, and copies none. `out` may
    have another dtype. CUDA tensors are queued on PyTorch's current stream. With `async_op`, a call
    on host memory returns at once, and its arrays must be left alone until its Result has been
    waited for. A mistake on any rank raises Error on all, and nothing is written.

    Signal handlers run during a wait. One that raises ends the call with its own exception, and the
    communicator has then failed.
    """

    def __init__(
        self, core: _core.Communicator, *, over_mpi: bool = False, torch_group: Any = None
    ) -> None:
        self._core = core
        self._over_mpi = over_mpi
        self._torch_group = None if torch_group is None else weakref.ref(torch_group)

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    @property
    def device(self) -> str:
        """`cpu`, or the GPU whose tensors it takes too, such as `cuda:1`."""
        return self._core.device

    @property
    def algorithm(self) -> str:
        """The forced one, or else `shm` if all ranks share memory, and `auto` if not."""
        return self._core.algorithm

    @property
    def timeout(self) -> float:
        return self._core.timeout

    def host(self, rank: int) -> str:
        return self._core.host(rank)

    def counters(self) -> Counters:
        """Any thread may call it, and it never blocks. It counts a wait that is still going on."""
        return Counters(*self._core.counters())

    def drain(self) -> None:
        """Waits for the asynchronous calls on host memory. Their errors stay with their Results."""
        self._core.drain()

    def allreduce(
        self,
        tensor: Array,
        out: Array = None,
        *,
        op: str = "sum",
        accum: Any = "fp32",
        scale: float = 1.0,
        wire: str = "exact",
        feedback: ErrorFeedback | None = None,
        async_op: bool = False,
        status: Status | None = None,
    ) -> Result:
        """Every rank gets the `sum`, `mean`, `max` or `min`, in place unless there is an `out`."""
        options = {"op": op, "accum": _arrays.dtype_name(accum), "scale": scale, "wire": wire}
        return self._run(self._core.allreduce, tensor, out, async_op, feedback, status, options)

    def reduce_scatter(
        self,
        tensor: Array,
        out: Array,
        *,
        op: str = "sum",
        accum: Any = "fp32",
        scale: float = 1.0,
        wire: str = "exact",
        counts: Sequence[int] = (),
        feedback: ErrorFeedback | None = None,
        async_op: bool = False,
        status: Status | None = None,
    ) -> Result:
        """Rank r gets slice r of the reduction. Slices are equal unless `counts` lists them."""
        options = {
            "op": op,
            "accum": _arrays.dtype_name(accum),
            "scale": scale,
            "wire": wire,
            "counts": counts,
        }
        return self._run(
            self._core.reduce_scatter, tensor, out, async_op, feedback, status, options
        )

    def allgather(
        self,
        tensor: Array,
        out: Array,
        *,
        check_inf: bool = False,
        wire: str = "exact",
        counts: Sequence[int] = (),
        feedback: ErrorFeedback | None = None,
        async_op: bool = False,
        status: Status | None = None,
    ) -> Result:
        """Slice r of `out` becomes rank r's tensor. A plain copy is flagged only with check_inf."""
        options = {"check_inf": check_inf, "wire": wire, "counts": counts}
        return self._run(self._core.allgather, tensor, out, async_op, feedback, status, options)

    def broadcast(
        self,
        tensor: Array,
        root: int = 0,
        *,
        out: Array = None,
        check_inf: bool = False,
        async_op: bool = False,
        status: Status | None = None,
    ) -> Result:
        """Every rank gets the root's tensor. `root` is a rank of this communicator."""
        options = {"root": root, "check_inf": check_inf}
        return self._run(self._core.broadcast, tensor, out, async_op, None, status, options)

    def barrier(self) -> None:
        """Returns once every rank has called it. With a GPU, their current streams meet too."""
        self._settle()
        self._core.barrier(_arrays.torch_stream(self.device))

    def compare(self, tensors: Array) -> Difference | None:
        """None if these have the same bytes on all ranks. If not, it names the outlier.

        It reads them once, and sends 8 bytes per rank unless they differ. On a GPU it waits for
        them. They may have any dtype, as `model.parameters()` or a state dict's `values()` do.
        """
        try:
            several = isinstance(tensors, list | tuple | Iterator | ValuesView)
            given = [_arrays.as_bytes(each) for each in (tensors if several else [tensors])]
            stream = _arrays.stream_of(given)
            inputs = _arrays.views(given, "input", writable=False, stream=stream)
            arguments = _core.arguments(inputs, [], stream, False)
        except Exception as error:
            self._refuse_for("compare", error)
        self._settle()
        found = self._core.compare(arguments)
        return None if found is None else Difference(*found)

    def refuse(self, reason: str) -> NoReturn:
        """In place of the call that the other ranks make: raises Error on all of them."""
        self._core.refuse(reason)
        raise AssertionError("refuse() returned")

    def __repr__(self) -> str:
        return f"<mpx.Communicator: rank {self.rank} of {self.size}, {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be copied or saved; call mpx.init() in each process")

    def _refuse_for(self, what: str, error: Exception) -> NoReturn:
        pass_on_if_from_handler(error)
        if is_lack_of_memory(error):
            self._core.refuse_for_memory(f"{what}: {str(error) or 'out of memory'}")
        self.refuse(f"{what}: {error}")

    def _settle(self) -> None:
        # The library reports the error of a Result that was dropped, once nothing else holds it.
        if _in_flight.any_held():
            self._core.drain()
            _in_flight.release_finished()

    def _run(
        self,
        collective: Callable[[_core.Arguments], _core.Result],
        tensor: Array,
        out: Array,
        async_op: bool,
        feedback: ErrorFeedback | None,
        status: Status | None,
        options: dict[str, Any],
    ) -> Result:
        given = _arrays.listed(tensor)
        written = given if out is None else _arrays.listed(out)
        try:
            stream = _arrays.stream_of(written)
            inputs = outputs = _arrays.views(given, "input", writable=out is None, stream=stream)
            if out is not None:
                outputs = _arrays.views(written, "out", writable=True, stream=stream)
            if status is not None:
                options["status"] = status._core
            if feedback is not None:
                options["feedback"], feedback._stream = feedback._core, stream
            arguments = _arguments(inputs, outputs, stream, bool(async_op), options)
        except Exception as error:
            self._refuse_for(collective.__name__, error)
        if not async_op:
            self._settle()
        result = collective(arguments)
        on_device = any(view.on_device for view in outputs)
        if _arrays.any_foreign(given + written) if on_device else async_op:
            _in_flight.hold(result, self, (inputs, outputs))
        _arrays.mark_written(written)
        return Result(result)


def _arguments(
    inputs: list[_core.View],
    outputs: list[_core.View],
    stream: int,
    async_op: bool,
    options: dict[str, Any],
) -> _core.Arguments:
    try:
        return _core.arguments(inputs, outputs, stream, async_op, **options)
    except TypeError:
        raise TypeError(f"an option has the wrong type among {options}") from None


def convert(tensor: Array, out: Array, *, status: Status | None = None) -> Result:
    """Rounds each element once to the dtype of `out`, as the collectives do. It is local."""
    stream = _arrays.stream_of([out])
    try:
        (source,) = _arrays.views([tensor], "input", writable=False, stream=stream)
        (sink,) = _arrays.views([out], "out", writable=True, stream=stream)
    except ValueError as error:
        pass_on_if_from_handler(error)
        raise Error(f"convert: {error}") from error
    result = _core.convert(source, sink, stream, None if status is None else status._core)
    if sink.on_device and _arrays.any_foreign([tensor, out]):
        _in_flight.hold(result, None, (source, sink))
    _arrays.mark_written([out])
    return Result(result)
