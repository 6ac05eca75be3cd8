"""The library's optimizer, over one fixed list of PyTorch parameters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _arrays, _core
from .._communicator import Communicator
from .._errors import Error, pass_on_if_from_handler
from . import _fsdp, _tensors

MASTER = "master"
# The library's kinds of state, in its order, under the names of torch.optim.AdamW.
KINDS = (MASTER, "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
State = dict[str, Tensor]


@dataclass(frozen=True)
class AdamWMemory:
    """The memory that a ShardedAdamW holds on one rank, in bytes."""

    moments: int
    master: int
    gradients: int
    bookkeeping: int

    @property
    def total(self) -> int:
        """The sum of all fields."""
        return self.moments + self.master + self.gradients + self.bookkeeping


def plain_name(name: str) -> str:
    """Without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter, as it was when it was listed."""

    parameter: Tensor
    name: str
    group: int
    amsgrad: bool
    state: str | None
    order: _tensors.Order

    @property
    def key(self) -> str:
        """Its name in a checkpoint, whose elements are in the order of memory."""
        return self.name if self.order is None else f"{self.name} with axes {self.order}"

    @staticmethod
    def name_in(key: str) -> str:
        return key.partition(" with axes (")[0]

    @staticmethod
    def order_in(key: str) -> _tensors.Order:
        return tuple(map(int, re.findall("[0-9]+", key.partition(" with axes (")[2]))) or None

    def layout(self) -> tuple[object, ...]:
        """If any of this changes, the library's optimizer must be built again."""
        tensor = self.parameter
        return (
            id(tensor),
            tensor.data_ptr(),
            tensor.dtype,
            tensor.shape,
            self.key,
            self.group,
            self.amsgrad,
            self.state,
        )


def state_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.dtype if parameter.is_complex() else torch.float32


def _trained(tensor: Tensor) -> Tensor:
    """Returns the real tensor that the library trains: an fp32 copy for fp64."""
    real = _tensors.as_real(tensor)
    return real.float() if real.dtype == torch.float64 else real


def initial_state(slot: Slot) -> State:
    """Returns the state of a parameter before its first step."""
    weights = slot.parameter.detach()
    state = {"step": torch.tensor(0.0, dtype=torch.float32, device="cpu")}
    if weights.element_size() == 2:
        state[MASTER] = weights.to("cpu", torch.float32)
    for name in KINDS[1 : 4 if slot.amsgrad else 3]:
        state[name] = torch.zeros_like(weights, dtype=state_dtype(weights), device="cpu")
    return state


