"""Precision policies, whose scope is torch.autocast."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from .. import _core
from .._communicator import Communicator
from ._grad_scaler import GradScaler

# PyTorch's layers do not compute in fp8.
_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3fn": torch.bfloat16,
}
Module = TypeVar("Module", bound=torch.nn.Module)


class _Unscaled(GradScaler):
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It is ignored, as by a scaler of PyTorch's that is not enabled."""


class PrecisionPolicy:
    """A named set of precision choices for the model, the loss scaler and the optimizer.

    `name` is `fp32`, `fp16`, `bf16`, `mixed_fp16`, `mixed_bf16`, `fp8`, or Apex's `O0` to `O3`.
    Under `fp8` the model computes in bf16, and the optimizer's state and the wire are fp8. You may
    change any attribute.
    """

    def __init__(self, name: str = "mixed_bf16") -> None:
        self.name, parameter, compute, self.accum, scaler_mode = _core.policy(name)
        self.parameter_dtype = _DTYPES[parameter]
        self.compute_dtype = _DTYPES[compute]
        self.scales_loss = scaler_mode != "off"
        self.state = "fp8" if self.name == "fp8" else "fp32"
        self.wire = "fp8" if self.name == "fp8" else "exact"

    @classmethod
    def recommended(cls, device: str | torch.device) -> "PrecisionPolicy":
        """Returns the policy for a device.

        That is `fp8` from compute capability 8.9, `mixed_bf16` from 8.0, `mixed_fp16` from 7.0, and
        `fp32` for older GPUs and the CPU.
        """
        on_gpu = torch.device(device).type == "cuda"
        capability = torch.cuda.get_device_capability(device) if on_gpu else (0, 0)
        return cls(_core.recommended_policy(*capability))

    def cast(self, model: Module) -> Module:
        """Casts the model's floating-point parameters and buffers to `parameter_dtype` in place."""
        return model.to(self.parameter_dtype)

    def autocast(self, device: str | torch.device) -> torch.autocast:
        """Returns the torch.autocast context for the forward pass."""
        narrow = self.compute_dtype != torch.float32
        return torch.autocast(
            torch.device(device).type, self.compute_dtype if narrow else None, narrow
        )

    def grad_scaler(self, comm: Communicator, **options: Any) -> GradScaler:
        """Creates a GradScaler with `options`. This is a collective.

        If the policy does not scale the loss, the scale stays 1, and the scaler only skips steps
        with inf or NaN.
        """
        if self.scales_loss:
            return GradScaler(comm, **options)
        options.update(dynamic=False, init_scale=1.0)
        return _Unscaled(comm, **options)

    def optimizer_options(self) -> dict[str, Any]:
        """Returns the policy's keyword arguments for ShardedAdamW."""
        return {"state": self.state, "accum": self.accum, "wire": self.wire}

    def __repr__(self) -> str:
        return f"PrecisionPolicy({self.name!r})"
