"""The state dicts of torch.optim.AdamW."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import Error
from . import _tensors
from ._shards import KINDS, State, state_dtype

Groups = list[dict[str, Any]]


def _numbered(saved: Groups, groups: Groups) -> dict[Any, Tensor]:
    if [len(group["params"]) for group in saved] != [len(group["params"]) for group in groups]:
        raise Error("load_state_dict: the parameter groups differ in number or in size", "mismatch")
    return {
        number: parameter
        for theirs, ours in zip(saved, groups, strict=True)
        for number, parameter in zip(theirs["params"], ours["params"], strict=True)
    }


def pack_groups(groups: Groups) -> Groups:
    """With numbers in place of the parameters."""
    numbers: dict[int, int] = {}
    return [
        {**group, "params": [numbers.setdefault(id(p), len(numbers)) for p in group["params"]]}
        for group in groups
    ]


def pack(groups: Groups, states: Mapping[int, State]) -> dict[str, Any]:
    """From the parameters' ids to their numbers in a state dict."""
    packed = pack_groups(groups)
    numbered = _numbered(packed, groups).items()
    state = {number: dict(states[id(p)]) for number, p in numbered if states.get(id(p))}
    return {"state": state, "param_groups": packed}


def for_distributed_checkpoint() -> bool:
    """Whether torch.distributed.checkpoint is asking, which it does on all ranks.

    It loads only the entries that state_dict() lists. To fill those of its own optimizers it takes
    a step, and it has no other way to tell an optimizer what it is about to do.
    """
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(name.startswith("torch.distributed.checkpoint.") for name in modules)


def unpack(state_dict: Mapping[str, Any], groups: Groups) -> dict[int, State]:
    """The reverse, into checked copies in fp32."""
    numbered = _numbered(state_dict["param_groups"], groups)
    states = {}
    for number, saved in state_dict["state"].items():
        if number not in numbered:
            raise Error(f"load_state_dict: no group has parameter {number!r}", "mismatch")
        if saved:
            states[id(numbered[number])] = _checked(saved, numbered[number], number)
    return states


def _checked(saved: Mapping[str, Any], parameter: Tensor, number: int) -> State:
    subject = f"load_state_dict: parameter {number}"
    for name in ("step", *KINDS[1:3]):
        if name not in saved:
            raise Error(f"{subject} has no '{name}', so this is not AdamW's state", "format")
    state = {"step": torch.tensor(int(saved["step"]), dtype=torch.float32, device="cpu")}
    for name in KINDS:
        if name not in saved:
            continue
        values = state[name] = saved[name].detach().to("cpu", state_dtype(parameter), copy=True)
        if values.shape != parameter.shape:
            shapes = f"{tuple(parameter.shape)}, but its {name} has {tuple(values.shape)}"
            raise Error(f"{subject} has the shape {shapes}", "mismatch")
        if name != KINDS[0] and not bool(values.isfinite().all()):
            raise Error(f"{subject} has inf or NaN in its {name}", "format")
        if name in KINDS[2:] and bool((_tensors.as_real(values) < 0).any()):
            raise Error(f"{subject} has a negative {name}", "format")
    return state


def versions(states: Mapping[int, State]) -> list[tuple[int, str, int, int]]:
    """Returns a fingerprint of the states that changes with any edit."""
    return [
        (key, name, id(value), value._version if _has_version(value) else 0)
        for key, state in states.items()
        for name, value in state.items()
    ]


def _has_version(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_inference()
