"""A model's state dict in a checkpoint. The library has the trained weights, and this the rest."""

import json
import os
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .. import _arrays, _core
from .._communicator import Communicator
from ._shards import Shards, plain_name

_INDEX = "mpx model"
_PREFIX = "model/"
_PAIRING = "pairing "
# As safetensors names them.
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def load_weights(directory: str | os.PathLike[str], *, masters: bool = False) -> dict[str, Tensor]:
    """Reads a checkpoint's weights into CPU tensors, for a model's load_state_dict().

    It is not collective. If the checkpoint was saved with `model`, the result is the whole state
    dict. With `masters`, trained weights are returned in fp32.
    """
    reader = _core.CheckpointReader(os.fspath(directory), masters)
    weights = {}
    for index, (name, type_name, shape) in enumerate(reader.weights()):
        weights[name] = torch.empty(shape, dtype=_DTYPES[type_name], device="cpu")
        reader.read(index, _arrays.view(_bytes_of(weights[name]), writable=True))
    return weights


def _bytes_of(tensor: Tensor) -> Tensor:
    """A view if it is contiguous, and otherwise a copy."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element may have any stride.


class ModelTensors:
    """The state dict's tensors that the optimizer does not train, each once."""

    def __init__(self, model: torch.nn.Module, shards: Shards) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}")
        while isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        pairs = []
        self._entries: dict[str, dict[str, Any]] = {}
        self._tensors: dict[str, Tensor] = {}  # By the buffer's name.
        buffer_names: dict[int, str] = {}
        for wrapped, tensor in model.state_dict(keep_vars=True).items():
            name = plain_name(wrapped)
            if not isinstance(tensor, Tensor) or tensor.dtype not in _TYPE_NAMES:
                kind = getattr(tensor, "dtype", type(tensor).__name__)
                raise TypeError(f"the model's '{name}' is of {kind}, which safetensors lacks")
            layout = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
            if id(tensor) in shards.index:
                slot = shards.slots[shards.index[id(tensor)]]
                pairs.append((name, plain_name(slot.name)))
                key = slot.key
                self._entries[name] = {"parameter": key, **(layout if tensor.is_complex() else {})}
                continue
            described = f"{_PREFIX}{name} {layout['dtype']} {layout['shape']}"
            buffer = buffer_names.setdefault(id(tensor), described)
            self._entries[name], self._tensors[buffer] = {"buffer": buffer, **layout}, tensor
        self._bytes = {name: _bytes_of(tensor) for name, tensor in self._tensors.items()}
        # The library matches parameters by the optimizer's names, which may be mere positions.
        self._pairing = f"{_PAIRING}{zlib.crc32(json.dumps(sorted(pairs)).encode()):08x}"

    def to_save(self, comm: Communicator) -> dict[str, Tensor]:
        """Collective. Buffers, such as running means, are rank 0's."""
        own = {
            name: data.to("cpu", copy=True)
            for name, data in self._bytes.items()
            if not isinstance(self._tensors[name], torch.nn.Parameter)
        }
        comm.broadcast(list(own.values()))
        index = bytearray(json.dumps({"version": 1, "tensors": self._entries}).encode())
        own[self._pairing] = torch.empty(0, dtype=torch.uint8, device="cpu")
        return self._bytes | own | {_INDEX: torch.frombuffer(index, dtype=torch.uint8)}

    def to_load(self, stored: Collection[str]) -> dict[str, Tensor]:
        """Call loaded() once these have been filled."""
        theirs = {name.removeprefix(_PREFIX) for name in stored if name.startswith(_PREFIX)}
        ours = {name.removeprefix(_PREFIX) for name in self._bytes}
        if ours and _INDEX not in stored:
            raise ValueError(f"the checkpoint was saved without `model`, so it lacks {min(ours)}")
        if theirs != ours:
            raise ValueError(
                f"only the model has {sorted(ours - theirs)[:3]}, and only the checkpoint has "
                f"{sorted(theirs - ours)[:3]}"
            )
        if _INDEX in stored and self._pairing not in stored:
            raise ValueError(
                "the model's trained tensors are not those that were saved, or the optimizer has "
                "them in another order; give it named_parameters() to match them by name"
            )
        return self._bytes

    @torch.no_grad()
    def loaded(self) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(self._bytes[name].view(tensor.dtype).view(tensor.shape))
