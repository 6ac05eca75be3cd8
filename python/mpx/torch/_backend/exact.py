"""PyTorch's collectives, implemented with mpx's as stateless blocking calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ... import _arrays, _core
from ..._communicator import Communicator
from .options import BackendOptions

FLOATS = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
}
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value
_OPS = {
    ReduceOp.SUM.value: "sum",
    _PREMUL_SUM: "sum",
    ReduceOp.AVG.value: "mean",
    ReduceOp.MAX.value: "max",
    ReduceOp.MIN.value: "min",
}
_to_dlpack = torch.utils.dlpack.to_dlpack


def _dense(tensor: Tensor) -> Tensor:
    """Itself if the library can take it, and otherwise a copy."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _view(tensor: Tensor, multiplier: float = 1.0) -> _core.View:
    """Views a tensor for the library. A dtype that mpx lacks can only be copied, so it is bytes."""
    name = FLOATS.get(tensor.dtype)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if name is None:
        tensor, name = tensor.reshape(-1).view(torch.uint8), "uint8"
    return _core.writable(_to_dlpack(tensor), name, multiplier)


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [t.numel() if t.dtype in FLOATS else t.nbytes for t in tensors]


def _put(target: Tensor, values: Tensor) -> None:
    """As with the built-in backends, autograd does not see the write."""
    with torch.inference_mode():
        target.data.copy_(values.view(target.shape))


def _call(
    comm: Communicator,
    collective: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    multiplier: float = 1.0,
    **options: Any,
) -> None:
    try:
        written = [_dense(tensor) for tensor in outputs]
        sinks = sources = [_view(tensor, multiplier) for tensor in written]
        if inputs is not outputs:
            if any(a.dtype != b.dtype for a, b in zip(inputs, outputs, strict=True)):
                raise TypeError("an input and its output have different dtypes")
            sources = [_view(_dense(tensor), multiplier) for tensor in inputs]
        stream = _arrays.torch_stream(outputs[0].device) if outputs and outputs[0].is_cuda else 0
        arguments = _core.arguments(sources, sinks, stream, False, **options)
    except Exception as error:
        comm._refuse_for(collective, error)
    getattr(comm._core, collective)(arguments)
    for output, tensor in zip(outputs, written, strict=True):
        if tensor is not output:
            _put(output, tensor)


def _check_list(comm: Communicator, what: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != comm.size:
        comm.refuse(f"{what}: the list has {len(tensors)} tensors, for {comm.size} ranks")
    if any(tensor.dtype != like.dtype for tensor in tensors):
        comm.refuse(f"{what}: the tensors have different dtypes")


class Reduction:
    """One call's op, with its group's options."""

    def __init__(self, name: str, multiplier: float, options: BackendOptions) -> None:
        self._options: dict[str, Any] = {
            "op": name,
            "accum": options.accum,
            "wire": options.wire if name in ("sum", "mean") else "exact",
            "multiplier": multiplier,
        }

    def allreduce(self, comm: Communicator, tensors: Sequence[Tensor]) -> None:
        _call(comm, "allreduce", tensors, tensors, **self._options)

    def reduce(self, comm: Communicator, tensor: Tensor, root: int) -> None:
        """A reduce-scatter in which the root's slice is everything."""
        counts = [tensor.numel() if rank == root else 0 for rank in range(comm.size)]
        output = tensor if comm.rank == root else tensor.new_empty(0)
        _call(comm, "reduce_scatter", [tensor], [output], counts=counts, **self._options)

    def scatter(self, comm: Communicator, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        _call(comm, "reduce_scatter", inputs, outputs, **self._options)

    def scatter_list(self, comm: Communicator, inputs: list[Tensor], output: Tensor) -> None:
        _check_list(comm, "reduce_scatter", inputs, output)
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        _call(comm, "reduce_scatter", [flat], [output], counts=_counts(inputs), **self._options)


def reduction(tensors: Sequence[Tensor], op: Any, options: BackendOptions) -> Reduction | None:
    """None unless it is one of mpx's."""
    for tensor in tensors:
        if tensor.dtype not in FLOATS or tensor.is_sparse:
            return None
    kind = op.op.value
    if kind not in _OPS:
        return None
    return Reduction(_OPS[kind], float(op.factor) if kind == _PREMUL_SUM else 1.0, options)


def barrier(comm: Communicator) -> None:
    comm._core.barrier(0)


def broadcast(comm: Communicator, tensors: list[Tensor], root: int) -> None:
    _call(comm, "broadcast", tensors, tensors, root=root)


def allgather(comm: Communicator, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    _call(comm, "allgather", inputs, outputs)


def allgather_list(comm: Communicator, tensor: Tensor, outputs: list[Tensor]) -> None:
    _check_list(comm, "allgather", outputs, tensor)
    sizes = [output.numel() for output in outputs]
    flat = tensor.new_empty(sum(sizes))
    _call(comm, "allgather", [tensor], [flat], counts=_counts(outputs))
    for output, values in zip(outputs, flat.split(sizes), strict=True):
        _put(output, values)
