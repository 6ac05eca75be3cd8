"""The backend: which operations are mpx's, and which are passed on."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, ErrorType

from ..._errors import Error
from . import exact, passed
from .connections import Connections
from .lanes import DeviceLane, HostLane
from .options import BackendOptions
from .work import JointWork

_CPU = torch.device("cpu")
Tensors = list[Tensor]


def create(given: Any, options: Any) -> "MpxBackend":
    """`options` may be another backend's, as under mpx.run."""
    own = options if isinstance(options, BackendOptions) else BackendOptions()
    backend = MpxBackend(
        given.store, given.group_rank, given.group_size, given.timeout, own._filled(_inherited())
    )
    backend.options.global_ranks_in_group = given.global_ranks_in_group
    backend.options.group_name = given.group_id
    # Gloo needs all ranks to connect, but its first call may be a send between two.
    if _CPU not in given.process_group._device_types:
        backend._connections.inner("cpu")
    return backend


def _inherited() -> BackendOptions | None:
    world: Any = dist.group.WORLD
    backends = [] if world is None else [world._get_backend(d) for d in world._device_types]
    return next((b._asked for b in backends if isinstance(b, MpxBackend)), None)


class MpxBackend(Backend):
    """PyTorch calls these methods by name."""

    def __init__(
        self, store: Any, rank: int, size: int, timeout: timedelta, asked: BackendOptions
    ) -> None:
        super().__init__(rank, size)
        self._options = Backend.Options("mpx", timeout)
        self._asked, self._settings = asked, asked._resolved()
        self._connections = Connections(store, rank, size, timeout)
        self._host = HostLane()
        self._gpus: dict[torch.device, DeviceLane] = {}
        self._error = ErrorType.SUCCESS
        self._collectives = 0
        self._abort_hooks: dict[int, Callable[[], None]] = {}
        self._coalesced: list[Any] | None = None
        self._coalescing_nccl: Any = None

    # Reductions of floats are mpx's.

    def allreduce(self, tensors: Tensors, opts: Any) -> Any:
        if len(tensors) == 1 and (ours := self._reduction(tensors, opts)):
            return self._run(ours.allreduce, opts, tensors, tensors)
        return self._pass_reduction(tensors, tensors, opts, lambda b, i, _: b.allreduce(i, opts))

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Any:
        return self._pass(tensors, [], opts, lambda inner: inner.allreduce(tensors, opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        if ours := self._reduction(tensors, opts):
            return self._run(ours.allreduce, opts, tensors, tensors)
        return self._pass_reduction(
            tensors, tensors, opts, lambda b, i, _: b.allreduce_coalesced(i, opts)
        )

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        if len(tensors) == 1 and (ours := self._reduction(tensors, opts)):
            return self._run(ours.reduce, opts, tensors, tensors[0], opts.rootRank)
        return self._pass_reduction(tensors, tensors, opts, lambda b, i, _: b.reduce(i, opts))

    def reduce_scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any) -> Any:
        if len(outputs) == len(lists) == 1 and (ours := self._reduction(outputs, opts)):
            return self._run(ours.scatter_list, opts, outputs, lists[0], outputs[0])
        return self._pass_reduction(
            lists[0], outputs, opts, lambda b, i, o: b.reduce_scatter(o, [i, *lists[1:]], opts)
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        if ours := self._reduction(inputs, opts):
            return self._run(ours.scatter, opts, outputs, inputs, outputs)
        return self._pass_reduction(
            inputs, outputs, opts, lambda b, i, o: b.reduce_scatter_single_coalesced(o, i, opts)
        )

    # So are these, in any dtype.

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        if len(tensors) == 1:
            return self._run(exact.broadcast, opts, tensors, tensors, opts.rootRank)
        return self._pass(tensors, [], opts, lambda inner: inner.broadcast(tensors, opts))

    def allgather(self, lists: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        if len(lists) == len(inputs) == 1 and lists[0]:
            return self._run(exact.allgather_list, opts, lists[0], inputs[0], lists[0])
        return self._pass_copy("allgather", lists, inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._run(exact.allgather, opts, outputs, inputs, outputs)

    def barrier(self, opts: Any) -> Any:
        for lane in self._gpus.values():
            lane.synchronize()
        return self._run(exact.barrier, opts, [])

    # The rest is passed on.

    def allgather_coalesced(self, lists: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._pass_copy("allgather_coalesced", lists, inputs, opts)

    def gather(self, lists: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._pass_copy("gather", lists, inputs, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self._pass_copy("gather_single", output, tensor, opts)

    def scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any) -> Any:
        return self._pass_copy("scatter", outputs, lists, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._pass_copy("alltoall", outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_sizes: list[int], in_sizes: list[int], opts: Any
    ) -> Any:
        return self._pass_copy("all_to_all_single", output, tensor, opts, out_sizes, in_sizes)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        inner = self._connections.inner("cpu")
        self._host.run(lambda: inner.monitored_barrier(opts.timeout, wait_all_ranks), [], [], True)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._between_two("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._between_two("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._between_two("recv_anysource", tensors, tag)

    @property
    def supports_coalescing(self) -> bool:
        """NCCL's sends and receives need it. On the host, callers expect a Work for each."""
        return torch.cuda.is_available()

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Any:
        works, self._coalesced = self._coalesced or [], None
        if self._coalescing_nccl is not None:
            nccl, self._coalescing_nccl = self._coalescing_nccl, None
            works.append(nccl._end_coalescing())
        return works[0] if len(works) == 1 else JointWork(works)

    # The group itself.

    def getBackendName(self) -> str:
        return "mpx"

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: Any, ranks: list[int], opts: Any) -> "MpxBackend | None":
        if self.rank() not in ranks:
            return None
        part = MpxBackend(store, ranks.index(self.rank()), len(ranks), opts._timeout, self._asked)
        everyone = self._options.global_ranks_in_group or range(self.size())
        part.options.global_ranks_in_group = [everyone[rank] for rank in ranks]
        part.options.group_name = opts.group_name
        part._connections.inner("cpu")
        return part

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank that is left out of a new group has nothing to do."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self._connections.set_timeout(timeout)

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0 on all ranks."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def get_error(self) -> Any:
        return self._error

    @property
    def supports_abort_hooks(self) -> bool:
        """Through one, the flight recorder writes its trace when a call fails."""
        return True

    def register_abort_hook(self, hook_id: int, hook: Callable[[], None]) -> None:
        self._abort_hooks[hook_id] = hook

    def unregister_abort_hook(self, hook_id: int) -> None:
        self._abort_hooks.pop(hook_id, None)

    def abort(self) -> None:
        self._connections.abort()

    def shutdown(self) -> None:
        self._host.close()
        self._connections.close()

    def _reduction(self, tensors: Tensors, opts: Any) -> exact.Reduction | None:
        return exact.reduction(tensors, opts.reduceOp, self._settings)

    def _lane(self, device: torch.device) -> HostLane | DeviceLane:
        if device == _CPU:
            return self._host
        if device not in self._gpus:
            self._gpus[device] = DeviceLane(device)
        return self._gpus[device]

    def _noted(self, work: Any) -> Any:
        if self._coalesced is not None and work is not None:
            self._coalesced.append(work)
        return work

    def _note_failure(self, error: Error) -> None:
        self._error = ErrorType.TIMEOUT if error.code == "timeout" else ErrorType.COMM_ERROR
        text = str(error).replace("mpx.init: ", "the group's first collective: ")
        error.args = (text.replace("MPX_TIMEOUT", "the process group's timeout"),)
        # The flight recorder's hook holds the GIL while it waits for a thread, which would need
        # that for Python's stacks. It would give up after 15 s, with no trace written.
        os.environ["TORCH_INCLUDE_STACK_TRACE"] = "0"
        for hook in list(self._abort_hooks.values()):
            hook()

    def _run(self, call: Callable[..., object], opts: Any, outputs: Tensors, *given: Any) -> Any:
        device, timeout = outputs[0].device if outputs else _CPU, opts.timeout
        self._collectives += 1

        def action() -> None:
            try:
                call(self._connections.comm(device, timeout), *given)
            except Error as error:
                if error.code not in ("invalid_argument", "mismatch"):
                    self._note_failure(error)
                raise

        used = () if device == _CPU else _tensors_in(given)
        lane = self._lane(device)
        if opts.asyncOp and device == _CPU and torch.autograd.profiler._is_profiler_enabled:
            # The profiler does not see the lane's thread.
            with torch.profiler.record_function(_range_of(call)):
                return self._noted(lane.run(action, outputs, used, False))
        return self._noted(lane.run(action, outputs, used, not opts.asyncOp))

    def _pass(self, outputs: Tensors, inputs: Tensors, opts: Any, start: Any) -> Any:
        self._collectives += 1
        used = outputs + inputs
        device = used[0].device if used else _CPU
        inner = self._connections.inner(device.type)
        lane = self._lane(device)
        return self._noted(lane.pass_on(lambda: start(inner), outputs, used, not opts.asyncOp))

    def _pass_copy(self, name: str, outputs: Any, inputs: Any, opts: Any, *more: Any) -> Any:
        native = passed.as_native([outputs, inputs])
        return self._pass(
            _tensors_in(outputs),
            _tensors_in(inputs),
            opts,
            lambda inner: getattr(inner, name)(*native, *more, opts),
        )

    def _pass_reduction(self, inputs: Tensors, outputs: Tensors, opts: Any, start: Any) -> Any:
        if passed.is_native_reduction(inputs, opts.reduceOp):
            return self._pass(outputs, inputs, opts, lambda inner: start(inner, inputs, outputs))
        self._collectives += 1
        device = outputs[0].device
        inner = self._connections.inner(device.type)

        def action() -> None:
            passed.reduce_staged(inputs, outputs, opts, lambda i, o: start(inner, i, o))

        lane = self._lane(device)
        run = lane.run if device == _CPU else lane.pass_on
        return self._noted(run(action, outputs, inputs + outputs, not opts.asyncOp))

    def _between_two(self, name: str, tensors: Tensors, *more: int) -> Any:
        """As in the built-in backends, these have no order with the collectives."""
        device = tensors[0].device
        inner = self._connections.inner(device.type)
        start = getattr(inner, name)
        if device == _CPU or self._coalesced is None:
            return self._noted(start(passed.as_native(tensors), *more))
        if self._coalescing_nccl is None:
            self._coalescing_nccl = inner
            inner._start_coalescing()
        return start(passed.as_native(tensors), *more)


def _range_of(call: Callable[..., object]) -> str:
    name = call.__name__.removesuffix("_list").replace("scatter", "reduce_scatter")
    return f"mpx::{name} (async)"


def _tensors_in(value: Any) -> Tensors:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
