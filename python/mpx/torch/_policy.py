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
    """`fp32`, `fp16`, `bf16`, `mixed_fp16`, `mixed_bf16`, `fp8`, or Apex's `O0` to `O3`.

    Under `fp8` the model computes in bf16, and the optimizer's state and the wire are fp8. Any
    attribute may be changed.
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
        on_gpu = torch.device(device).type == "cuda"
        capability = torch.cuda.get_device_capability(device) if on_gpu else (0, 0)
        return cls(_core.recommended_policy(*capability))

    def cast(self, model: Module) -> Module:
        """Gives the model's floating-point parameters and buffers the policy's type, in place."""
        return model.to(self.parameter_dtype)

    def autocast(self, device: str | torch.device) -> torch.autocast:
        """The scope of the forward pass."""
        narrow = self.compute_dtype != torch.float32
        return torch.autocast(
            torch.device(device).type, self.compute_dtype if narrow else None, narrow
        )

    def grad_scaler(self, comm: Communicator, **options: Any) -> GradScaler:
        """Collective. Unless the policy scales the loss, its scale stays 1, and it only skips."""
        if self.scales_loss:
            return GradScaler(comm, **options)
        options.update(dynamic=False, init_scale=1.0)
        return _Unscaled(comm, **options)

    def optimizer_options(self) -> dict[str, Any]:
        """For ShardedAdamW."""
        return {"state": self.state, "accum": self.accum, "wire": self.wire}

    def __repr__(self) -> str:
        return f"PrecisionPolicy({self.name!r})"
