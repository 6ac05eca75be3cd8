"""What the environment says of the launcher that started this process."""

import multiprocessing
import os
import sys
from typing import Literal

from ._errors import Error

ADVICE = "call torch.distributed.init_process_group() first, or mpx.init_single() to run alone"

_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MPI_MARKS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
# The innermost launcher first: mpirun may run in a step of Slurm's.
_TASK_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_TASK_NUMBERS = ("PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
# Together they tell one rank of one job from any other.
_PLACES = {
    "store": (*_RENDEZVOUS, "TORCHELASTIC_RUN_ID"),
    "mpi": (*_MPI_MARKS, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_NAMESPACE"),
}
_inherited_group: object = None


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _several_tasks() -> str | None:
    """The variable by which MPI's launcher or Slurm speaks of other ranks, if any does."""
    if _value("TORCHELASTIC_RUN_ID"):
        return None  # It started torchrun, and not this process.
    if counted := next(filter(_value, _TASK_COUNTS), None):
        return counted if _value(counted) != "1" else None
    return next((name for name in _TASK_NUMBERS if _value(name) not in ("", "0")), None)


def find() -> Literal["store", "mpi", "none"]:
    """How to reach the other ranks, for a process that has no process group."""
    # A pod may describe itself as a world of one, whatever is started in it.
    if all(map(_value, _RENDEZVOUS)) and not (_value("WORLD_SIZE") == "1" and _several_tasks()):
        return "store"
    if multiprocessing.parent_process() is not None:
        raise Error(f"mpx.init: a process of multiprocessing cannot find its peers; {ADVICE}")
    return "mpi" if any(map(_value, _MPI_MARKS)) else "none"


def other_ranks() -> str | None:
    """The variable by which any launcher speaks of other ranks, if one does."""
    return "WORLD_SIZE" if _value("WORLD_SIZE") not in ("", "1") else _several_tasks()


def check_alone() -> None:
    """Raises if the environment names other ranks, although this process found none."""
    if name := other_ranks():
        raise Error(
            f"mpx.init: {name} is {_value(name)}, but this process found no other rank. Use the "
            f"mpirun of the MPI that mpx was built with, {ADVICE}"
        )


def _place(way: str) -> str:
    return ",".join(map(_value, _PLACES[way]))


def take_place(way: Literal["store", "mpi"]) -> None:
    """Records which process is this rank, since its children inherit the launcher's variables."""
    os.environ[f"_MPX_{way.upper()}_OWNER"] = f"{os.getpid()} {_place(way)}"


def _is_child(way: Literal["store", "mpi"]) -> bool:
    owner, _, owned = os.environ.get(f"_MPX_{way.upper()}_OWNER", "").partition(" ")
    return owner not in ("", str(os.getpid())) and owned == _place(way) and bool(owned.strip(","))


def check_not_a_child(way: Literal["store", "mpi"]) -> None:
    if _is_child(way):
        raise _child_error()


def check_own_group(group: object) -> None:
    if group is _inherited_group:
        raise _child_error()


def _child_error() -> Error:
    return Error(
        "mpx.init: this process is a child of a rank, and cannot take its parent's place in the "
        "job; call mpx.init_single() to run alone"
    )


def _note_fork() -> None:
    global _inherited_group
    dist = sys.modules.get("torch.distributed")
    _inherited_group = getattr(getattr(dist, "group", None), "WORLD", None)


def _take_places_of_launcher() -> None:
    """A rank may start a child before it calls mpx.init() itself."""
    if any(map(_value, _MPI_MARKS)) and _several_tasks() and not _is_child("mpi"):
        take_place("mpi")
    if _value("TORCHELASTIC_RUN_ID") and _value("WORLD_SIZE") != "1" and not _is_child("store"):
        take_place("store")


_take_places_of_launcher()
os.register_at_fork(after_in_child=_note_fork)
