"""Exact, reproducible mixed-precision collectives. `mpx.torch` has what a PyTorch trainer needs."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core
from ._arrays import Buffer
from ._communicator import (
    Communicator,
    Counters,
    Difference,
    ErrorFeedback,
    Result,
    Status,
    convert,
)
from ._diagnostics import dump_history
from ._errors import Error
from ._launch import init, init_single

__version__: str = _core.version()
__all__ = [
    "Buffer",
    "Communicator",
    "Counters",
    "Difference",
    "Error",
    "ErrorFeedback",
    "Result",
    "Status",
    "convert",
    "dump_history",
    "init",
    "init_single",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        # PyTorch is optional, and slow to import.
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module 'mpx' has no attribute {name!r}")
