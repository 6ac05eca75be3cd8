"""AdamW whose state is quantized and sharded over the ranks."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error
from . import _join, _no_state, _tensors
from ._edits import GradientEdits, Version, matches, version_of
from ._grad_scaler import GradScaler
from ._plan import Plan, Survey
from ._saving import SavingOptimizer
from ._shards import AdamWMemory

_STEP = "ShardedAdamW.step"
_ACCUMULATE = "ShardedAdamW.accumulate"
_MANY_STALLED = 0.01


@dataclass(frozen=True)
class StepInfo:
    """It is the same on all ranks. The norm is of the unscaled mean gradients, before clipping.

    `stalled_share` is of the weights that the state format's floor holds back, as last sampled.
    """

    applied: bool
    grad_norm: float
    stalled_share: float = 0.0


class ShardedAdamW(SavingOptimizer, Joinable):
    """torch.optim.AdamW that also takes the mean of the ranks' gradients, in place of DDP.

    Each rank keeps and updates one shard of the state, in the format `state`: `adaptive8`, which is
    recommended, `fp32`, `bf16`, `fp16`, `fp8`, `hif8` or `mxfp8`. A group may have a `"state"` of
    its own. `foreach` and `fused` are ignored. Every rank's parameters start as those of rank 0.

    `master="remainder"` keeps 16 bits in place of a bf16 weight's fp32 master. `grad_shard="bf16"`
    halves the reduced gradients. `release_grads` overlaps, and drops each gradient once it is sent.

    `max_grad_norm` clips the mean gradients. `accum`, `wire` and `error_feedback` are as in an
    allreduce. With `overlap`, buckets of `bucket_cap_mb` are reduced during the backward pass.
    They have 25 MiB by default, or 4 with `release_grads`.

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
        master: str = "fp32",
        grad_shard: Any = "fp32",
        release_grads: bool = False,
        max_grad_norm: float | None = None,
        norm_type: float = 2.0,
        accum: Any = "fp32",
        wire: str = "exact",
        error_feedback: bool = False,
        overlap: bool = False,
        bucket_cap_mb: float | None = None,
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
        self._overlap = overlap or release_grads
        Joinable.__init__(self)
        self._joined = False
        self._last_scaler: GradScaler | None = None
        # From clip_grad_norm_() to step(): its outcome, and the gradients that it had.
        self._clipped: tuple[StepInfo, list[Version]] | None = None
        self._consolidated, self._consolidated_elsewhere, self._consolidated_at = {}, False, []
        self._has_warned = False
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
        formats = (
            _arrays.dtype_name(accum),
            wire,
            state,
            block_size,
            seed,
            master,
            _arrays.dtype_name(grad_shard),
        )
        if bucket_cap_mb is None:
            bucket_cap_mb = 4 if release_grads else 25
        bucket_bytes = max(int(bucket_cap_mb * 2**20), 1) if self._overlap else None
        self._plan = Plan(
            weakref.proxy(self),
            comm,
            formats,
            error_feedback,
            bucket_bytes,
            capturable,
            release_grads,
        )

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
        core_scaler = self._core_of(scaler)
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
        if (
            isinstance(step, StepInfo)
            and step.stalled_share > _MANY_STALLED
            and not self._has_warned
        ):
            self._has_warned = True
            warnings.warn(
                f"ShardedAdamW: {step.stalled_share:.0%} of the weights move too little, since "
                "their gradients are too far below their neighbours' for the state format; use "
                'state="adaptive8"',
                stacklevel=3,
            )
        return loss

    @torch._disable_dynamo
    def accumulate(self) -> None:
        """Collective, after each micro-batch's backward pass. It reduces and clears the gradients.

        step() then takes the mean of all. If micro-batch k runs on rank k mod n, every n that is a
        power of two gives the same bits.
        """
        try:
            self._accumulate(_ACCUMULATE)
        except BaseException:
            self._close_step(self._plan.watch.scaler)
            raise

    def _accumulate(self, what: str) -> None:
        plan = self._plan
        sent = plan.watch.send_rest()
        self.comm._settle()
        with _tensors.on_all_ranks(self.comm, what):
            if self._join_config.enable:
                raise ValueError("Join takes no accumulate(), nor release_grads with a scaler")
            present, edited, survey = self._has_gradients(), self._is_edited(), plan.survey()
        unsent = self._overlap and not sent
        flags = [present, edited or unsent or not survey.is_as_planned()]
        if _tensors.on_any_rank(self.comm, flags) != [True, False]:
            sent &= not self._mend(what, survey, present, edited, unsent)
        shards = plan.shards
        with _tensors.on_all_ranks(self.comm, what):
            shards.core.set_options(survey.options)
            _views = shards.set_gradients(range(0 if sent else len(shards.slots)))
        shards.core.accumulate(shards.stream())
        plan.watch.accumulated.append(present)
        self._end_backward()
        self._clear_gradients()

    def _has_gradients(self) -> bool:
        parameters = (p for group in self.param_groups for p in group["params"])
        return self._plan.watch.released or any(
            _tensors.gradient_of(p) is not None for p in parameters
        )

    def _has_new_gradients(self) -> bool:
        """Since accumulate(), which leaves zeros in a framework's `main_grad`."""
        return self._plan.watch.released or any(
            p.grad is not None for p in self._plan.shards.parameters
        )

    def _is_edited(self) -> bool:
        return self._gradient_edits is not None and self._gradient_edits.any()

    def _mend(self, what: str, survey: Survey, present: bool, edited: bool, unsent: bool) -> bool:
        """Collective, once some rank has seen something unusual. Returns whether to send anew."""
        watch = self._plan.watch
        flags = [present, edited, unsent, watch.released or bool(watch.accumulated)]
        present, edited, unsent, gone = _tensors.on_any_rank(self.comm, flags)
        parameters = [p for group in self.param_groups for p in group["params"]]
        _check_gradients(what, self.comm, parameters, present, edited)
        if not self._plan.follow(what, survey) and not unsent:
            return False
        self._plan.shards.core.discard()
        if gone:
            self._clear_gradients()
            cause = (
                "gradients were added to or changed after they were sent; call accumulate() after "
                "each backward pass, or run all but the last under no_sync(). DDP, and a "
                "layer that two reentrant checkpoints share, need release_grads and overlap off"
                if unsent
                else "the parameters or their state changed after the backward pass"
            )
            raise Error(f"{what}: this step is left out, since {cause}")
        return True

    @torch._disable_dynamo
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, scaler: GradScaler | None = None
    ) -> Tensor:
        """Collective, between the last backward pass and step(). It clips that step alone.

        It returns the norm of the unscaled mean gradients. `max_grad_norm` saves a collective.
        """
        plan, usual = self._plan, (self.max_grad_norm, self.norm_type)
        core_scaler = self._core_of(scaler)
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
        return StepInfo(
            shards.core.apply(scaler, shards.stream()), info.grad_norm, info.stalled_share
        )

    def _close_step(self, scaler: _core.LossScaler | None) -> None:
        self._clipped = None
        self._plan.shards.core.discard()
        self._expect(scaler)
        self._plan.watch.accumulated.clear()
        self._end_backward()
        if self._plan.release_grads:
            self._clear_gradients()

    def _expect(self, scaler: _core.LossScaler | None) -> None:
        """Gradients that cannot be sent again travel scaled, and the step unscales their sum."""
        late = self._plan.release_grads or self._plan.watch.accumulated
        self._plan.watch.scaler = None if late else scaler

    def _end_backward(self) -> None:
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
        if self._plan.watch.accumulated:
            self._plan.watch.complete()
            if _tensors.on_any_rank(self.comm, [self._has_new_gradients()])[0]:
                self._accumulate(_STEP)
        elif self._plan.release_grads and scaler is not None:
            self._accumulate(_STEP)
        self._expect(scaler)
        accumulated = self._plan.watch.accumulated
        sent = bool(accumulated) or self._plan.watch.send_rest()
        self.comm._settle()
        with _tensors.on_all_ranks(self.comm, _STEP):
            if hasattr(self, "found_inf"):
                del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
                raise TypeError(
                    "PyTorch's GradScaler checks each rank alone; use mpx.torch.GradScaler"
                )
            if self.state is not self._no_state:
                _no_state.refuse()
            present, edited = any(accumulated) or self._has_gradients(), self._is_edited()
            survey = self._plan.survey()
        ready = present and not edited and (sent or not self._overlap) and survey.is_as_planned()
        while (info := self._try_step(ready, sent, survey, scaler, finish_only)) is None:
            sent &= not self._mend(_STEP, survey, present, edited, not sent)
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
        """It clears `decoupled_grad` too, and zeroes `main_grad`, a framework's buffer.

        What accumulate() has taken stays. discard() drops that too.
        """
        if self._clipped is not None:  # The trainer has seen the norm, and leaves this step out.
            self._close_step(self._plan.watch.scaler)
        if self._plan.watch.released:
            raise Error(
                "ShardedAdamW.zero_grad: the gradients have been sent and released; to leave the "
                "step out, call discard() on all ranks"
            )
        self._clear_gradients(set_to_none)

    def discard(self) -> None:
        """Collective. Leaves this step out, with its gradients and all of its micro-batches."""
        self._plan.watch.abandon(on_all_ranks=True)
        self._close_step(self._plan.watch.scaler)
        self._clear_gradients()

    def _clear_gradients(self, set_to_none: bool = True) -> None:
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

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedAdamW cannot be copied or pickled; use save_checkpoint()")


def _may_have_changed(step: StepInfo | _core.QueuedStep) -> bool:
    return not isinstance(step, StepInfo) or step.applied


def _check_gradients(
    what: str, comm: Communicator, parameters: list[Tensor], present: bool, edited: bool
) -> None:
    """Collective. The flags are of any rank."""
    if not present:
        raise Error(
            f"{what}: no parameter has a gradient on any rank. Call backward() first. If the "
            "model's parameters were replaced, as by load_state_dict(assign=True), build the "
            "optimizer again"
        )
    gradients = (parameter.grad for parameter in parameters)
    dense = [g if g is not None and g.layout == torch.strided else None for g in gradients]
    # Under DDP they are the mean already, and may be clipped.
    if edited and _tensors.first_unlike(comm, dense) is not None:
        raise Error(
            f"{what}: gradients were changed after backward(), when each rank had only its own. "
            "In place of clip_grad_norm_, give the optimizer max_grad_norm. For an edit that is "
            "right on one rank's gradients, such as a division, give it allow_grad_edits=True"
        )
