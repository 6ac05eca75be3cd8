"""AdamW whose state is quantized and sharded over the ranks."""

import copy
import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error
from . import _checkpoint, _fsdp, _no_state, _state_dict, _tensors
from ._backward import BackwardWatch
from ._edits import GradientEdits, WeightEdits
from ._grad_scaler import GradScaler
from ._shards import AdamWMemory, Shards, Slot, State, initial_state


@dataclass(frozen=True)
class StepInfo:
    """It is the same on all ranks. The norm is of the unscaled mean gradients, before clipping."""

    applied: bool
    grad_norm: float


class ShardedAdamW(Optimizer):
    """torch.optim.AdamW that also takes the mean of the ranks' gradients, in place of DDP.

    Each rank keeps and updates one shard of the state, in the format `state`: `fp32`, `bf16`,
    `fp16`, `fp8`, `hif8` or `mxfp8`. A group may have a `"state"` of its own. `foreach` and `fused`
    are ignored. Every rank's parameters start as those of rank 0.

    `max_grad_norm` clips the mean gradients. `accum`, `wire` and `error_feedback` are as in an
    allreduce. With `overlap`, buckets of `bucket_cap_mb` are reduced during the backward pass.

    Until step(), each rank has only its own gradients, so clipping or unscaling them would be
    wrong, and a step refuses gradients that were edited. `allow_grad_edits` turns that check off.

    All ranks construct it, and call its methods, except for state_dict() and memory().
    """

    # PyTorch's GradScaler then calls step() on every rank, where it can be refused.
    _step_supports_amp_scaling = True
    _takes_mpx_scaler = True

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state: str = "fp8",
        block_size: int = 128,
        seed: int = 0,
        max_grad_norm: float | None = None,
        norm_type: float = 2.0,
        accum: Any = "fp32",
        wire: str = "exact",
        error_feedback: bool = False,
        overlap: bool = False,
        bucket_cap_mb: float = 25,
        allow_grad_edits: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError("ShardedAdamW's second argument is the communicator, from mpx.init()")
        self._comm = comm
        self.max_grad_norm = max_grad_norm
        self.norm_type = norm_type
        self.last_step: StepInfo | None = None
        self._formats = (_arrays.dtype_name(accum), wire, state, block_size, seed)
        self._error_feedback = error_feedback
        self._bucket_bytes = max(int(bucket_cap_mb * 2**20), 1) if overlap else None
        self._gradient_edits = None if allow_grad_edits else GradientEdits()
        self._weight_edits = WeightEdits()
        # By the parameter's id: what was loaded but is not in the shards, and what was gathered.
        self._incoming: dict[int, State] | None = None
        self._consolidated: dict[int, State] | None = {}
        self._consolidated_elsewhere = False
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
        }
        with _tensors.on_all_ranks(comm, "ShardedAdamW"):
            super().__init__(params, defaults)
            slots = [slot for slot in self._slots() if slot.parameter.requires_grad]
            options = self._options()
        self.state = self._no_state = _no_state.NoState(weakref.proxy(self))  # type: ignore[assignment]
        self._adopt(Shards(comm, slots, options, error_feedback))
        self._broadcast_frozen()

    @property
    def comm(self) -> Communicator:
        return self._comm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._gradient_edits is not None:
            self._gradient_edits.watch(self.param_groups[-1]["params"])

    def step(
        self, closure: Callable[[], Any] | None = None, *, scaler: GradScaler | None = None
    ) -> Any:
        """Reduces, checks, clips, updates and gathers. `last_step` says how it went.

        Inf or NaN on any rank skips it on all. GradScaler.step() passes `scaler`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        watch = self._watch
        watch.scaler = core_scaler = self._core_of(scaler)
        try:
            sent = self._check_gradients(watch.send_rest())
            if self._synchronize("step") or not sent:
                self._shards.core.discard()
                sent = False
            shards = self._shards
            with _tensors.on_all_ranks(self.comm, "ShardedAdamW.step"):
                shards.core.set_options(self._options())
                views = None if sent else shards.set_gradients(range(len(shards.slots)))
            # If the step fails half way, what was gathered no longer goes with the weights.
            gathered = self._consolidated, self._consolidated_elsewhere
            self._forget_consolidated()
            changed = True
            try:
                self.last_step = StepInfo(*shards.core.step(core_scaler, shards.stream()))
                changed = self.last_step.applied
            except Error as error:
                changed = error.code not in ("invalid_argument", "mismatch")
                raise
            finally:
                if not changed:
                    self._consolidated, self._consolidated_elsewhere = gathered
            del views
        finally:
            self._shards.core.discard()
            self._watch.scaler = core_scaler
            self._watch.reset()
            if self._gradient_edits is not None:
                self._gradient_edits.forget()
        if self.last_step.applied:
            self._mark_written()
        elif scaler is None:
            warnings.warn(
                "ShardedAdamW skipped a step whose gradients had inf or NaN", stacklevel=3
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It clears `decoupled_grad` too, and zeroes `main_grad`, a framework's buffer."""
        super().zero_grad(set_to_none)
        for parameter in self._shards.parameters:
            for name in _tensors.FRAMEWORK_GRADIENTS:
                if (gradient := getattr(parameter, name, None)) is None:
                    continue
                if set_to_none and name != "main_grad":
                    setattr(parameter, name, None)
                else:
                    gradient.zero_()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """With `overlap`, for a step's backward passes but the last. It only saves traffic."""
        before, self._watch.sending = self._watch.sending, False
        try:
            yield
        finally:
            self._watch.sending = before

    def reload_weights(self) -> None:
        """Every rank's parameters become those of rank 0."""
        self._watch.abandon()
        self._synchronize("reload_weights", compare_weights=False)
        self._shards.core.reload_weights()
        self._mark_written()
        self._broadcast_frozen()

    def memory(self) -> AdamWMemory:
        return AdamWMemory(*self._shards.core.memory())

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gathers the state in fp32, for state_dict() on rank `to`, or else on every rank."""
        if to is not None and not 0 <= to < self.comm.size:
            self.comm.refuse(f"ShardedAdamW.consolidate_state_dict: there is no rank {to}")
        self._watch.abandon()
        self._synchronize("consolidate_state_dict")
        keep = to is None or to == self.comm.rank
        states = self._gather(keep)
        self._consolidated, self._consolidated_elsewhere = (states if keep else None), not keep

    def state_dict(self) -> dict[str, Any]:
        """That of torch.optim.AdamW, after consolidate_state_dict(). It is not collective.

        For torch.distributed.checkpoint, which calls it on all ranks, it consolidates by itself.
        """
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        on_all_ranks = _state_dict.for_distributed_checkpoint()
        if on_all_ranks and self._consolidated is None and not self._consolidated_elsewhere:
            self.consolidate_state_dict()
        if self._consolidated is None:
            raise Error(
                "ShardedAdamW.state_dict: this rank has only its shard of the state. Call "
                "consolidate_state_dict() on all ranks first, or save_checkpoint() on all ranks"
            )
        states = dict(self._consolidated)
        for slot in self._slots() if on_all_ranks else ():
            if slot.parameter.requires_grad and not states.get(id(slot.parameter)):
                states[id(slot.parameter)] = initial_state(slot)
        packed = _state_dict.pack(self.param_groups, states)
        if self._optimizer_state_dict_post_hooks:
            before_hooks = _state_dict.versions(states)
            with self._showing(states):
                for after in self._optimizer_state_dict_post_hooks.values():
                    returned = after(self, packed)
                    packed = packed if returned is None else returned
            if _state_dict.versions(states) != before_hooks:
                self._take(_state_dict.pack(self.param_groups, states))
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own or torch.optim.AdamW's. The next step checks that all ranks have."""
        state_dict = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        states = _state_dict.unpack(state_dict, self.param_groups)
        self._load_groups(state_dict["param_groups"])
        self._incoming = self._consolidated = states
        if self._optimizer_load_state_dict_post_hooks:
            with self._showing(states):
                for after in self._optimizer_load_state_dict_post_hooks.values():
                    after(self)
            self._take(_state_dict.pack(self.param_groups, states))

    def _take(self, packed: dict[str, Any]) -> None:
        self._incoming = self._consolidated = _state_dict.unpack(packed, self.param_groups)

    @contextmanager
    def _showing(self, states: dict[int, State]) -> Iterator[None]:
        """Hooks find these at `state`, and their edits are written back."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        before = self.state
        self.state = defaultdict(dict, {p: states[id(p)] for p in parameters if id(p) in states})
        try:
            yield
            states.clear()
            states.update((id(parameter), state) for parameter, state in self.state.items())
        finally:
            self.state = before

    def save_checkpoint(
        self,
        directory: str | os.PathLike[str],
        scaler: GradScaler | None = None,
        *,
        extra: Any = None,
    ) -> None:
        """Atomically saves the trained weights, the state, the groups and the scaler.

        `extra` is rank 0's tensors, numbers and containers, such as a scheduler's state dict.
        """
        self._watch.abandon()
        self._synchronize("save_checkpoint")
        record = {"param_groups": _state_dict.pack_groups(self.param_groups), "extra": extra}
        _checkpoint.save(
            os.fspath(directory), self.comm, self._shards, self._core_of(scaler), record
        )

    def load_checkpoint(
        self, directory: str | os.PathLike[str], scaler: GradScaler | None = None
    ) -> Any:
        """Restores all that on any number of ranks, and returns `extra`."""
        self._watch.abandon()

        def load(saved: _checkpoint.Saved) -> dict[str, Any]:
            self._synchronize("load_checkpoint", saved.parameters, compare_weights=False)
            return saved.load(self._shards, self._core_of(scaler))

        ranks = self.comm if scaler is None else scaler._comm
        record = _checkpoint.load_latest(os.fspath(directory), self.comm, ranks, load)
        self._mark_written()
        self._load_groups(record["param_groups"])
        self._forget_consolidated()
        # The library has followed the checkpoint's amsgrad.
        self._shards.slots = [s for s in self._slots() if id(s.parameter) in self._shards.index]
        self._shards.layout = [slot.layout() for slot in self._shards.slots]
        return record["extra"]

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedAdamW cannot be copied or pickled; use save_checkpoint()")

    def _forget_consolidated(self) -> None:
        self._consolidated, self._consolidated_elsewhere = None, False

    def _kinds_of(self, parameter: Tensor) -> State:
        slot = next(slot for slot in self._slots() if slot.parameter is parameter)
        return initial_state(slot)

    def _reset_state(self) -> None:
        self._incoming = self._consolidated = {}

    def _core_of(self, scaler: GradScaler | None) -> _core.LossScaler | None:
        return None if scaler is None else scaler._core_for(self.comm)

    def _mark_written(self) -> None:
        self._shards.mark_written()
        self._weight_edits.note_alike(self._shards.parameters)

    def _options(self) -> _core.AdamWOptions:
        groups = [
            (
                float(g["lr"]),
                float(g["betas"][0]),
                float(g["betas"][1]),
                float(g["eps"]),
                float(g["weight_decay"]),
                bool(g["amsgrad"]),
                bool(g["maximize"]),
            )
            for g in self.param_groups
        ]
        return _core.adamw_options(groups, self.max_grad_norm, self.norm_type, *self._formats)

    def _slots(self) -> list[Slot]:
        """Each parameter once, frozen or not."""
        slots: dict[int, Slot] = {}
        for number, group in enumerate(self.param_groups):
            names = group.get("param_names")
            for place, parameter in enumerate(group["params"]):
                if id(parameter) not in slots:
                    name = names[place] if names else str(len(slots))
                    _fsdp.check_plain(name, parameter)
                    _tensors.align(parameter)
                    order = _tensors.memory_order(parameter)
                    slots[id(parameter)] = Slot(
                        parameter, name, number, bool(group["amsgrad"]), group.get("state"), order
                    )
        return list(slots.values())

    def _load_groups(self, saved: list[dict[str, Any]]) -> None:
        # How a parameter is named and stored is this optimizer's own matter.
        own = ("params", "param_names", "state")
        # A checkpoint may have more groups or fewer, whose parameters are all frozen.
        for group, theirs in zip(self.param_groups, saved, strict=False):
            group.update(copy.deepcopy({key: theirs[key] for key in theirs if key not in own}))

    def _adopt(self, shards: Shards) -> None:
        self._shards = shards
        self._mark_written()
        self._watch = BackwardWatch(shards, self._bucket_bytes)

    def _broadcast_frozen(self) -> None:
        with _tensors.on_all_ranks(self.comm, "ShardedAdamW"):
            frozen = [
                slot for slot in self._slots() if id(slot.parameter) not in self._shards.index
            ]
            flat = [
                _tensors.in_order(s.parameter.detach(), s.order).view(-1).view(torch.uint8)
                for s in frozen
            ]
        _fsdp.check_replicas(self.comm, [slot.parameter for slot in frozen])
        for on_gpu in (False, True):
            self.comm.broadcast([tensor for tensor in flat if tensor.is_cuda == on_gpu])
        self._weight_edits.note_alike(slot.parameter for slot in frozen)

    def _gather(self, keep: bool = True) -> dict[int, State]:
        shards = self._shards
        return {key: shards.gather(index, keep) for key, index in shards.index.items()}

    def _check_gradients(self, sent: bool) -> bool:
        """Collective. Returns whether all ranks have sent their gradients as they are now."""
        with _tensors.on_all_ranks(self.comm, "ShardedAdamW.step"):
            if hasattr(self, "found_inf"):
                del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
                raise TypeError(
                    "PyTorch's GradScaler checks each rank alone; use mpx.torch.GradScaler"
                )
            if self.state is not self._no_state:
                _no_state.refuse()
            parameters = [p for group in self.param_groups for p in group["params"]]
            present = any(_tensors.gradient_of(p) is not None for p in parameters)
            edited = self._gradient_edits is not None and self._gradient_edits.any()
        present, edited, unsent = _tensors.on_any_rank(self.comm, [present, edited, not sent])
        if not present:
            raise Error(
                "ShardedAdamW.step: no parameter has a gradient on any rank. Call backward() "
                "first. If the model's parameters were replaced, as by load_state_dict("
                "assign=True), build the optimizer again"
            )
        # Under DDP they are the mean already, and may be clipped.
        if (
            edited
            and _tensors.first_unlike(self.comm, [_dense(p.grad) for p in parameters]) is not None
        ):
            raise Error(
                "ShardedAdamW.step: gradients were changed after backward(), when each rank had "
                "only its own. In place of clip_grad_norm_, give the optimizer max_grad_norm. For "
                "an edit that is right on one rank's gradients, such as a division, give it "
                "allow_grad_edits=True"
            )
        return not unsent

    def _synchronize(
        self, call: str, wanted: Collection[str] = (), compare_weights: bool = True
    ) -> bool:
        """Collective. Follows what the trainer has changed. Returns whether the shards are new."""
        what, old, incoming = f"ShardedAdamW.{call}", self._shards, self._incoming
        with _tensors.on_all_ranks(self.comm, what):
            every = self._slots()
            # A frozen parameter keeps the state that it has, or is given.
            slots = [
                slot
                for slot in every
                if slot.parameter.requires_grad
                or id(slot.parameter) in old.index
                or slot.key in wanted
                or id(slot.parameter) in (incoming or ())
            ]
            moved = [slot.layout() for slot in slots] != old.layout
            for slot in slots if moved and incoming is None else ():
                old.check_size(slot)
            options = self._options()
            changed = [self._weight_edits.has_changed(slot.parameter) for slot in every]
        flags = [moved, incoming is not None, incoming is None, *changed]
        moved, loaded, not_loaded, *changed = _tensors.on_any_rank(self.comm, flags)
        if loaded and not_loaded:
            raise Error(
                f"{what}: only some ranks called load_state_dict() or state.clear(); "
                "call it on all",
                "mismatch",
            )
        if compare_weights:
            self._compare_weights(
                what, [slot for slot, flag in zip(every, changed, strict=True) if flag]
            )
        if not moved and not loaded:
            return False

        old.core.discard()
        states = self._gather() if incoming is None else incoming
        shards = Shards(self.comm, slots, options, self._error_feedback)
        with _tensors.on_all_ranks(self.comm, what):
            for key, index in shards.index.items():
                shards.store(index, states.get(key, {}))
        self.comm.barrier()  # All ranks adopt the new shards, or none does.
        self._incoming = None
        self._adopt(shards)
        return True

    def _compare_weights(self, what: str, slots: list[Slot]) -> None:
        if not slots:
            return
        unlike = _tensors.first_unlike(self.comm, [slot.parameter for slot in slots])
        if unlike is not None:
            raise Error(
                f"{what}: parameter '{slots[unlike].name}' was changed, and now differs between "
                "the ranks. Load weights on every rank, or call reload_weights() on all ranks to "
                "take those of rank 0",
                "mismatch",
            )
        self._weight_edits.note_alike(slot.parameter for slot in slots)


def _dense(gradient: Tensor | None) -> Tensor | None:
    return gradient if gradient is None or gradient.layout == torch.strided else None