class Shards:
    def __init__(
        self,
        comm: Communicator,
        slots: list[Slot],
        options: _core.AdamWOptions,
        error_feedback: bool,
    ) -> None:
        """Collective. Every rank's weights become those of rank 0."""
        self.comm = comm
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        self.index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        # These keep the memory, even if a parameter is given another.
        own = [_tensors.in_order(slot.parameter, slot.order).detach() for slot in slots]
        with _tensors.on_all_ranks(comm, "ShardedAdamW"):
            self._weights = [_trained(weights) for weights in own]
            pairs = zip(map(_tensors.as_real, own), self._weights, strict=True)
            self._copies = [(wide, copy) for wide, copy in pairs if wide.dtype != copy.dtype]
            if not slots:
                raise ValueError("no parameter requires a gradient")
            listed = [self._describe(index) for index in range(len(slots))]
        _fsdp.check_replicas(comm, self.parameters)
        widened = any(_tensors.as_real(p).element_size() == 8 for p in self.parameters)
        if all(_tensors.on_any_rank(comm, [widened, not widened])):
            raise Error("ShardedAdamW: only some ranks have parameters of float64", "mismatch")
        self.core = _core.AdamW(comm._core, listed, options)
        self.feedback = _core.ErrorFeedback() if error_feedback else None
        if self.feedback is not None:
            self.core.set_error_feedback(self.feedback)
        self.layout = [slot.layout() for slot in slots]

    def _describe(self, index: int) -> _core.Parameter:
        slot = self.slots[index]
        (weights,) = _arrays.views(
            [self._weights[index]], f"parameter '{slot.name}'", writable=True
        )
        shape = _tensors.as_real(slot.parameter).shape
        return _core.parameter(slot.key, weights, shape, slot.group, slot.state)

    def read_weights(self) -> None:
        """Refreshes the fp32 copies of fp64 weights, before the library reads them."""
        for wide, copy in self._copies:
            copy.copy_(wide)

    def mark_written(self) -> None:
        """So that autograd notices that the library has written the weights."""
        for wide, copy in self._copies:
            wide.copy_(copy)
        torch.autograd.graph.increment_version(self.parameters)

    def check_size(self, slot: Slot) -> None:
        index = self.index.get(id(slot.parameter))
        count = _tensors.as_real(slot.parameter).numel()
        if index is not None and self._weights[index].numel() != count:
            raise ValueError(f"parameter '{slot.name}' was resized; build the optimizer again")

    def step_counts(self) -> list[int]:
        return [self.core.step_count(index) for index in range(len(self.slots))]

    def stream(self) -> int:
        return _arrays.stream_of(self._weights[:1])

    def set_gradients(self, indices: Sequence[int]) -> object:
        """The caller keeps what it returns for as long as the library may read it."""
        held: list[Tensor] = []
        views = [self._gradient_view(index, held) for index in indices]
        self.core.set_gradients(indices, views)
        return held, views

    def _gradient_view(self, index: int, held: list[Tensor]) -> _core.View | None:
        slot = self.slots[index]
        gradient = _tensors.gradient_of(slot.parameter)
        if gradient is None:
            return None
        if slot.order is None and _tensors.is_plain(gradient):  # DLPack takes five times as long.
            held.append(gradient.data)
            return _core.view_at(*_tensors.address_of(gradient), gradient.is_cuda)
        try:
            _tensors.check_dense(gradient)
            if slot.order is not None:
                gradient = _tensors.in_order(gradient.reshape(slot.parameter.shape), slot.order)
            return _arrays.view(_trained(gradient).contiguous(), writable=False)
        except Exception as error:
            pass_on_if_from_handler(error)
            raise ValueError(f"parameter '{slot.name}': {error}") from error

    def gather(self, index: int, keep: bool = True) -> State:
        """Collective. One parameter's state on the host, or nothing before its first step."""
        steps = self.core.step_count(index)
        if steps == 0:
            return {}
        slot, weights = self.slots[index], self._weights[index]
        state = {"step": torch.tensor(float(steps), dtype=torch.float32, device="cpu")}
        for kind, name in enumerate(KINDS[: 4 if slot.amsgrad else 3]):
            if name == MASTER and weights.dtype == torch.float32:
                continue
            with _tensors.on_all_ranks(self.comm, "ShardedAdamW"):
                values = torch.empty(weights.shape, dtype=torch.float32, device=weights.device)
            self.core.gather_state(index, kind, _arrays.view(values, writable=True))
            if slot.parameter.is_complex():
                values = torch.view_as_complex(values).to(slot.parameter.dtype)
            if slot.order is not None:
                values = values.permute([slot.order.index(axis) for axis in range(values.dim())])
            if keep:
                state[name] = values.cpu()
        return state

    def store(self, index: int, state: State) -> None:
        """Sets this rank's shard of one parameter's state, without changing the weights."""
        if not state:
            return
        slot = self.slots[index]
        values = dict(state)
        if slot.amsgrad:
            values.setdefault(KINDS[3], values[KINDS[2]])
        else:
            values.pop(KINDS[3], None)
        if slot.parameter.element_size() > 4:
            values.pop(MASTER, None)
        if MASTER in values:
            # A master counts only while the weight is its rounded value.
            weights = slot.parameter.detach().cpu()
            master = values[MASTER].reshape(weights.shape)
            values[MASTER] = torch.where(
                master.to(weights.dtype) == weights, master, weights.float()
            )
        for kind, name in reversed(list(enumerate(KINDS))):  # The second moment before the first.
            if name in values:
                shaped = values[name].reshape(slot.parameter.shape)
                ordered = _trained(_tensors.in_order(shaped, slot.order)).contiguous()
                self.core.set_state(index, kind, _arrays.view(ordered, writable=False))
        self.core.set_step_count(index, int(state["step"]))
