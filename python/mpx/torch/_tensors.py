"""How parameters and gradients lie in memory, and whether the ranks' are alike."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _arrays, _core
from .._communicator import Communicator

FRAMEWORK_GRADIENTS = ("main_grad", "decoupled_grad")
Order = tuple[int, ...] | None
DTYPE_NUMBERS = {
    dtype: _core.dtype_number(_arrays.dtype_name(dtype))
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
}


@contextmanager
def on_all_ranks(comm: Communicator, what: str) -> Iterator[None]:
    """For local work before a collective. If it fails, the other ranks' call does too."""
    try:
        yield
    except Exception as error:
        comm._refuse_for(what, error)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Returns a framework's `main_grad` or `decoupled_grad` if there is one, or else `.grad`."""
    for name in FRAMEWORK_GRADIENTS:
        gradient: Tensor | None = getattr(parameter, name, None)
        if gradient is not None:
            return gradient
    return parameter.grad


def is_plain(tensor: Tensor) -> bool:
    """Whether the library can take it by its address."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.dtype in DTYPE_NUMBERS
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def address_of(tensor: Tensor) -> tuple[int, int, int]:
    """Returns the address, the number of elements and the library's number for the dtype."""
    return tensor.data_ptr(), tensor.numel(), DTYPE_NUMBERS[tensor.dtype]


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


def as_real(tensor: Tensor) -> Tensor:
    """AdamW takes a complex number for two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def shaped_as(values: Tensor, like: Tensor) -> Tensor:
    """The reverse of in_order() and as_real()."""
    axes = memory_order(like)
    if like.is_complex():
        values = torch.view_as_complex(values)
    return values if axes is None else values.permute([axes.index(a) for a in range(like.dim())])


def dtensor_type() -> Any:
    """None unless the program uses it."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(tensor: Tensor) -> bool:
    return (dtensor := dtensor_type()) is not None and isinstance(tensor, dtensor)


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    shard: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return shard


def local_like(tensor: Any, parameter: Any) -> Tensor:
    """The elements of a gradient or of state that go with this rank's shard of the parameter."""
    if tensor.shape != parameter.shape:
        raise TypeError(f"its shape is {tuple(parameter.shape)}, not {tuple(tensor.shape)}")
    if not is_dtensor(parameter):
        return local(tensor.full_tensor() if is_dtensor(tensor) else tensor)
    mesh, placements = parameter.device_mesh, parameter.placements
    if not is_dtensor(tensor):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return local(distribute(tensor, mesh, placements, src_data_rank=None))
    # A gradient may still be a partial sum, as under tensor parallelism.
    same = tensor.placements == placements
    return local(tensor if same else tensor.redistribute(mesh, placements))


def placed_like(shard: Tensor, parameter: Any) -> Tensor:
    """The reverse of local()."""
    if not is_dtensor(parameter):
        return shard
    placed: Tensor = dtensor_type().from_local(
        shard,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    return placed


def hyperparameters(
    group: Mapping[str, Any],
) -> tuple[float, float, float, float, float, bool, bool]:
    """In the library's order."""
    return (
        float(group["lr"]),
        float(group["betas"][0]),
        float(group["betas"][1]),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group["amsgrad"]),
        bool(group["maximize"]),
    )


def first_unlike(comm: Communicator, tensors: Sequence[Tensor]) -> int | None:
    """Collective. The index of the first tensor that differs between the ranks."""
    difference = comm.compare([in_order(tensor, memory_order(tensor)) for tensor in tensors])
    return None if difference is None else difference.indices[0]


def on_any_rank(comm: Communicator, flags: Sequence[bool]) -> list[bool]:
    """Collective. Returns the OR of each flag over all ranks."""
    shared = torch.frombuffer(bytearray(flags), dtype=torch.uint8)
    comm.allreduce(shared, op="max")
    return [bool(flag) for flag in shared.tolist()]
