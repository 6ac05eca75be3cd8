"""AdamW whose state is quantized and sharded over the ranks."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from .. import _arrays
from .._communicator import Communicator
from . import _join, _no_state, _tensors
from ._edits import GradientEdits
from ._plan import Plan
from ._shards import AdamWMemory
from ._stepping import StepInfo as StepInfo  # Pickles of the first release look for it here.
from ._stepping import SteppingOptimizer


class ShardedAdamW(SteppingOptimizer):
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

    With `compare_every`, one step in that many calls compare_weights() before it changes anything.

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
        compare_every: int = 0,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError("ShardedAdamW's second argument is the communicator, from mpx.init()")
        self._comm = comm
        self.max_grad_norm = max_grad_norm
        self.norm_type = norm_type
        self.compare_every = compare_every
        self._last_step = None
        self._gradient_edits = None if allow_grad_edits else GradientEdits()
        self._overlap = overlap or release_grads
        Joinable.__init__(self)
        self._joined = False
        self._last_scaler = None
        self._clipped = None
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._gradient_edits is not None:
            self._gradient_edits.watch(self.param_groups[-1]["params"])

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

    def compare_weights(self) -> None:
        """Raises Error unless the ranks' trained weights are alike, and names the outlier."""
        self.comm._settle()
        self._plan.synchronize("ShardedAdamW.compare_weights", compare=False)
        self._plan.shards.core.compare_weights(self._plan.shards.stream())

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
