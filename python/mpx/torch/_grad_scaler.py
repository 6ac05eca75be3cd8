"""torch.amp.GradScaler, with a flag that all ranks share."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error
from .._launch import init, init_single
from . import _tensors


class GradScaler:
    """A replacement for torch.amp.GradScaler that skips a step on all ranks if any overflows.

    All ranks must construct it, and call the methods that change it. It takes PyTorch's arguments,
    ignores `device`, and adds these:

    - `comm` holds the ranks that skip together, by default all. It may also be passed first, in
      place of `device`.
    - `dynamic=False` keeps the scale fixed. Otherwise it stays between `min_scale` and `max_scale`.
    - `hysteresis` is the number of overflows since the last growth at which the scale starts to
      back off.
    - `max_consecutive_skips` raises Error after that many skipped steps in a row. 0 is no limit.

    If `comm` spans more ranks than a ShardedAdamW, as with pipeline parallelism, the optimizers
    count as parts of one model, and gradients are clipped by the norm over all of them.
    """

    def __init__(
        self,
        device: str | torch.device | Communicator = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        comm: Communicator | None = None,
        dynamic: bool = True,
        min_scale: float = 2.0**-127,
        max_scale: float = 2.0**127,
        hysteresis: int = 1,
        max_consecutive_skips: int = 0,
    ) -> None:
        self._enabled = enabled
        given = device if isinstance(device, Communicator) else comm
        self._comm_was_given = given is not None
        # One that is disabled, or was unpickled, connects once it needs the other ranks.
        self._alone = given is None and not enabled
        self._comm = init_single() if self._alone else given or init(device="cpu")
        with _tensors.on_all_ranks(self._comm, "GradScaler"):
            options = _core.scaler_options(
                "off" if not enabled else "dynamic" if dynamic else "static",
                init_scale,
                growth_factor,
                backoff_factor,
                growth_interval,
                min_scale,
                max_scale,
                hysteresis,
                max_consecutive_skips,
            )
        self._core = _core.LossScaler(self._comm._core, options)
        self._options = options
        self._found_inf: dict[int, bool] = {}  # By optimizer, once it is unscaled.
        self._stepped: set[int] = set()
        self._updated = False  # By a capturable optimizer's step, since the last update().
        self._scale: Tensor | None = None  # The library's own, where such an optimizer is.

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each in a list or tuple, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            if self._scale is None and outputs.is_cuda and torch.cuda.is_current_stream_capturing():
                self._place_scale(outputs.device)
            if self._scale is not None:
                return outputs * self._scale.to(outputs.device)
            return outputs * outputs.new_full((), self._core.scale, dtype=torch.float32)
        if not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the optimizer's gradients by the scale, unless any rank has overflowed."""
        if not self._enabled:
            return
        self._connect()
        with _tensors.on_all_ranks(self._comm, "GradScaler.unscale_"):
            if _unscales_itself(optimizer):
                raise TypeError(
                    "ShardedAdamW's gradients are not reduced yet, and it unscales them itself. "
                    "Remove unscale_(), and to clip, give it max_grad_norm"
                )
            self._check_not_updated()
            if id(optimizer) in self._found_inf:
                raise RuntimeError("it or step() has had this optimizer since the last update()")
            gradients = _gradients_of(optimizer)
            if any(gradient.dtype == torch.float16 for gradient in gradients):
                raise TypeError(
                    "unscaling fp16 gradients would flush small ones to zero. Keep the parameters "
                    "in fp32 under autocast, or use ShardedAdamW, which has fp32 masters"
                )
            wide = [gradient for gradient in gradients if gradient.dtype == torch.float64]
            gradients = [gradient for gradient in gradients if gradient.dtype != torch.float64]
            views = _arrays.views(gradients, "gradient", writable=True)
            if not all(gradient.isfinite().all() for gradient in wide):
                self._core.record(True)
        found_inf = self._core.unscale(views, _arrays.stream_of(gradients))
        self._found_inf[id(optimizer)] = found_inf
        for gradient in () if found_inf else wide:
            gradient.div_(self._core.scale)
        _arrays.mark_written(gradients)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients if needed, and steps the optimizer unless any rank overflowed."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if any(arg is not None for arg in (*args, kwargs.get("closure"))):
            raise Error("GradScaler.step: a closure cannot be used with a loss scale")
        if id(optimizer) in self._stepped:
            raise Error("GradScaler.step: it has had this optimizer since the last update()")
        self._check_not_updated()
        if _unscales_itself(optimizer):
            kwargs["scaler"] = self
        elif id(optimizer) not in self._found_inf:
            self.unscale_(optimizer)
        returned = None if self._found_inf.get(id(optimizer)) else optimizer.step(**kwargs)
        self._stepped.add(id(optimizer))
        return returned

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the step and adjusts the scale, or sets it to `new_scale`."""
        if not self._enabled:
            return
        self._found_inf.clear()
        self._stepped.clear()
        updated, self._updated = self._updated, False
        if new_scale is None:
            if not updated:
                self._core.update()
            return
        if updated:
            raise Error(
                "GradScaler.update: a capturable optimizer's step has moved the scale already; "
                "to set it, call update() and then load_state_dict()"
            )
        clean_steps = self._state()["_growth_tracker"]
        self._core.record(False)
        self._core.update()
        self._change(scale=float(new_scale), _growth_tracker=clean_steps)

    def is_enabled(self) -> bool:
        """Returns whether loss scaling is enabled."""
        return self._enabled

    def get_scale(self) -> float:
        """Returns the current loss scale."""
        return self._core.scale

    def get_growth_factor(self) -> float:
        """Returns the factor by which the scale grows."""
        return float(self._state()["growth_factor"])

    def set_growth_factor(self, new_factor: float) -> None:
        """Sets the factor by which the scale grows."""
        self._change(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        """Returns the factor that multiplies the scale after an overflow."""
        return float(self._state()["backoff_factor"])

    def set_backoff_factor(self, new_factor: float) -> None:
        """Sets the factor that multiplies the scale after an overflow."""
        self._change(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        """Returns the number of steps without an overflow after which the scale grows."""
        return int(self._state()["growth_interval"])

    def set_growth_interval(self, new_interval: int) -> None:
        """Sets the number of steps without an overflow after which the scale grows."""
        self._change(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, which PyTorch's GradScaler can load too. It is not collective."""
        return self._state() if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a state dict of this class or of PyTorch's GradScaler."""
        if self._enabled:
            self._load(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the state and the options, and all of the job's ranks."""
        if self._found_inf or self._stepped:
            raise Error("GradScaler: a step is under way; call update() before it is copied")
        return {"enabled": self._enabled, "state": self._core.save_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GradScaler.__init__(self, enabled=False)
        self._enabled = state["enabled"]
        self._core.load_state(state["state"])

    def _core_for(self, optimizers: Communicator) -> _core.LossScaler:
        self._connect()
        if not self._comm_was_given and optimizers.size != self._comm.size:
            raise Error(
                "GradScaler: the optimizer has only some of the job's ranks. Give the scaler "
                "the optimizer's comm, or one of all ranks if the groups are parts of one model"
            )
        return self._core

    def _connect(self) -> None:
        if self._alone:
            state = self._core.save_state()
            self._comm, self._alone = init(device="cpu"), False
            self._core = _core.LossScaler(self._comm._core, self._options)
            self._core.load_state(state)

    def _note_update(self, device: torch.device) -> None:
        self._updated = True
        if self._scale is None:
            self._place_scale(device)

    def _place_scale(self, device: torch.device) -> None:
        self._scale = torch.from_dlpack(self._core.scale_on(str(device))).view(())

    def _check_not_updated(self) -> None:
        if self._updated:
            raise Error(
                "GradScaler: a capturable optimizer's step has moved the scale already, so it must "
                "be the only optimizer of its scaler"
            )

    def _state(self) -> dict[str, Any]:
        return dict(json.loads(self._core.save_state()))

    def _load(self, state: Mapping[str, Any]) -> None:
        with _tensors.on_all_ranks(self._comm, "GradScaler"):
            text = json.dumps(dict(state))
        self._core.load_state(text)
        self._updated = False
        self._found_inf.clear()
        self._stepped.clear()

    def _change(self, **fields: float) -> None:
        """Loading ends the library's step, so one that is under way gets its flag back."""
        under_way = bool(self._found_inf or self._stepped) and not self._updated
        found_inf = under_way and self._core.found_inf()
        with _tensors.on_all_ranks(self._comm, "GradScaler"):
            text = json.dumps(self._state() | fields)
        self._core.load_state(text)
        if under_way:
            self._core.record(found_inf)


def _unscales_itself(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_takes_mpx_scaler", False))


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    gradients = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = _tensors.gradient_of(parameter)
            if gradient is not None:
                shard = _tensors.local(gradient)
                dense = _tensors.as_real(shard._values() if shard.is_sparse else shard)
                gradients[id(gradient)] = _tensors.in_order(dense, _tensors.memory_order(dense))
    return list(gradients.values())
