"""Rejects parameters that are already sharded, which broadcasting rank 0's would corrupt."""

import gc
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._communicator import Communicator
from .._errors import Error
from . import _tensors

_ADVICE = (
    "ShardedAdamW needs the whole of each parameter on every rank, and takes the place of FSDP. "
    "With FSDP, use torch.optim.AdamW or mpx.torch.AdamW"
)


def check_plain(name: str, parameter: Tensor) -> None:
    if _tensors.is_dtensor(parameter):
        raise TypeError(f"parameter '{name}' is a DTensor. {_ADVICE}")


def _local_shards() -> dict[int, tuple[int, ...]]:
    """By the address of its storage, which shard of a DTensor each local tensor is."""
    dtensor = _tensors.dtensor_type()
    if dtensor is None or not dist.is_initialized():
        return {}
    shards = {}
    # A local tensor does not know its DTensor.
    for tensor in (each for each in gc.get_objects() if type(each) is dtensor):
        local, places = tensor._local_tensor, tensor.device_mesh.get_coordinate()
        if type(local) in (Tensor, torch.nn.Parameter) and places is not None:
            cuts = zip(places, tensor.placements, strict=True)
            shards[local.untyped_storage().data_ptr()] = tuple(
                place for place, placement in cuts if not placement.is_replicate()
            )
    shards.pop(0, None)
    return shards


def check_replicas(comm: Communicator, parameters: Sequence[Tensor]) -> None:
    """Collective. Shards are fine if all of the ranks have the same, as in tensor parallelism."""
    if comm.size == 1:
        return
    with _tensors.on_all_ranks(comm, "ShardedAdamW"):
        shards = _local_shards()
        marks: list[int] = []
        flat: list[Tensor] = []
        for parameter in parameters:
            if getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param"):
                flat.append(parameter)
            elif places := shards.get(parameter.untyped_storage().data_ptr()):
                marks.extend(place + 1 for place in places)
        own = torch.tensor(marks, dtype=torch.int64, device="cpu")
    if _tensors.first_unlike(comm, [own, *flat]) is not None:
        raise Error(
            f"ShardedAdamW: the ranks' parameters are different shards of a model. {_ADVICE}"
        )
