"""mpx as a backend of torch.distributed, which finds register() through an entry point."""

from typing import Any

import torch.distributed as dist

from .._versions import BACKEND, require
from .options import BackendOptions

__all__ = ["BackendOptions", "register"]


def register() -> None:
    dist.Backend.register_backend("mpx", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(given: Any, options: Any) -> Any:
    require(BACKEND, 'the backend "mpx"')
    from .backend import create

    return create(given, options)
