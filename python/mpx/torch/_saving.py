"""How ShardedAdamW's state gets out and back in: as a state dict, or as a checkpoint."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from .. import _core
from .._communicator import Communicator
from .._errors import Error
from . import _checkpoint, _state_dict, _tensors
from ._grad_scaler import GradScaler
from ._plan import Plan
from ._shards import State, initial_state


class SavingOptimizer(Optimizer):
    _comm: Communicator
    _plan: Plan
    # What was gathered or loaded, by the parameter's id.
    _consolidated: dict[int, State] | None
    _consolidated_elsewhere: bool
    _consolidated_at: list[int]

    @property
    def comm(self) -> Communicator:
        """The communicator over which the state is sharded."""
        return self._comm

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gathers the state in fp32 for state_dict(), on rank `to` or by default on all ranks."""
        if to is not None and not 0 <= to < self.comm.size:
            self.comm.refuse(f"ShardedAdamW.consolidate_state_dict: there is no rank {to}")
        self._plan.synchronize("ShardedAdamW.consolidate_state_dict")
        self._plan.shards.core.compare_weights(self._plan.shards.stream())
        keep = to is None or to == self.comm.rank
        states, self._consolidated_at = self._plan.gather(keep), self._plan.shards.step_counts()
        self._consolidated, self._consolidated_elsewhere = (states if keep else None), not keep

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in torch.optim.AdamW's format. It is not collective.

        Call consolidate_state_dict() on all ranks first. Under torch.distributed.checkpoint, which
        calls this on all ranks, that happens automatically.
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
        """Loads a state dict of ShardedAdamW or torch.optim.AdamW.

        Every rank must load it, which the next step checks.
        """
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
        model: torch.nn.Module | None = None,
    ) -> None:
        """Atomically saves the trained weights, the state, the parameter groups and the scaler.

        `extra` is saved from rank 0, and may hold tensors, numbers, strings and containers of them,
        such as a scheduler's state dict. With `model`, the checkpoint has the model's whole state
        dict, including rank 0's buffers and frozen and tied weights.
        """
        self._plan.synchronize("ShardedAdamW.save_checkpoint")
        if self._plan.capturable:  # The library has only a factor for an lr that is a tensor.
            with _tensors.on_all_ranks(self.comm, "ShardedAdamW.save_checkpoint"):
                self._plan.shards.core.set_options(self._plan.options())
        record = {"param_groups": _state_dict.pack_groups(self.param_groups), "extra": extra}
        _checkpoint.save(
            os.fspath(directory), self.comm, self._plan.shards, self._core_of(scaler), record, model
        )

    def load_checkpoint(
        self,
        directory: str | os.PathLike[str],
        scaler: GradScaler | None = None,
        *,
        model: torch.nn.Module | None = None,
    ) -> Any:
        """Restores what save_checkpoint() saved, on any number of ranks, and returns its `extra`.

        Pass `model` to restore its buffers and frozen weights too.
        """
        plan = self._plan
        plan.watch.abandon()

        def load(saved: _checkpoint.Saved) -> dict[str, Any]:
            layouts.enter_context(plan.ordered_as(saved.parameters))
            plan.synchronize("ShardedAdamW.load_checkpoint", saved.parameters, compare=False)
            return saved.load(plan.shards, core_scaler, model)

        core_scaler = self._core_of(scaler)
        ranks = self.comm if scaler is None else scaler._comm
        with ExitStack() as layouts:
            record = _checkpoint.load_latest(os.fspath(directory), self.comm, ranks, load)
            plan.mark_written()
            self._load_groups(record["param_groups"])
            self._forget_consolidated()
            # The library has followed the checkpoint's amsgrad.
            shards = plan.shards
            shards.slots = [s for s in plan.slots() if id(s.parameter) in shards.index]
            shards.layout = [slot.layout() for slot in shards.slots]
        return record["extra"]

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
