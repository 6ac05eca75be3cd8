"""AdamW with quantized state, for gradients that DDP or FSDP2 has already reduced."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as stock_update
from torch.optim.optimizer import ParamsT

from .. import _arrays, _core
from .._errors import Error
from . import _moments, _tensors
from ._shards import KINDS, MASTER, State

_NO_ARRAY = (0, 0, 0)


@dataclass(frozen=True)
class _Loaded:
    """PyTorch would cast a bare tensor to its parameter's dtype."""

    state: State


class AdamW(torch.optim.AdamW):
    """A replacement for torch.optim.AdamW with quantized moments and a fused update.

    Use it on one device, or with DDP or FSDP2, which reduce the gradients. It runs no collectives
    of its own, and replicas stay bit-identical. For a DTensor, each rank keeps its own shard's
    state.

    `state` is the format of the moments: `adaptive8`, `fp32`, `bf16`, `fp16`, `fp8`, `hif8` or
    `mxfp8`. A parameter group may set its own `"state"`. `optimizer.state` holds them as raw bytes.

    bf16 and fp16 parameters get an fp32 master copy. fp64 parameters use PyTorch's own update and
    state. `foreach` and `fused` are ignored, and `capturable` and `differentiable` must be False.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state: str = "adaptive8",
    ) -> None:
        if capturable or differentiable:
            raise ValueError(
                "mpx.torch.AdamW is neither capturable nor differentiable. For a CUDA graph, use "
                "mpx.torch.ShardedAdamW with capturable=True"
            )
        self._format = state
        self._kept_as: dict[Tensor, str] = {}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, which may set its own `"state"` format."""
        self._options_of({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check_formats()
        with torch.no_grad():
            numbered = enumerate(p for group in self.param_groups for p in group["params"])
            # Everything is checked before anything is written.
            updates = [self._plan(group, numbered) for group in self.param_groups]
            for update in updates:
                update.run()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in torch.optim.AdamW's format, with the moments in fp32.

        It is not collective. A DTensor's state consists of DTensors with the same placement.
        """
        self._check_formats()
        with self.register_state_dict_post_hook(AdamW._decode, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict of this class, with any `state` format, or of torch.optim.AdamW."""
        with self.register_load_state_dict_pre_hook(AdamW._encode):  # type: ignore[arg-type]
            super().load_state_dict(state_dict)
        self._kept_as = {p: self._format_of(g) for g in self.param_groups for p in g["params"]}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format": self._format, "_kept_as": self._kept_as}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for parameter, kept in state["state"].items():
            if isinstance(kept, _Loaded):
                state["state"][parameter] = kept.state
        super().__setstate__(state)

    def _options_of(self, group: dict[str, Any]) -> _core.AdamWOptions:
        return _core.group_options(*_tensors.hyperparameters(group), self._format_of(group))

    def _format_of(self, group: dict[str, Any]) -> str:
        return str(group.get("state") or self._format)

    def _check_formats(self) -> None:
        """Two formats may have the same size, so the bytes would not tell."""
        for group in self.param_groups:
            now = self._format_of(group)
            for parameter in group["params"]:
                kept = self._kept_as.get(parameter, now) if self.state.get(parameter) else now
                if kept != now:
                    raise Error(
                        f"AdamW: a group's state is '{now}', but its moments are kept as '{kept}'; "
                        "to change it, load state_dict() into a new optimizer"
                    )
                self._kept_as[parameter] = now

    def _plan(self, group: dict[str, Any], numbered: Iterator[tuple[int, Tensor]]) -> "_Update":
        update = _Update(group, self._options_of(group))
        for _, (number, parameter) in zip(group["params"], numbered, strict=False):
            if parameter.grad is None:
                continue
            try:
                gradient = _tensors.local_like(parameter.grad, parameter)
                if not self.state[parameter]:
                    self.state[parameter] = _moments.initial(parameter, group, update.options)
                update.add(_tensors.local(parameter), gradient, self.state[parameter], number)
            except (TypeError, KeyError) as error:
                raise Error(f"AdamW.step: parameter {number}: {error}") from error
        return update

    def _each_state(self, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor, Any]]:
        """For each parameter that has state there: its key, itself, and its group's options."""
        for theirs, ours in zip(state_dict["param_groups"], self.param_groups, strict=True):
            options = self._options_of({**ours, **theirs, "state": ours.get("state")})
            for key, parameter in zip(theirs["params"], ours["params"], strict=True):
                if state_dict["state"].get(key):
                    yield key, parameter, options

    def _decode(self, state_dict: dict[str, Any]) -> None:
        states = state_dict["state"]
        for key, parameter, options in self._each_state(state_dict):
            states[key] = _moments.decode(self.state[parameter], parameter, options)

    def _encode(self, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        groups = state_dict["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            return None  # PyTorch says what is wrong.
        states = dict(state_dict["state"])
        for key, parameter, options in self._each_state(state_dict):
            try:
                states[key] = _Loaded(_moments.encode(states[key], parameter, options))
            except (Error, TypeError) as error:
                raise Error(f"load_state_dict: parameter {key!r}: {error}", "format") from error
        # How the state is stored and updated is this optimizer's own matter.
        own = ("state", "foreach", "fused", "capturable", "differentiable")
        groups = [
            {key: theirs[key] for key in theirs if key not in own}
            | {key: ours[key] for key in own if key in ours}
            for theirs, ours in zip(groups, self.param_groups, strict=True)
        ]
        return {**state_dict, "state": states, "param_groups": groups}


class _Update:
    """One group's step."""

    def __init__(self, group: dict[str, Any], options: _core.AdamWOptions) -> None:
        self._group, self.options = group, options
        self._moments = KINDS[1 : 4 if group["amsgrad"] else 3]
        self._fused: dict[torch.device, list[Any]] = defaultdict(list)
        self._stock: list[tuple[Tensor, ...]] = []
        self._steps: list[Tensor] = []
        self._written: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._held: list[Tensor] = []

    def add(self, local: Tensor, gradient: Tensor, state: State, seed: int) -> None:
        _tensors.check_dense(gradient)
        moments = [state[name] for name in self._moments]
        if not _moments.is_fused(local):
            self._stock.append((local, gradient, *moments[:2], moments[-1], state["step"]))
            return
        # The state is in the order of the parameter's memory.
        order = _tensors.memory_order(local)
        weights = _tensors.as_real(_tensors.in_order(local, order))
        if not weights.is_contiguous():
            self._copies.append((weights, weights := weights.contiguous()))
        gradient = _tensors.as_real(_tensors.in_order(gradient, order)).contiguous()
        if weights.element_size() == 2 and MASTER not in state:
            raise TypeError("its dtype has changed; load state_dict() into a new optimizer")
        arrays = [weights, gradient, state.get(MASTER), *moments]
        described = [_NO_ARRAY if each is None else _array(each, local.device) for each in arrays]
        self._fused[local.device].append((described, int(state["step"]) + 1, seed))
        self._steps.append(state["step"])
        self._written.append(local)
        self._held.append(gradient)

    def run(self) -> None:
        for device, tensors in self._fused.items():
            on_gpu = device.type == "cuda"
            stream = _arrays.torch_stream(device) if on_gpu else 0
            _core.adamw_update(tensors, on_gpu, self.options, stream)
        for weights, copy in self._copies:
            weights.copy_(copy)
        if self._steps:
            torch._foreach_add_(self._steps, 1)
            torch.autograd.graph.increment_version(self._written)
        if self._stock:
            names = ("lr", "beta1", "beta2", "eps", "weight_decay", "amsgrad", "maximize")
            options: Any = dict(zip(names, _tensors.hyperparameters(self._group), strict=True))
            lists: Any = map(list, zip(*self._stock, strict=True))
            stock_update(*lists, **options)


def _array(tensor: Tensor, device: torch.device) -> tuple[int, int, int]:
    if tensor.device != device:
        raise TypeError(f"it is on {device}, but its gradient or its state is on {tensor.device}")
    if not _tensors.is_plain(tensor):
        raise TypeError(
            f"mpx trains plain tensors of fp32, bf16 or fp16 on the host or a GPU, not a "
            f"{type(tensor).__name__} of {tensor.dtype} on {device}"
        )
    return _tensors.address_of(tensor)
