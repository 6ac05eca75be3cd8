"""What the library's optimizer was built from, and how it follows a trainer's changes."""

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error
from . import _fsdp, _tensors
from ._backward import BackwardWatch
from ._edits import WeightEdits
from ._shards import Shards, Slot, State, plain_name


@dataclass(frozen=True)
class Survey:
    """The parameters and options as they are now on this rank."""

    slots: list[Slot]  # Those that need state.
    options: _core.AdamWOptions
    lr: _core.View | None  # If a step reads it from memory. In `options` it is then 1.
    moved: bool  # Whether the shards no longer fit them.
    loaded: bool
    written: list[tuple[Slot, bool]]  # All parameters, and whether their weights have changed.

    def is_as_planned(self) -> bool:
        return not (self.moved or self.loaded or any(flag for _, flag in self.written))


def _may_release(plan: "weakref.ref[Plan]") -> bool:
    """Not if the step will build new shards, which need the gradients again."""
    if (alive := plan()) is None or not alive.release_grads:
        return False
    with contextlib.suppress(ValueError, TypeError, Error):  # The step reports it.
        survey = alive.survey()
        return not (survey.moved or survey.loaded)
    return False


class Plan:
    """The shards and their configuration. Ranks compare them only when one has seen a change."""

    def __init__(
        self,
        optimizer: Any,
        comm: Communicator,
        formats: tuple[str, str, str, int, int, str, str],
        error_feedback: bool,
        bucket_bytes: int | None,
        capturable: bool,
        release_grads: bool,
    ) -> None:
        """Collective. `optimizer` is a weak proxy."""
        self._optimizer, self._comm, self._formats = optimizer, comm, formats
        self._error_feedback, self._bucket_bytes = error_feedback, bucket_bytes
        self.capturable, self.release_grads = capturable, release_grads
        self.captured = False  # A graph then has the addresses of the shards.
        self._listed: tuple[list[object], list[Slot], list[tuple[object, ...]]] = [], [], []
        self._stored_names: dict[str, str] = {}  # As in the last checkpoint that was loaded.
        self._weight_edits = WeightEdits()
        # What was loaded but is not in the shards, by the parameter's id.
        self.incoming: dict[int, State] | None = None
        with _tensors.on_all_ranks(comm, "ShardedAdamW"):
            slots = [slot for slot in self.slots() if slot.parameter.requires_grad]
            options = self.options()
        self._adopt(Shards(comm, slots, options, error_feedback))
        self.broadcast_frozen()

    def slots(self) -> list[Slot]:
        """Each parameter once, frozen or not. Most steps find them as they were."""
        if not self._listed[1] or self._looks() != self._listed[0]:
            slots = self._list()
            self._listed = self._looks(), slots, [slot.layout() for slot in slots]
        return self._listed[1]

    def _looks(self) -> list[object]:
        """Returns everything that a Slot and its layout depend on, to detect changes cheaply."""
        looks: list[object] = [self._stored_names]
        for group in self._optimizer.param_groups:
            looks += group["amsgrad"], group.get("state"), list(group.get("param_names", ()))
            looks += [(id(p), p.data_ptr(), p.dtype, p.shape, p.stride()) for p in group["params"]]
        return looks

    def _list(self) -> list[Slot]:
        slots: dict[int, Slot] = {}
        for number, group in enumerate(self._optimizer.param_groups):
            names = group.get("param_names")
            for place, parameter in enumerate(group["params"]):
                if id(parameter) not in slots:
                    name = names[place] if names else str(len(slots))
                    name = self._stored_names.get(plain_name(name), name)
                    _fsdp.check_plain(name, parameter)
                    _tensors.align(parameter)
                    order = _tensors.memory_order(parameter)
                    slots[id(parameter)] = Slot(
                        parameter, name, number, bool(group["amsgrad"]), group.get("state"), order
                    )
        return list(slots.values())

    def survey(self, wanted: Collection[str] = ()) -> Survey:
        """A frozen parameter keeps the state that it has or is given, or that is `wanted`."""
        if wanted:
            self._stored_names = {plain_name(name): name for name in map(Slot.name_in, wanted)}
        every, old = self.slots(), self.shards
        old.read_weights()
        kept = [
            (slot, layout)
            for slot, layout in zip(every, self._listed[2], strict=True)
            if slot.parameter.requires_grad
            or id(slot.parameter) in old.index
            or slot.key in wanted
            or id(slot.parameter) in (self.incoming or ())
        ]
        slots, moved = [slot for slot, _ in kept], [layout for _, layout in kept] != old.layout
        for slot in slots if moved and self.incoming is None else ():
            old.check_size(slot)
        written = [(slot, self._weight_edits.has_changed(slot.parameter)) for slot in every]
        lr = self._lr_in_memory() if self.capturable else None
        options = self.options(None if lr is None else 1.0)
        return Survey(slots, options, lr, moved, self.incoming is not None, written)

    def synchronize(self, what: str, wanted: Collection[str] = (), compare: bool = True) -> None:
        """Collective. Follows what the trainer has changed, also in the middle of a step."""
        watch = self.watch
        irreplaceable = self.release_grads or watch.accumulated
        watch.complete() if irreplaceable else watch.abandon()
        with _tensors.on_all_ranks(self._comm, what):
            survey = self.survey(wanted)
        if self.follow(what, survey, compare) and (watch.released or watch.accumulated):
            self._comm.refuse(f"{what}: this step is left out, since the parameters changed in it")

    def follow(self, what: str, survey: Survey, compare: bool = True) -> bool:
        """Collective. It may `compare` changed weights. Returns whether the shards are new."""
        flags = [survey.moved, survey.loaded, not survey.loaded, *(w for _, w in survey.written)]
        moved, loaded, not_loaded, *written = _tensors.on_any_rank(self._comm, flags)
        if loaded and not_loaded:
            raise Error(
                f"{what}: only some ranks called load_state_dict() or state.clear(); "
                "call it on all",
                "mismatch",
            )
        if compare and any(written):
            pairs = zip(survey.written, written, strict=True)
            self._compare_weights(what, [slot for (slot, _), flag in pairs if flag])
        if not moved and not loaded:
            return False

        self.check_not_captured(what)
        self.shards.core.discard()
        old, shards = (
            self.shards,
            Shards(self._comm, survey.slots, survey.options, self._error_feedback),
        )
        for key, index in shards.index.items():  # One parameter's state is whole at a time.
            if self.incoming is not None:
                state = self.incoming.get(key, {})
            else:
                state = old.gather(old.index[key]) if key in old.index else {}
            with _tensors.on_all_ranks(self._comm, what):
                shards.store(index, state)
        self._comm.barrier()  # All ranks adopt the new shards, or none does.
        self.incoming = None
        self._adopt(shards)
        return True

    @contextlib.contextmanager
    def ordered_as(self, keys: Collection[str]) -> Iterator[None]:
        """Temporarily gives parameters the memory order that these checkpoint keys record."""
        orders = {plain_name(Slot.name_in(key)): Slot.order_in(key) for key in keys}
        own: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            with _tensors.on_all_ranks(self._comm, "ShardedAdamW.load_checkpoint"):
                for slot in self.slots():
                    order, data = orders.get(plain_name(slot.name), slot.order), slot.parameter.data
                    axes = order or tuple(range(data.dim()))
                    if order != slot.order and sorted(axes) == list(range(data.dim())):
                        other = torch.empty_permuted(
                            data.shape, axes, dtype=data.dtype, device=data.device
                        )
                        own.append((slot.parameter, data))
                        slot.parameter.data = other.copy_(data)
            yield
        finally:
            for parameter, data in own:
                parameter.data = data.copy_(parameter.data)

    def check_not_captured(self, what: str) -> None:
        if self.captured:
            raise Error(
                f"{what}: a CUDA graph has captured this optimizer's step, so its parameters and "
                "the memory of its state must stay. Use load_checkpoint(), or a new optimizer"
            )

    def gather(self, keep: bool = True) -> dict[int, State]:
        return {key: self.shards.gather(index, keep) for key, index in self.shards.index.items()}

    def mark_written(self) -> None:
        self.shards.mark_written()
        self._weight_edits.note_alike(self.shards.parameters)

    def broadcast_frozen(self) -> None:
        with _tensors.on_all_ranks(self._comm, "ShardedAdamW"):
            frozen = [slot for slot in self.slots() if id(slot.parameter) not in self.shards.index]
            flat = [
                _tensors.in_order(s.parameter.detach(), s.order).view(-1).view(torch.uint8)
                for s in frozen
            ]
        _fsdp.check_replicas(self._comm, [slot.parameter for slot in frozen])
        for on_gpu in (False, True):
            self._comm.broadcast([tensor for tensor in flat if tensor.is_cuda == on_gpu])
        self._weight_edits.note_alike(slot.parameter for slot in frozen)

    def _lr_in_memory(self) -> _core.View | None:
        rates = [group["lr"] for group in self._optimizer.param_groups]
        if not any(isinstance(lr, torch.Tensor) for lr in rates):
            return None
        lr, device = rates[0], self.shards.parameters[0].device
        if any(other is not lr for other in rates):
            raise ValueError("with capturable, an lr that is a tensor must be that of all groups")
        if (lr.dtype, lr.device, lr.numel()) != (torch.float32, device, 1):
            raise ValueError(
                f"with capturable, an lr that is a tensor must be one fp32 on {device}"
            )
        return _arrays.view(lr, writable=False)

    def options(self, lr: float | None = None) -> _core.AdamWOptions:
        fixed = {} if lr is None else {"lr": lr}
        groups = [_tensors.hyperparameters(group | fixed) for group in self._optimizer.param_groups]
        given = self._optimizer
        return _core.adamw_options(
            groups, given.max_grad_norm, given.norm_type, *self._formats, given.compare_every
        )

    def _adopt(self, shards: Shards) -> None:
        self.shards = shards
        self.mark_written()
        may_release = functools.partial(_may_release, weakref.ref(self))
        self.watch = BackwardWatch(shards, self._bucket_bytes, self.capturable, may_release)

    def _compare_weights(self, what: str, slots: list[Slot]) -> None:
        unlike = _tensors.first_unlike(self._comm, [slot.parameter for slot in slots])
        if unlike is not None:
            raise Error(
                f"{what}: parameter '{slots[unlike].name}' was changed, and now differs between "
                "the ranks. Load weights on every rank, or call reload_weights() on all ranks to "
                "take those of rank 0",
                "mismatch",
            )
        self._weight_edits.note_alike(slot.parameter for slot in slots)
