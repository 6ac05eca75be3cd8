"""A step's gradients as files for `mpx-bench replay`."""

import os
import warnings
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from .._communicator import Communicator
from . import _tensors


def _name(rank: int) -> str:
    return f"rank{rank:05}.safetensors"


def dump_gradients(
    model: torch.nn.Module, comm: Communicator, directory: str | os.PathLike[str]
) -> Path:
    """Writes this rank's gradients to `directory` for `mpx-bench replay`, and returns the file.

    All ranks call it after backward(). DDP replaces the gradients with their mean, so with DDP run
    the forward and backward pass under no_sync().
    """
    from safetensors.torch import save_file

    path = Path(directory) / _name(comm.rank)
    with _tensors.on_all_ranks(comm, "dump_gradients"):
        if (stale := path.with_name(_name(comm.size))).exists():
            raise ValueError(f"{stale} is from a run on more ranks; choose another directory")
        bare = model.module if isinstance(model, DistributedDataParallel) else model
        trained = {name: p for name, p in bare.named_parameters() if p.requires_grad}
        found = {name: _tensors.gradient_of(parameter) for name, parameter in trained.items()}
        if all(gradient is None for gradient in found.values()):
            raise ValueError(
                "the model has no gradient; call it between backward() and zero_grad()"
            )
        # The files must list the same tensors, so what this rank did not use is zero.
        gradients = {
            name: torch.zeros_like(trained[name]) if gradient is None else gradient.to_dense()
            for name, gradient in found.items()
        }
        copies = {
            name: gradient.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, gradient in gradients.items()
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(copies, path)
    if _tensors.first_unlike(comm, list(copies.values())) is None and comm.size > 1:
        warnings.warn(
            "dump_gradients: all ranks have the same gradients, so a replay says little. Under "
            "DDP, run the forward and backward pass inside no_sync()",
            stacklevel=2,
        )
    return path
