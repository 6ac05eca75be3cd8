"""AdamW whose state is quantized and sharded over the ranks."""

import copy
import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim.optimizer import Optimizer, ParamsT

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error
from . import _checkpoint, _join, _no_state, _state_dict, _tensors
from ._edits import GradientEdits, Version, matches, version_of
from ._grad_scaler import GradScaler
from ._plan import Plan, Survey
from ._shards import AdamWMemory, State, initial_state

_STEP = "ShardedAdamW.step"


@dataclass(frozen=True)
class StepInfo:
    """It is the same on all ranks. The norm is of the unscaled mean gradients, before clipping."""

    applied: bool
    grad_norm: float


class ShardedAdamW(Optimizer, Joinable):
    """torch.optim.AdamW that also takes the mean of the ranks' gradients, in place of DDP.

    Each rank keeps and updates one shard of the state, in the format `state`: `fp32`, `bf16`,
    `fp16`, `fp8`, `hif8` or `mxfp8`. A group may have a `"state"` of its own. `foreach` and `fused`
    are ignored. Every rank's parameters start as those of rank 0.

    `max_grad_norm` clips the mean gradients. `accum`, `wire` and `error_feedback` are as in an
    allreduce. With `overlap`, buckets of `bucket_cap_mb` are reduced during the backward pass.

    With `capturable`, the GPU decides each step, step() does not wait, and a CUDA graph can capture
    it. A graph follows `lr` if that is a tensor on the GPU, and keeps all other options.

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
        capturable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError("ShardedAdamW's second argument is the communicator, from mpx.init()")
        self._comm = comm
        self.max_grad_norm = max_grad_norm
        self.norm_type = norm_type
        self._last_step: StepInfo | _core.QueuedStep | None = None
        self._gradient_edits = None if allow_grad_edits else GradientEdits()
        self._overlap = overlap
        Joinable.__init__(self)
        self._joined = False
        self._last_scaler: GradScaler | None = None
        # From clip_grad_norm_() to step(): its outcome, and the gradients that it had.
        self._clipped: tuple[StepInfo, list[Version]] | None = None
        # What was gathered or loaded, by the parameter's id.
        self._consolidated: dict[int, State] | None = {}
        self._consolidated_elsewhere = False
        self._consolidated_at: list[int] = []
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
        self.state = self._no_state = _no_state.NoState(weakref.proxy(self))  # type: ignore[assignment]
        formats = (_arrays.dtype_name(accum), wire, state, block_size, seed)
        bucket_bytes = max(int(bucket_cap_mb * 2**20), 1) if overlap else None
        self._plan = Plan(
            weakref.proxy(self), comm, formats, error_feedback, bucket_bytes, capturable
        )

    @property
    def comm(self) -> Communicator:
        return self._comm

    @property
    def last_step(self) -> StepInfo | None:
        """With `capturable`, it waits for that step or its latest replay, and raises its errors."""
        step = self._last_step
        return StepInfo(*step.get()) if isinstance(step, _core.QueuedStep) else step

    @last_step.setter
    def last_step(self, step: StepInfo | None) -> None:
        self._last_step = step

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._gradient_edits is not None:
            self._gradient_edits.watch(self.param_groups[-1]["params"])

    @torch._disable_dynamo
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
        plan, self._last_scaler = self._plan, scaler
        if scaler is not None:
            scaler._check_not_updated()
        plan.watch.scaler = core_scaler = self._core_of(scaler)
        try:
            step = self._step(core_scaler) if self._clipped is None else self._apply(core_scaler)
            self._last_step = step
        finally:
            self._close_step(core_scaler)
        if plan.capturable:
            first = plan.shards.parameters[0]
            plan.captured |= first.is_cuda and torch.cuda.is_current_stream_capturing()
            if scaler is not None:
                scaler._note_update(first.device)
        if _may_have_changed(step):
            self._plan.mark_written()
        elif scaler is None:
            warnings.warn(
                "ShardedAdamW skipped a step whose gradients had inf or NaN", stacklevel=3
            )
        return loss

    @torch._disable_dynamo
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, scaler: GradScaler | None = None
    ) -> Tensor:
        """Collective, between the last backward pass and step(). It clips that step alone.

        It returns the norm of the unscaled mean gradients. `max_grad_norm` saves a collective.
        """
        plan, usual = self._plan, (self.max_grad_norm, self.norm_type)
        plan.watch.scaler = core_scaler = self._core_of(scaler)
        self.max_grad_norm, self.norm_type = max_norm, norm_type
        try:
            if plan.capturable or self._clipped is not None:
                self.comm.refuse(
                    "ShardedAdamW.clip_grad_norm_: it is once a step, and not with capturable; "
                    "give the optimizer max_grad_norm"
                )
            info = self._step(core_scaler, finish_only=True)
        except BaseException:
            self._close_step(core_scaler)
            raise
        finally:
            self.max_grad_norm, self.norm_type = usual
        assert isinstance(info, StepInfo)
        parameters = plan.shards.parameters
        self._clipped = info, [version_of(_tensors.gradient_of(p)) for p in parameters]
        return torch.tensor(info.grad_norm, dtype=torch.float32, device=parameters[0].device)

    def _apply(self, scaler: _core.LossScaler | None) -> StepInfo:
        assert self._clipped is not None
        (info, versions), shards = self._clipped, self._plan.shards
        with _tensors.on_all_ranks(self.comm, _STEP):
            if not all(map(matches, versions, map(_tensors.gradient_of, shards.parameters))):
                raise ValueError("gradients were changed after clip_grad_norm_()")
            shards.core.set_options(self._plan.options())
        self._forget_consolidated()
        return StepInfo(shards.core.apply(scaler, shards.stream()), info.grad_norm)

    def _close_step(self, scaler: _core.LossScaler | None) -> None:
        self._clipped = None
        self._plan.shards.core.discard()
        self._plan.watch.scaler = scaler
        self._plan.watch.reset()
        if self._gradient_edits is not None:
            self._gradient_edits.forget()

    def _step(
        self, scaler: _core.LossScaler | None, finish_only: bool = False
    ) -> StepInfo | _core.QueuedStep:
        """While no rank has seen anything unusual, the checks here cost no collective."""
        if self._join_config.enable:
            if not self._joined:
                Join.notify_join_context(self)
            _join.share_options(self, self._joined)
        sent = self._plan.watch.send_rest()
        self.comm._settle()
        with _tensors.on_all_ranks(self.comm, _STEP):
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
            survey = self._plan.survey()
        ready = present and not edited and sent == self._overlap and survey.is_as_planned()
        while (info := self._try_step(ready, sent, survey, scaler, finish_only)) is None:
            unsent = _check_gradients(self.comm, parameters, [present, edited, not sent])
            if self._plan.follow(_STEP, survey) or unsent:
                self._plan.shards.core.discard()
                sent = False
            ready = True
        return info

    def _try_step(
        self,
        ready: bool,
        sent: bool,
        survey: Survey,
        scaler: _core.LossScaler | None,
        finish_only: bool,
    ) -> StepInfo | _core.QueuedStep | None:
        shards, changed = self._plan.shards, False
        outcome: StepInfo | _core.QueuedStep | None = None
        common_options = shards.core.options()
        try:
            with _tensors.on_all_ranks(self.comm, _STEP):
                if ready:
                    shards.core.set_options(survey.options)
                unsent = range(len(shards.slots) if ready and not sent else 0)
                _views = shards.set_gradients(unsent)
            changed = True
            take = shards.core.try_finish if finish_only else shards.core.try_step
            if self._plan.capturable:
                outcome = shards.core.try_queue_step(ready, scaler, survey.lr, shards.stream())
            elif taken := take(ready, scaler, shards.stream()):
                outcome = StepInfo(*taken)
            changed = outcome is not None and _may_have_changed(outcome)
        except Error as error:
            changed = changed and error.code not in ("invalid_argument", "mismatch")
            raise
        finally:
            if outcome is None:  # Other ranks may not have set theirs.
                shards.core.set_options(common_options)
            if changed:  # Even half way, so that what was gathered no longer goes with the weights.
                self._forget_consolidated()
        return outcome

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It clears `decoupled_grad` too, and zeroes `main_grad`, a framework's buffer."""
        if self._clipped is not None:  # The trainer has seen the norm, and leaves this step out.
            self._close_step(self._plan.watch.scaler)
        super().zero_grad(set_to_none)
        for parameter in self._plan.shards.parameters:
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
        before, self._plan.watch.sending = self._plan.watch.sending, False
        try:
            yield
        finally:
            self._plan.watch.sending = before

    def join_hook(self, **_: Any) -> JoinHook:
        """For torch's Join. A rank that has run out of inputs counts as zero in each mean."""
        return _join.ShadowSteps(self)

    @property
    def join_device(self) -> torch.device:
        return self._plan.shards.parameters[0].device

    @property
    def join_process_group(self) -> Any:
        group = self.comm._torch_group
        return torch.distributed.group.WORLD if group is None else group()

    def reload_weights(self) -> None:
        """Every rank's parameters become those of rank 0."""
        self._plan.synchronize("ShardedAdamW.reload_weights", compare=False)
        self._plan.shards.core.reload_weights()
        self._plan.mark_written()
        self._plan.broadcast_frozen()

    def memory(self) -> AdamWMemory:
        return AdamWMemory(*self._plan.shards.core.memory())

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gathers the state in fp32, for state_dict() on rank `to`, or else on every rank."""
        if to is not None and not 0 <= to < self.comm.size:
            self.comm.refuse(f"ShardedAdamW.consolidate_state_dict: there is no rank {to}")
        self._plan.synchronize("ShardedAdamW.consolidate_state_dict")
        keep = to is None or to == self.comm.rank
        states, self._consolidated_at = self._plan.gather(keep), self._plan.shards.step_counts()
        self._consolidated, self._consolidated_elsewhere = (states if keep else None), not keep

    def state_dict(self) -> dict[str, Any]:
        """That of torch.optim.AdamW, after consolidate_state_dict(). It is not collective.

        For torch.distributed.checkpoint, which calls it on all ranks, it consolidates by itself.
        """
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        on_all_ranks = _state_dict.for_distributed_checkpoint()
        if self._plan.captured and self._consolidated_at != self._plan.shards.step_counts():
            self._forget_consolidated()  # A graph has been replayed since.
        if on_all_ranks and self._consolidated is None and not self._consolidated_elsewhere:
            self.consolidate_state_dict()
        if self._consolidated is None:
            raise Error(
                "ShardedAdamW.state_dict: this rank has only its shard of the state. Call "
                "consolidate_state_dict() on all ranks first, or save_checkpoint() on all ranks. "
                "mpx.trainers does that for Hugging Face's Trainer, Accelerate and Lightning"
            )
        states = dict(self._consolidated)
        for slot in self._plan.slots() if on_all_ranks else ():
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
        self._plan.check_not_captured("ShardedAdamW.load_state_dict")
        state_dict = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        states = _state_dict.unpack(state_dict, self.param_groups)
        self._load_groups(state_dict["param_groups"])
        self._plan.incoming = self._consolidated = states
        if self._optimizer_load_state_dict_post_hooks:
            with self._showing(states):
                for after in self._optimizer_load_state_dict_post_hooks.values():
                    after(self)
            self._take(_state_dict.pack(self.param_groups, states))

    def _take(self, packed: dict[str, Any]) -> None:
        self._plan.incoming = self._consolidated = _state_dict.unpack(packed, self.param_groups)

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
        self._plan.synchronize("ShardedAdamW.save_checkpoint")
        if self._plan.capturable:  # The library has only a factor for an lr that is a tensor.
            with _tensors.on_all_ranks(self.comm, "ShardedAdamW.save_checkpoint"):
                self._plan.shards.core.set_options(self._plan.options())
        record = {"param_groups": _state_dict.pack_groups(self.param_groups), "extra": extra}
        _checkpoint.save(
            os.fspath(directory), self.comm, self._plan.shards, self._core_of(scaler), record
        )

    def load_checkpoint(
        self, directory: str | os.PathLike[str], scaler: GradScaler | None = None
    ) -> Any:
        """Restores all that on any number of ranks, and returns `extra`."""
        self._plan.watch.abandon()

        def load(saved: _checkpoint.Saved) -> dict[str, Any]:
            self._plan.synchronize("ShardedAdamW.load_checkpoint", saved.parameters, compare=False)
            return saved.load(self._plan.shards, core_scaler)

        core_scaler = self._core_of(scaler)
        ranks = self.comm if scaler is None else scaler._comm
        record = _checkpoint.load_latest(os.fspath(directory), self.comm, ranks, load)
        self._plan.mark_written()
        self._load_groups(record["param_groups"])
        self._forget_consolidated()
        # The library has followed the checkpoint's amsgrad.
        shards = self._plan.shards
        shards.slots = [s for s in self._plan.slots() if id(s.parameter) in shards.index]
        shards.layout = [slot.layout() for slot in shards.slots]
        return record["extra"]

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedAdamW cannot be copied or pickled; use save_checkpoint()")

    def _forget_consolidated(self) -> None:
        self._consolidated, self._consolidated_elsewhere = None, False

    def _kinds_of(self, parameter: Tensor) -> State:
        slot = next(slot for slot in self._plan.slots() if slot.parameter is parameter)
        return initial_state(slot)

    def _reset_state(self) -> None:
        self._plan.incoming = self._consolidated = {}

    def _core_of(self, scaler: GradScaler | None) -> _core.LossScaler | None:
        return None if scaler is None else scaler._core_for(self.comm)

    def _load_groups(self, saved: list[dict[str, Any]]) -> None:
        # How a parameter is named and stored is this optimizer's own matter.
        own = ("params", "param_names", "state")
        shared = self._plan.capturable and isinstance(self.param_groups[0]["lr"], Tensor)
        if shared and len({float(group["lr"]) for group in saved}) > 1:
            raise Error(
                "ShardedAdamW: the saved groups have different learning rates, but with capturable "
                "all groups share one tensor; give each group its lr as a number",
                "mismatch",
            )
        # A checkpoint may have more groups or fewer, whose parameters are all frozen.
        for group, theirs in zip(self.param_groups, saved, strict=False):
            lr = group["lr"]
            group.update(copy.deepcopy({key: theirs[key] for key in theirs if key not in own}))
            if self._plan.capturable:  # A graph has a tensor's address.
                loaded = float(group["lr"])
                group["lr"] = lr.fill_(loaded) if isinstance(lr, Tensor) else loaded


def _may_have_changed(step: StepInfo | _core.QueuedStep) -> bool:
    return not isinstance(step, StepInfo) or step.applied


def _check_gradients(comm: Communicator, parameters: list[Tensor], flags: list[bool]) -> bool:
    """Collective. Returns whether any rank's gradients have not been sent as they are now."""
    present, edited, unsent = _tensors.on_any_rank(comm, flags)
    if not present:
        raise Error(
            f"{_STEP}: no parameter has a gradient on any rank. Call backward() first. If the "
            "model's parameters were replaced, as by load_state_dict(assign=True), build the "
            "optimizer again"
        )
    gradients = (parameter.grad for parameter in parameters)
    dense = [g if g is not None and g.layout == torch.strided else None for g in gradients]
    # Under DDP they are the mean already, and may be clipped.
    if edited and _tensors.first_unlike(comm, dense) is not None:
        raise Error(
            f"{_STEP}: gradients were changed after backward(), when each rank had only its own. "
            "In place of clip_grad_norm_, give the optimizer max_grad_norm. For an edit that is "
            "right on one rank's gradients, such as a division, give it allow_grad_edits=True"
        )
    return unsent
