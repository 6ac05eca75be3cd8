"""One parameter's state in mpx.torch.AdamW, as it is kept and as a state dict has it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _arrays, _core
from . import _tensors
from ._shards import KINDS, MASTER, State


def is_fused(parameter: Tensor) -> bool:
    return parameter.dtype not in (torch.float64, torch.complex128)


def _weights(parameter: Tensor) -> Tensor:
    """This rank's elements, in the order of memory."""
    local = _tensors.local(parameter).detach()
    return _tensors.as_real(_tensors.in_order(local, _tensors.memory_order(local)))


def _has_master(parameter: Tensor) -> bool:
    return _weights(parameter).element_size() == 2


def _count(steps: Any) -> Tensor:
    return torch.tensor(float(steps), dtype=torch.float32, device="cpu")


def _views(moments: list[Tensor]) -> list[_core.View]:
    return [_arrays.view(moment, writable=True) for moment in moments]


def initial(parameter: Tensor, group: Mapping[str, Any], options: _core.AdamWOptions) -> State:
    weights, state = _weights(parameter), {"step": _count(0)}
    if _has_master(parameter):
        state[MASTER] = weights.float().contiguous().view(-1)
    for kind in range(1, 4 if group["amsgrad"] else 3):
        if is_fused(parameter):
            size = _core.moment_bytes(weights.numel(), kind, options)
            state[KINDS[kind]] = weights.new_zeros(size, dtype=torch.uint8)
        else:
            state[KINDS[kind]] = torch.zeros_like(_tensors.local(parameter))
    return state


def decode(state: State, parameter: Tensor, options: _core.AdamWOptions) -> State:
    """In fp32, with the parameter's shape and placement."""
    local, weights = _tensors.local(parameter), _weights(parameter)
    decoded = {"step": state["step"].clone()}
    moments = [state[name].cpu() for name in KINDS[1:] if name in state and is_fused(parameter)]
    for kind, name in enumerate(KINDS):
        if name not in state:
            continue
        values = state[name]
        if is_fused(parameter):
            if name != MASTER:
                values = torch.empty(weights.numel(), dtype=torch.float32, device="cpu")
                _core.decode_moment(
                    _views(moments), kind, options, _arrays.view(values, writable=True)
                )
            values = _tensors.shaped_as(values.view(weights.shape).to(local.device), local)
        decoded[name] = _tensors.placed_like(values, parameter)
    return decoded


def encode(saved: Mapping[str, Any], parameter: Tensor, options: _core.AdamWOptions) -> State:
    """The reverse, into copies."""
    for name in ("step", *KINDS[1:3]):
        if name not in saved:
            raise TypeError(f"it has no '{name}', so this is not AdamW's state")
    local, state = _tensors.local(parameter), {"step": _count(saved["step"])}
    if _has_master(parameter):
        saved = {MASTER: parameter, **saved}
    count = _weights(parameter).numel()
    moments = [
        torch.zeros(_core.moment_bytes(count, kind, options), dtype=torch.uint8, device="cpu")
        for kind in range(1, (4 if KINDS[3] in saved else 3) if is_fused(parameter) else 0)
    ]
    for kind, name in reversed(list(enumerate(KINDS))):  # The second moment before the first.
        if name not in saved or (name == MASTER and not _has_master(parameter)):
            continue
        given = _tensors.local_like(saved[name].detach(), parameter)
        if not is_fused(parameter):
            state[name] = given.to(local, copy=True)
            continue
        ordered = _tensors.as_real(_tensors.in_order(given, _tensors.memory_order(local)))
        device = local.device if name == MASTER else "cpu"
        values = ordered.reshape(-1).to(device, torch.float32, copy=name == MASTER).contiguous()
        if name == MASTER:
            state[name] = values
            continue
        _core.encode_moment(_arrays.view(values, writable=False), kind, options, _views(moments))
    return state | {
        name: stored.to(local.device) for name, stored in zip(KINDS[1:], moments, strict=False)
    }
