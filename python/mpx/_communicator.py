"""The collectives."""

import weakref
from collections.abc import Callable, Iterator, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _arrays, _core, _in_flight
from ._arrays import Array
from ._errors import Error, is_lack_of_memory, pass_on_if_from_handler


class Result:
    """A handle to one call, like PyTorch's `Work`. Any thread may wait for it."""

    def __init__(self, core: _core.Result) -> None:
        self._core = core

    def ready(self) -> bool:
        """Returns whether the call has finished, without blocking."""
        return self._core.ready()

    def wait(self) -> None:
        """Blocks until the call has finished, and raises its Error if it failed."""
        self.found_inf()

    def found_inf(self) -> bool:
        """Waits, then returns whether an input was inf or NaN or an operation overflowed.

        After a collective, all ranks get the same answer.
        """
        try:
            return self._core.found_inf()
        finally:
            _in_flight.release_finished()

    def __bool__(self) -> NoReturn:
        raise TypeError("a Result is neither true nor false; call found_inf()")


class Status:
    """A found-inf flag that accumulates over the calls that receive it as `status`.

    Use it with CUDA graphs: a captured call's Result cannot be queried, but each replay updates its
    Status.
    """

    def __init__(self, comm: "Communicator") -> None:
        self._device = comm.device
        self._core = _core.status(comm.device)

    def found_inf(self) -> bool:
        """Waits for the calls since the last reset(), and returns whether any set the flag."""
        return self._core.found_inf()

    def reset(self) -> None:
        """Clears the flag.

        On a GPU, this is queued on PyTorch's current stream, and a CUDA graph can capture it.
        """
        self._core.reset(_arrays.torch_stream(self._device))

    def __bool__(self) -> NoReturn:
        raise TypeError("a Status is neither true nor false; call found_inf()")


class ErrorFeedback:
    """Keeps the rounding error of a lossy `wire`, and adds it to the next call.

    Create one for each call that repeats every step, and pass it as `feedback`.
    """

    def __init__(self) -> None:
        self._core = _core.ErrorFeedback()
        self._stream = 0

    def undo(self) -> None:
        """Restores the residuals from before the last call, which must have finished.

        Call it when you skip a step although that call found no inf or NaN.
        """
        self._core.undo(self._stream)

    def set_loss_scale(self, loss_scale: float) -> None:
        """Sets the loss scale that later outputs carry, for calls that do not unscale them."""
        self._core.set_loss_scale(loss_scale)


@dataclass(frozen=True)
class Counters:
    """One rank's calls, traffic and waiting time since its communicator was created."""

    calls: int
    messages_within_host: int
    bytes_within_host: int
    messages_between_hosts: int
    bytes_between_hosts: int
    seconds_waiting: float


@dataclass(frozen=True)
class Difference:
    """The report of Communicator.compare() when tensors differ. All ranks get the same one.

    `indices` are the positions of the tensors that differ. `outlier_ranks` are the ranks whose copy
    is not the most common one, or all ranks if there is a tie.
    """

    indices: list[int]
    outlier_ranks: list[int]
    message: str


class Communicator:
    """A group of ranks that run collectives together. Create one with mpx.init().

    All ranks must call the same collectives in the same order. A collective takes a contiguous
    tensor or array, or a list of them, without copying. CUDA tensors are queued on PyTorch's
    current stream. An invalid argument on any rank raises Error on all, and nothing is written.

    The collectives share these arguments:

    - `out` receives the result, and may have a different dtype.
    - `op` is `sum`, `mean`, `max` or `min`.
    - `accum` is the dtype in which values are summed.
    - `scale` multiplies the sum before it is rounded to the output's dtype.
    - `wire` is the format in which data is sent: `exact`, or the lossy `bf16`, `fp16`, `mxfp8`,
      `fp8` or `int8`. `feedback` carries its rounding error over to the next call.
    - `counts` lists the number of elements in each rank's slice. By default they are equal.
    - `check_inf` makes a plain copy report inf and NaN too, as reductions always do.
    - `async_op` makes a call on CPU memory return at once. Do not touch its tensors until you have
      waited for its Result.
    - `status` also receives the call's found-inf flag.

    Signal handlers run during a wait. If one raises, its exception ends the call, and the
    communicator can no longer be used.
    """

    def __init__(
        self, core: _core.Communicator, *, over_mpi: bool = False, torch_group: Any = None
    ) -> None:
        self._core = core
        self._over_mpi = over_mpi
        self._torch_group = None if torch_group is None else weakref.ref(torch_group)

    @property
    def rank(self) -> int:
        """This process's rank in the communicator."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._core.size

    @property
    def device(self) -> str:
        """`cpu`, or the GPU whose tensors it accepts besides CPU tensors, such as `cuda:1`."""
        return self._core.device

    @property
    def algorithm(self) -> str:
        """The algorithm that was forced. Otherwise `shm` if all ranks share memory, or `auto`."""
        return self._core.algorithm

    @property
    def timeout(self) -> float:
        """The time limit for waiting for other ranks, in seconds."""
        return self._core.timeout

    def host(self, rank: int) -> str:
        """Returns the name of the host that `rank` runs on."""
        return self._core.host(rank)

    def counters(self) -> Counters:
        """Returns this rank's statistics, including a wait that is still in progress.

        Any thread may call it, and it never blocks.
        """
        return Counters(*self._core.counters())

    def drain(self) -> None:
        """Waits for all asynchronous calls on CPU memory. Only their Results raise their errors."""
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
        """Reduces `tensor` over all ranks, in place unless `out` is given."""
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
        """Reduces `tensor` over all ranks, and writes slice r of the result to rank r's `out`."""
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
        """Concatenates all ranks' tensors into `out`, in rank order."""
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
        """Copies the tensor of rank `root` to all ranks, in place unless `out` is given.

        `root` is a rank of this communicator, not a global rank.
        """
        options = {"root": root, "check_inf": check_inf}
        return self._run(self._core.broadcast, tensor, out, async_op, None, status, options)

    def barrier(self) -> None:
        """Blocks until all ranks have called it.

        With a GPU, it also synchronizes the ranks' current streams with each other.
        """
        self._settle()
        self._core.barrier(_arrays.torch_stream(self.device))

    def compare(self, tensors: Array) -> Difference | None:
        """Checks that tensors are bit-identical on all ranks. Returns None, or a Difference.

        This is a collective. It takes tensors of any dtype, such as `model.parameters()` or a state
        dict's `values()`. It reads them once, and sends 8 bytes per rank unless they differ. On a
        GPU it waits for the tensors.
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
        """Raises Error with `reason` on all ranks.

        Call it in place of a collective that this rank cannot make, so that the others do not hang.
        """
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
    """Converts `tensor` to the dtype of `out`, with the same rounding as the collectives.

    Each element is rounded once. It does not communicate.
    """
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
