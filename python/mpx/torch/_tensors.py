"""How parameters and gradients lie in memory, and whether the ranks' are alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .._communicator import Communicator

FRAMEWORK_GRADIENTS = ("main_grad", "decoupled_grad")
Order = tuple[int, ...] | None


@contextmanager
def on_all_ranks(comm: Communicator, what: str) -> Iterator[None]:
    """For local work before a collective. If it fails, the other ranks' call does too."""
    try:
        yield
    except Exception as error:
        comm._refuse_for(what, error)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Where a framework keeps it, or else `.grad`."""
    for name in FRAMEWORK_GRADIENTS:
        gradient: Tensor | None = getattr(parameter, name, None)
        if gradient is not None:
            return gradient
    return parameter.grad


def check_dense(gradient: Tensor) -> None:
    if gradient.layout != torch.strided:
        raise TypeError(
            "its gradient is sparse, which mpx does not take; pass sparse=False to the layer"
        )


def align(parameter: Tensor) -> None:
    """Weights mapped from a file may start at any byte, as those of from_pretrained() do."""
    if parameter.data_ptr() % parameter.element_size():
        parameter.data = parameter.data.clone()


def memory_order(tensor: Tensor) -> Order:
    """The axes from the slowest to the fastest, as for channels_last. None if it is contiguous."""
    if tensor.is_contiguous():
        return None
    return tuple(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))


def in_order(tensor: Tensor, order: Order) -> Tensor:
    return tensor if order is None else tensor.detach().permute(order)


def checksum(tensor: Tensor | None) -> int:
    """Each place has its own weight, since the ranks' embeddings may differ only in their rows."""
    if tensor is None or tensor.numel() == 0:
        return 0
    bits = torch.uint8 if tensor.element_size() == 1 else torch.int16
    flat = in_order(tensor.detach(), memory_order(tensor)).reshape(-1).view(bits)
    pieces = flat.split(1 << 16)
    weights = torch.arange(1, len(pieces[0]) + 1, dtype=torch.int32, device=flat.device)
    weights *= weights * 0x9E3779B + 1
    weights |= 1
    total = flat.new_zeros((), dtype=torch.int64)
    for piece in pieces:
        total = total * 1_000_003 + (piece * weights[: len(piece)]).sum()
    return int(total)


def first_unlike(comm: Communicator, tensors: Sequence[Tensor | None]) -> int | None:
    """Collective. The index of the first tensor whose checksum differs between the ranks."""
    own = torch.tensor([checksum(tensor) for tensor in tensors], dtype=torch.int64, device="cpu")
    every = own.new_empty((comm.size, len(tensors)))
    comm.allgather(own.view(torch.uint8), every.view(torch.uint8))
    unlike = (every != own).any(dim=0).nonzero()
    return int(unlike[0]) if len(unlike) else None


def on_any_rank(comm: Communicator, flags: Sequence[bool]) -> list[bool]:
    """Collective."""
    shared = torch.frombuffer(bytearray(flags), dtype=torch.uint8)
    comm.allreduce(shared, op="max")
    return [bool(flag) for flag in shared.tolist()]
