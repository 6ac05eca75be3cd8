"""Whole optimizer steps: from each rank's scaled bf16 gradients to new weights on all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from timing import Contender
from torch import Tensor

import mpx

LOSS_SCALE = 1024.0
MakeOptimizer = Callable[[list[Tensor]], Any]


def with_mpx(comm: mpx.Communicator, weights: Tensor, gradients: Tensor, tensors: int) -> Contender:
    parameters = [torch.nn.Parameter(piece) for piece in weights.clone().chunk(tensors)]
    for parameter, gradient in zip(parameters, gradients.clone().chunk(tensors), strict=True):
        parameter.grad = gradient
    optimizer = mpx.torch.ShardedAdamW(parameters, comm, max_grad_norm=1.0)
    scaler = mpx.torch.GradScaler(comm, LOSS_SCALE)

    def run() -> None:
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.last_step is not None and optimizer.last_step.applied

    return Contender(
        "mpx ShardedAdamW, fp8 state", run, held_bytes=lambda: optimizer.memory().total
    )


def _bytes_in(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):
        return sum(_bytes_in(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return value.nbytes if isinstance(value, Tensor) else 0


def with_pytorch(
    name: str, make: MakeOptimizer, weights: Tensor, gradients: Tensor, tensors: int
) -> Contender:
    """One flat Gloo allreduce, then fp32 masters, all in preallocated memory."""
    narrow, bucket = weights.clone(), gradients.clone()
    master, wide = weights.float(), gradients.float()
    parameters: list[Tensor] = [torch.nn.Parameter(piece) for piece in master.chunk(tensors)]
    for parameter, gradient in zip(parameters, wide.chunk(tensors), strict=True):
        parameter.grad = gradient
    optimizer = make(parameters)
    # The scale includes the division by the number of ranks.
    scaler = torch.amp.GradScaler("cpu", LOSS_SCALE * dist.get_world_size())
    scaler.scale(torch.zeros(()))

    def run() -> None:
        dist.all_reduce(bucket)
        wide.copy_(bucket)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        narrow.copy_(master)

    def held_bytes() -> int:
        local: Any = getattr(optimizer, "optim", optimizer)
        states = local.state.values()
        return (
            master.nbytes
            + wide.nbytes
            + sum(_bytes_in(v) for state in states for v in state.values())
        )

    return Contender(name, run, functools.partial(bucket.copy_, gradients), held_bytes)


def _zero(parameters: list[Tensor]) -> Any:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, fused=True)


def _bitsandbytes(parameters: list[Tensor]) -> Any:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters)


def _torchao(parameters: list[Tensor]) -> Any:
    from torchao.optim import AdamW8bit

    return AdamW8bit(parameters)


PEERS: dict[str, MakeOptimizer] = {
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "ZeroRedundancyOptimizer": _zero,
    "bitsandbytes AdamW8bit": _bitsandbytes,
    "torchao AdamW8bit": _torchao,
}
