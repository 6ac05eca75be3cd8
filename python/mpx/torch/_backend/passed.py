"""What Gloo and NCCL need in order to take every dtype and op that is passed on to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_NATIVE = {torch.uint8, torch.int8, torch.int32, torch.int64}
_NATIVE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_BY_WIDTH = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def as_native(tensors: Any) -> Any:
    """For a copy: a tensor, or lists of them, as a type of the same width that both know."""
    if not isinstance(tensors, Tensor):
        return [as_native(each) for each in tensors]
    if tensors.dtype in _NATIVE:
        return tensors
    if tensors.is_complex():
        return torch.view_as_real(tensors.detach())
    return tensors.detach().view(_BY_WIDTH[tensors.element_size()])


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def is_native_reduction(tensors: list[Tensor], op: Any) -> bool:
    return op.op != ReduceOp.PREMUL_SUM and not any(map(_is_fp8, tensors))


def reduce_staged(
    inputs: list[Tensor],
    outputs: list[Tensor],
    options: Any,
    start: Callable[[list[Tensor], list[Tensor]], Any],
) -> None:
    """Runs start(inputs, outputs) on copies: in fp32 for fp8, and with a PREMUL_SUM's factor."""
    op = options.reduceOp
    with torch.inference_mode():
        sources = [t.float() if _is_fp8(t) else t.clone() for t in inputs]
        if op.op == ReduceOp.PREMUL_SUM:
            for source in sources:
                source.mul_(float(op.factor))
            options.reduceOp = ReduceOp.SUM
        sinks = sources
        if inputs is not outputs:
            sinks = [torch.empty_like(t, dtype=sources[0].dtype) for t in outputs]
        if (work := start(sources, sinks)) is not None:
            work.wait()
        for output, sink in zip(outputs, sinks, strict=True):
            output.data.copy_(sink)
