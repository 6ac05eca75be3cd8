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
    """AdamW that averages the ranks' gradients itself and shards its state. It replaces DDP.

    Each rank keeps and updates one shard of the state. All ranks must construct it and call its
    methods, except for state_dict() and memory(). Construction copies rank 0's parameters to all.

    It takes the arguments of torch.optim.AdamW, ignores `foreach` and `fused`, and adds these:

    - `state` is the format of the moments: `adaptive8` (recommended), `fp32`, `bf16`, `fp16`,
      `fp8`, `hif8` or `mxfp8`. A parameter group may set its own `"state"`.
    - `block_size` is the number of elements that share an amax scale, and `seed` seeds the
      stochastic rounding.
    - `master="remainder"` stores 16 extra bits per bf16 weight in place of an fp32 master copy.
    - `grad_shard="bf16"` halves the memory of the reduced gradients.
    - `release_grads` frees each gradient once it is sent. It implies `overlap`.
    - `max_grad_norm` and `norm_type` clip the averaged gradients.
    - `accum` and `wire` are as in Communicator.allreduce(). `error_feedback` carries a lossy wire's
      rounding error over to the next step.
    - `overlap` reduces gradients during the backward pass, in buckets of `bucket_cap_mb` MiB: 25 by
      default, or 4 with `release_grads`.
    - `allow_grad_edits` lets you change gradients between backward() and step(). By default that is
      an error: each rank still has only its own gradients, so clipping or unscaling them is wrong.
    - `capturable` lets a CUDA graph capture step(), which then does not wait for the GPU. Replays
      follow `lr` if it is a tensor on the GPU. All other options keep their captured values.
    - `compare_every=n` calls compare_weights() in every nth step, before it changes anything.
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
        """Adds a parameter group, as in torch.optim.Optimizer."""
        super().add_param_group(param_group)
        if self._gradient_edits is not None:
            self._gradient_edits.watch(self.param_groups[-1]["params"])

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Returns a context in which backward passes send no gradients, like DDP's no_sync().

        With `overlap`, use it for all but the last backward pass of a step. It only saves traffic.
        """
        before, self._plan.watch.sending = self._plan.watch.sending, False
        try:
            yield
        finally:
            self._plan.watch.sending = before

    def join_hook(self, **_: Any) -> JoinHook:
        """Supports uneven inputs under PyTorch's `Join`.

        A rank that has run out of inputs contributes zero to each mean.
        """
        return _join.ShadowSteps(self)

    @property
    def join_device(self) -> torch.device:
        """The parameters' device, for `Join`."""
        return self._plan.shards.parameters[0].device

    @property
    def join_process_group(self) -> Any:
        """The communicator's process group, or else the default group, for `Join`."""
        group = self.comm._torch_group
        return torch.distributed.group.WORLD if group is None else group()

    def compare_weights(self) -> None:
        """Checks that trained weights are identical on all ranks. An Error names the outlier."""
        self.comm._settle()
        self._plan.synchronize("ShardedAdamW.compare_weights", compare=False)
        self._plan.shards.core.compare_weights(self._plan.shards.stream())

    def reload_weights(self) -> None:
        """Copies rank 0's parameters to all ranks."""
        self._plan.synchronize("ShardedAdamW.reload_weights", compare=False)
        self._plan.shards.core.reload_weights()
        self._plan.mark_written()
        self._plan.broadcast_frozen()

    def memory(self) -> AdamWMemory:
        """Returns how many bytes the optimizer holds on this rank."""
        return AdamWMemory(*self._plan.shards.core.memory())

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedAdamW cannot be copied or pickled; use save_checkpoint()")
