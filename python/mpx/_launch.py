"""Finds out how the job was started, and connects its ranks."""

import importlib
import multiprocessing
import os
import sys
from datetime import timedelta
from typing import Any, NoReturn

from . import _core
from ._communicator import Communicator
from ._errors import Error

# Where launchers leave the number of processes, with the innermost launcher first.
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_MPI_MARKS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ADVICE = "call torch.distributed.init_process_group() first, or mpx.init_single() to run alone"


def init(
    group: Any = None,
    *,
    device: Any = None,
    timeout: float | timedelta | None = None,
    algorithm: str | None = None,
    check_arguments: bool | None = None,
    ranks_per_host: int | None = None,
) -> Communicator:
    """Collective. Makes a new communicator of all of the job's ranks, or of those of `group`.

    `group` is a PyTorch process group or an mpi4py communicator, and only its members call this.
    Without one, the ranks are those of PyTorch's default group, or else of torchrun or mpirun. A
    process that no launcher started is a world of one.

    `device` is the GPU whose tensors it takes too. By default that is PyTorch's current one, if the
    group has NCCL or CUDA is in use. `timeout` is in seconds. It and the other options default to
    their `MPX_` environment variables.
    """
    dist: Any = sys.modules.get("torch.distributed")
    is_world = group is None
    if is_world and dist is not None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    is_torch_group = dist is not None and isinstance(group, dist.ProcessGroup)
    if device is None:
        device = _current_device(is_torch_group and "nccl" in dist.get_backend(group))
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    options = _core.comm_options(seconds, algorithm, str(device), check_arguments, ranks_per_host)

    if is_torch_group:
        core = _over_gloo(group.get_group_store(), group.rank(), group.size(), seconds, options)
    elif hasattr(group, "py2f"):
        core = _over_mpi(group.py2f(), options)
    elif group is not None:
        raise Error(
            f"mpx.init: {group!r} is no process group that this rank is in; only a group's "
            "members pass it"
        )
    elif all(name in os.environ for name in _RENDEZVOUS):
        core = _under_torchrun(seconds, options)
    elif any(name in os.environ for name in _MPI_MARKS):
        core = _over_mpi(None, options)
    elif multiprocessing.parent_process() is not None:
        raise Error(f"mpx.init: a process of multiprocessing cannot find its peers; {_ADVICE}")
    else:
        core = _core.connect(_Alone(), options)
    if is_world and core.size == 1:
        _check_alone()
    return Communicator(core)


def init_single(*, device: Any = "cpu") -> Communicator:
    """A world of one, whatever started this process."""
    options = _core.comm_options(None, None, str(device), None, None)
    return Communicator(_core.connect(_Alone(), options))


class _Alone:
    rank = 0
    size = 1


def _check_alone() -> None:
    for name in _SIZES:
        size = os.environ.get(name)
        if size == "1":
            return
        if size is not None:
            raise Error(
                f"mpx.init: {name} is {size}, but this process found no other rank. Use the mpirun "
                f"of the MPI that mpx was built with, {_ADVICE}"
            )


def _current_device(has_nccl: bool) -> str:
    torch = sys.modules.get("torch")
    if torch is None or not (
        torch.cuda.is_initialized() or (has_nccl and torch.cuda.is_available())
    ):
        return "cpu"
    return f"cuda:{torch.cuda.current_device()}"


def _resolved(seconds: float | None) -> float:
    # The library alone knows the default and reads MPX_TIMEOUT.
    return _core.connect(_Alone(), _core.comm_options(seconds, "auto", "cpu", True, 0)).timeout


def _over_gloo(
    store: Any, rank: int, size: int, seconds: float | None, options: _core.CommOptions
) -> _core.Communicator:
    from ._gloo import GlooTransport

    return _core.connect(GlooTransport(store, rank, size, _resolved(seconds)), options)


def _under_torchrun(seconds: float | None, options: _core.CommOptions) -> _core.Communicator:
    # Only the store is taken, so that the program can still make its default group.
    from torch.distributed import PrefixStore, rendezvous

    limit = timedelta(seconds=min(_resolved(seconds), 1e6))
    store, rank, size = next(rendezvous("env://", timeout=limit))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return _over_gloo(PrefixStore(f"attempt{attempt}", store), rank, size, seconds, options)


def _lacks_mpi(error: ImportError) -> NoReturn:
    cause = (
        "was built without MPI"
        if isinstance(error, ModuleNotFoundError)
        else f"cannot load MPI ({error})"
    )
    raise Error(
        f"mpx.init: this is an MPI job, but mpx {cause}. Install it again where MPI and its "
        f"headers are, or {_ADVICE}",
        "transport",
    ) from error


def _over_mpi(handle: int | None, options: _core.CommOptions) -> _core.Communicator:
    try:
        mpi = importlib.import_module("mpx._mpi")
    except ImportError as error:
        _lacks_mpi(error)
    mpi.start()
    core: _core.Communicator = mpi.connect(handle, options)
    return core
