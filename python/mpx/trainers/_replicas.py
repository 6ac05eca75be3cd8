"""What DDP would have done for a model, besides reducing its gradients."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..torch import ShardedAdamW


def start_alike(model: torch.nn.Module) -> None:
    """Collective. Copies rank 0's parameters and buffers to all ranks."""
    if dist.is_initialized():
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            dist.broadcast(tensor.data, 0)


def check_sharded(optimizer: Any, owner: object, processes: int) -> ShardedAdamW:
    """`processes` is the number among which the trainer splits the data and picks one to save."""
    if not isinstance(optimizer, ShardedAdamW):
        raise TypeError(
            f"{type(owner).__name__} leaves the gradients to mpx.torch.ShardedAdamW, and nothing "
            f"would reduce those of this {type(optimizer).__name__}"
        )
    if optimizer.comm.size != processes:
        raise ValueError(
            f"{type(owner).__name__} has a world size of {processes}, but its ShardedAdamW has "
            f"{optimizer.comm.size}. Make the optimizer on mpx.init(). On CPUs, also give "
            "Accelerate cpu=True, TrainingArguments use_cpu=True, or Lightning devices=N"
        )
    return optimizer


@contextlib.contextmanager
def no_sync(optimizers: Iterable[ShardedAdamW]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(optimizer.no_sync())
        yield
