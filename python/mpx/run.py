"""Runs an unedited script with mpx as the backend of torch.distributed.

    torchrun --nproc-per-node 2 -m mpx.run script.py ARGUMENT...

Every process group that would have been Gloo's or NCCL's is mpx's. Start every rank this way.
"""

import argparse
import functools
import inspect
import os
import runpy
import sys
from typing import Any

from . import _launcher

_REPLACED = {"gloo", "nccl", "undefined", "mpx"}


def _warn(message: str) -> None:
    print(f"mpx.run: {message}", file=sys.stderr, flush=True)


def replace_backends() -> list[str]:
    """Makes later Gloo and NCCL groups mpx's. Returns a list that gets each new group's backend."""
    from torch.distributed import Backend, distributed_c10d

    from .torch._versions import BACKEND, require

    require(BACKEND, "mpx.run")
    make = distributed_c10d._new_process_group_helper  # Every way to make a group calls it.
    made: list[str] = []
    launched = _launcher.other_ranks() is not None

    @functools.wraps(make)
    def make_with_mpx(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make).bind(*args, **kwargs)
        names = {pair.split(":")[-1] for pair in str(call.arguments["backend"]).lower().split(",")}
        if names <= _REPLACED:
            call.arguments["backend"] = Backend("mpx")
            if not launched and "mpx" not in made and call.arguments["group_size"] > 1:
                _warn(
                    "no launcher started this process. Ranks that the script starts by itself, "
                    "as Lightning does, do not get mpx and will never join; use torchrun."
                )
        made.append(call.arguments["backend"])
        return make(*call.args, **call.kwargs)

    distributed_c10d._new_process_group_helper = make_with_mpx
    return made


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m mpx.run",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.module and not os.path.exists(given.script):
        parser.error(f"there is no file {given.script}")
    try:
        made = replace_backends()
    except ImportError as error:
        parser.error(str(error))
    sys.argv = sys.argv[sys.argv.index(given.script, 1) :]
    status = None
    try:
        if given.module:
            runpy.run_module(given.script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(given.script))
            runpy.run_path(given.script, run_name="__main__")
    except SystemExit as end:
        status = end.code
    if not status and "mpx" not in made and _launcher.other_ranks():
        _warn(
            "the script made no process group that mpx could take. On CPUs, each process trains "
            "alone unless Accelerate gets cpu=True, or TrainingArguments use_cpu=True."
        )
    sys.exit(status)


if __name__ == "__main__":
    main()
