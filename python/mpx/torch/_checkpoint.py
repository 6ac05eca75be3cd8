"""What a PyTorch trainer adds to the library's checkpoints."""

import io
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error
from . import _tensors
from ._shards import Shards
from ._weights import ModelTensors

# A later version takes the name "torch <version>", which can be refused before anything is loaded.
_RECORD = "torch"
_VERSION = 1
_MOST_TRIES = 100


def _feedback_name(comm: Communicator, shards: Shards) -> str:
    """Residuals suit one layout of hosts and one order of parameters, which their name states."""
    hosts = [comm.host(rank) for rank in range(comm.size)]
    firsts = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
    layout = " ".join(
        [
            comm.algorithm,
            *(str(firsts[host]) for host in hosts),
            *(slot.key for slot in shards.slots),
        ]
    )
    return f"feedback {zlib.crc32(layout.encode()):08x}"


def _plain(value: Any) -> Any:
    """Schedules written with numpy leave its scalars, which a safe load does not take."""
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    numpy = sys.modules.get("numpy")
    return value.item() if numpy is not None and isinstance(value, numpy.generic) else value


def _encode(record: dict[str, Any]) -> bytearray:
    stream = io.BytesIO()
    torch.save(_plain(record), stream)
    try:
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "`extra` and the parameter groups may hold only tensors, numbers, strings and "
            "containers of them, such as state dicts"
        ) from error
    return bytearray(stream.getvalue())


def _shared(tensors: dict[str, torch.Tensor]) -> list[_core.NamedBuffer]:
    return [_core.shared_buffer(k, _arrays.view(v, writable=True)) for k, v in tensors.items()]


def save(
    directory: str,
    comm: Communicator,
    shards: Shards,
    scaler: _core.LossScaler | None,
    record: dict[str, Any],
    model: torch.nn.Module | None,
) -> None:
    """Collective. The record is rank 0's."""
    with _tensors.on_all_ranks(comm, "save_checkpoint"):
        encoded = _encode({"version": _VERSION, **record}) if comm.rank == 0 else bytearray(1)
        untrained = None if model is None else ModelTensors(model, shards)
    length = torch.tensor([len(encoded)], dtype=torch.int64, device="cpu")
    comm.broadcast(length.view(torch.uint8))
    with _tensors.on_all_ranks(comm, "save_checkpoint"):
        encoded = encoded if comm.rank == 0 else bytearray(int(length))
        data = torch.frombuffer(encoded, dtype=torch.uint8)
    comm.broadcast(data)
    tensors = {_RECORD: data} | ({} if untrained is None else untrained.to_save(comm))
    buffers = _shared(tensors)
    if shards.feedback is not None:
        buffers.append(_core.feedback_buffer(_feedback_name(comm, shards), shards.feedback))
    _core.save_checkpoint(directory, shards.core, scaler, buffers)


class Saved:
    """A checkpoint whose manifest has been read."""

    def __init__(self, directory: str, comm: Communicator) -> None:
        """Collective."""
        contents = _core.inspect_checkpoint(directory, comm._core)
        if contents is None:
            raise Error(f"load_checkpoint: {directory} has no checkpoint", "file")
        self._directory, self._comm = directory, comm
        self.parameters = set(contents[0])
        self._counts = dict(contents[1])
        self.id = contents[2]
        if any(name.startswith(f"{_RECORD} ") for name in self._counts):
            raise Error(f"load_checkpoint: a newer mpx wrote {directory}", "format")
        if not self._counts.get(_RECORD):
            raise Error(f"load_checkpoint: mpx.torch did not write {directory}", "format")

    def load(
        self, shards: Shards, scaler: _core.LossScaler | None, model: torch.nn.Module | None
    ) -> dict[str, Any]:
        """Collective. Returns the record."""
        with _tensors.on_all_ranks(self._comm, "load_checkpoint"):
            encoded = bytearray(self._counts[_RECORD])
            tensors = {_RECORD: torch.frombuffer(encoded, dtype=torch.uint8)}
            if model is not None:
                untrained = ModelTensors(model, shards)
                tensors |= untrained.to_load(self._counts)
            buffers = _shared(tensors)
        name = _feedback_name(self._comm, shards)
        if shards.feedback is not None and name in self._counts:
            buffers.append(_core.feedback_buffer(name, shards.feedback))
        _core.load_checkpoint(self._directory, shards.core, scaler, buffers)
        with _tensors.on_all_ranks(self._comm, "load_checkpoint"):
            if model is not None:
                untrained.loaded()
            stream = io.BytesIO(encoded)
            record: dict[str, Any] = torch.load(stream, map_location="cpu", weights_only=True)
        self._comm.barrier()  # Where a rank that could not decode it tells the others.
        return record


def load_latest(
    directory: str,
    comm: Communicator,
    ranks: Communicator,
    load: Callable[[Saved], dict[str, Any]],
) -> dict[str, Any]:
    """Collective over `ranks`, which may be wider than `comm`.

    If another job saves there after the manifest was read, the buffers may not fit the new one.
    """
    saved = Saved(directory, comm)
    for _ in range(_MOST_TRIES):
        try:
            return load(saved)
        except Error as error:
            if error.code != "mismatch" or "buffer '" not in str(error):
                raise
            before, saved = saved, Saved(directory, comm)
            if not _tensors.on_any_rank(ranks, [saved.id != before.id])[0]:
                raise
    return load(saved)
