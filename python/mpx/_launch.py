"""Connects the ranks of a job, however it was started."""

import importlib
import os
import sys
from datetime import timedelta
from typing import Any, NoReturn

from . import _core, _launcher
from ._communicator import Communicator
from ._errors import Error

# How long a rank whose settings are invalid waits for the others, to tell them.
_SECONDS_TO_REPORT = 600


def init(
    group: Any = None,
    *,
    device: Any = None,
    timeout: float | timedelta | None = None,
    algorithm: str | None = None,
    check_arguments: bool | None = None,
    ranks_per_host: int | None = None,
    compress: str | bool | None = None,
    interface: str | None = None,
    warn_after: float | timedelta | None = None,
    history_dir: str | os.PathLike[str] | None = None,
) -> Communicator:
    """Creates a communicator of all the job's ranks, or of those in `group`. This is a collective.

    - `group` is a PyTorch process group or an mpi4py communicator, and only its members call
      init(). The default is PyTorch's default group, or else the ranks of torchrun or mpirun. A
      process that no launcher started gets a communicator of size 1.
    - `device` is the GPU whose tensors it accepts besides CPU tensors. The default is PyTorch's
      current device if CUDA is in use, or else the local rank's if the group uses NCCL.
    - `timeout` limits waiting for other ranks, in seconds.
    - `algorithm` forces `shm`, `doubling`, `direct`, `two_level` or `peer`.
    - `check_arguments=False` stops GPU collectives from comparing the ranks' arguments.
    - `ranks_per_host` makes each machine simulate hosts of that many ranks.
    - `compress` turns lossless compression between hosts on or off.
    - `interface` is the network interface, such as "eth0", unless MPI connects the ranks.
    - `warn_after` is the number of seconds after which a wait logs a warning to the logger "mpx",
      and writes the recent calls to `history_dir`.

    The options from `timeout` on default to their `MPX_` environment variables. Without
    `MPX_TIMEOUT`, the timeout is that of the PyTorch group, if there is one.
    """
    dist: Any = sys.modules.get("torch.distributed")
    is_world = group is None
    if is_world and dist is not None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    is_torch_group = dist is not None and isinstance(group, dist.ProcessGroup)
    if device is None:
        device = _current_device(is_torch_group and _is_for_gpus(dist.get_backend(group)))
    seconds = _in_seconds(timeout)
    if seconds is None and is_torch_group and not os.environ.get("MPX_TIMEOUT", "").strip():
        seconds = _timeout_of(group)
    fault = None
    try:
        mode = None if compress is None else str(compress)
        options = _core.comm_options(
            seconds,
            algorithm,
            _device_name(device),
            check_arguments,
            ranks_per_host,
            mode,
            _in_seconds(warn_after),
            None if history_dir is None else os.fspath(history_dir),
        )
    except (Error, TypeError) as error:
        fault, options = error, _core.refusing_options(str(error))
    try:
        comm = _connect(group, is_torch_group, seconds, options, str(interface or ""))
    except Error:
        if fault is None:
            raise
        raise fault from None
    if is_world and comm.size == 1:
        _launcher.check_alone()
    return comm


def init_single(*, device: Any = "cpu") -> Communicator:
    """Creates a communicator of this process alone, even if a launcher started it."""
    options = _core.comm_options(None, None, _device_name(device), None, None)
    return Communicator(_core.alone(options))


def _connect(
    group: Any,
    is_torch_group: bool,
    seconds: float | None,
    options: _core.CommOptions,
    interface: str,
) -> Communicator:
    if hasattr(group, "py2f"):
        return _over_mpi(group, options)
    if group is not None and not is_torch_group:
        raise Error(
            f"mpx.init: {group!r} is no process group that this rank is in; only a group's "
            "members pass it"
        )
    way = "group" if is_torch_group else _launcher.find()
    if way == "none":
        return Communicator(_core.alone(options))
    if way == "mpi":
        return _over_mpi(None, options)

    from . import _store

    limit = _resolved(seconds)
    if way == "store":
        _launcher.check_not_a_child("store")
        store, rank, size = _store.store_of_launcher(limit)
    else:
        _launcher.check_own_group(group)
        store = sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group)
        rank, size = group.rank(), group.size()
    if size > 1:
        _launcher.take_place("store")
    core = _store.connect(store, rank, size, limit, options, interface)
    return Communicator(core, torch_group=group)


def _in_seconds(time: float | timedelta | None) -> float | None:
    return time.total_seconds() if isinstance(time, timedelta) else time


def _timeout_of(group: Any) -> float | None:
    """The longest among its backends', which PyTorch has no public way to ask for."""
    backends = (group._get_backend(device) for device in group._device_types)
    limits = (getattr(getattr(b, "options", None), "_timeout", None) for b in backends)
    return max((limit.total_seconds() for limit in limits if limit), default=None)


def _device_name(device: Any) -> str:
    """Drops the index that PyTorch may add to `cpu`."""
    return "cpu" if str(device).startswith("cpu:") else str(device)


def _is_for_gpus(backend: str) -> bool:
    return "nccl" in backend or "cuda:mpx" in backend


def _current_device(has_nccl: bool) -> str:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    # Nothing has been chosen yet, so PyTorch's current device would be 0 on every rank.
    return "cuda" if torch is not None and has_nccl and torch.cuda.is_available() else "cpu"


def _resolved(seconds: float | None) -> float:
    """The library alone knows the default and reads MPX_TIMEOUT. Set-up reports what is invalid."""
    try:
        return _core.alone(_core.comm_options(seconds, "auto", "cpu", True, 0)).timeout
    except (Error, TypeError):
        return _SECONDS_TO_REPORT


def _lacks_mpi(error: ImportError) -> NoReturn:
    cause = (
        "was built without MPI"
        if isinstance(error, ModuleNotFoundError)
        else f"cannot load MPI ({error})"
    )
    raise Error(
        f"mpx.init: this is an MPI job, but mpx {cause}. Install it again where MPI and its "
        f"headers are, or {_launcher.ADVICE}",
        "transport",
    ) from error


def _over_mpi(group: Any, options: _core.CommOptions) -> Communicator:
    """`group` is mpi4py's, or None for all ranks."""
    _launcher.check_not_a_child("mpi")
    try:
        mpi = importlib.import_module("mpx._mpi")
    except ImportError as error:
        _lacks_mpi(error)
    _launcher.take_place("mpi")
    mpi.start()
    mpi4py = sys.modules.get("mpi4py.MPI")
    if group is not None and mpi4py is not None and not mpi4py.Is_initialized():
        raise Error("mpx.init: mpi4py uses another MPI library than the one mpx was built with")
    handle = None if group is None else group.py2f()
    return Communicator(mpi.connect(handle, options), over_mpi=True)
