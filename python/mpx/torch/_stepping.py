"""How ShardedAdamW takes a step: in one call, in micro-batches, or with a clip between."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable

from .. import _core
from .._communicator import Communicator
from .._errors import Error
from . import _join, _no_state, _tensors
from ._edits import GradientEdits, Version, matches, version_of
from ._grad_scaler import GradScaler
from ._plan import Survey
from ._saving import SavingOptimizer

_STEP = "ShardedAdamW.step"
_ACCUMULATE = "ShardedAdamW.accumulate"
_MANY_STALLED = 0.01


@dataclass(frozen=True)
class StepInfo:
    """The outcome of a ShardedAdamW step. It is the same on all ranks.

    - `applied` is False if the step was skipped because of inf or NaN.
    - `grad_norm` is the norm of the averaged, unscaled gradients, before clipping.
    - `stalled_fraction` is the fraction of weights that move too little because their gradients are
      too small for the state format. It is sampled only in some steps.
    """

    applied: bool
    grad_norm: float
    stalled_fraction: float = 0.0


class SteppingOptimizer(SavingOptimizer, Joinable):
    max_grad_norm: float | None
    norm_type: float
    _last_step: StepInfo | _core.QueuedStep | None
    _last_scaler: GradScaler | None
    _gradient_edits: GradientEdits | None
    # From clip_grad_norm_() to step(): its outcome, and the gradients that it had.
    _clipped: tuple[StepInfo, list[Version]] | None
    _no_state: _no_state.NoState
    _overlap: bool
    _joined: bool
    _has_warned: bool

    @property
    def last_step(self) -> StepInfo | None:
        """The outcome of the last step, or None before the first.

        With `capturable`, reading it waits for that step or its latest replay, and raises its
        errors.
        """
        step = self._last_step
        return StepInfo(*step.get()) if isinstance(step, _core.QueuedStep) else step

    @last_step.setter
    def last_step(self, step: StepInfo | None) -> None:
        self._last_step = step

    @torch._disable_dynamo
    def step(
        self, closure: Callable[[], Any] | None = None, *, scaler: GradScaler | None = None
    ) -> Any:
        """Averages and clips the gradients, and updates the weights on all ranks.

        Inf or NaN on any rank skips the step on all. `last_step` has the outcome. GradScaler.step()
        passes `scaler`.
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
            and step.stalled_fraction > _MANY_STALLED
            and not self._has_warned
        ):
            self._has_warned = True
            warnings.warn(
                f"ShardedAdamW: {step.stalled_fraction:.0%} of the weights move too little, since "
                "their gradients are too far below their neighbours' for the state format; use "
                'state="adaptive8"',
                stacklevel=3,
            )
        return loss

    @torch._disable_dynamo
    def accumulate(self) -> None:
        """Reduces one micro-batch's gradients into the shards, and clears them.

        All ranks call it after each micro-batch's backward pass. step() then uses the mean of all
        micro-batches. If micro-batch k runs on rank k mod n, the result is bit-identical for every
        number of ranks n that is a power of two.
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
        """Collective. Handles a change that some rank has seen, and returns whether to resend."""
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
        """Clips this step's averaged gradients, and returns their unscaled norm before clipping.

        All ranks call it between the last backward pass and step(). Pass `scaler` if the loss is
        scaled. Setting `max_grad_norm` instead saves one collective.
        """
        plan, usual = self._plan, (self.max_grad_norm, self.norm_type)
        core_scaler = self._core_of(scaler)
        self.max_grad_norm, self.norm_type = max_norm, norm_type
        try:
            if plan.capturable or self._clipped is not None:
                self.comm.refuse(
                    "ShardedAdamW.clip_grad_norm_: call it once per step, and not with capturable; "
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
            shards.core.apply(scaler, shards.stream()), info.grad_norm, info.stalled_fraction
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
        """Sets the scaler for early sends. Gradients that cannot be resent are unscaled later."""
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
        """Clears the gradients, including a framework's `decoupled_grad` and `main_grad`.

        `main_grad` is always zeroed in place. Micro-batches that accumulate() has reduced are kept:
        use discard() to drop them too.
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
        """Abandons this step, with its gradients and its micro-batches. All ranks call it."""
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
    dense = [
        p.grad if p.grad is not None and p.grad.layout == torch.strided else p.new_empty(0)
        for p in parameters
    ]
    # Under DDP they are the mean already, and may be clipped.
    if edited and _tensors.first_unlike(comm, dense) is not None:
        raise Error(
            f"{what}: gradients were changed after backward(), when each rank had only its own. "
            "In place of clip_grad_norm_, give the optimizer max_grad_norm. For an edit that is "
            "right on one rank's gradients, such as a division, give it allow_grad_edits=True"
        )
