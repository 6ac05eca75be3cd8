"""PyTorch integration: optimizers, a loss scaler, a DDP hook and a torch.distributed backend."""

from . import _backend
from ._adamw import ShardedAdamW
from ._backend import BackendOptions
from ._dump import dump_gradients
from ._grad_scaler import GradScaler
from ._hook import HookState, allreduce_hook
from ._local_adamw import AdamW
from ._policy import PrecisionPolicy
from ._shards import AdamWMemory
from ._stepping import StepInfo
from ._weights import load_weights

__all__ = [
    "AdamW",
    "AdamWMemory",
    "BackendOptions",
    "GradScaler",
    "HookState",
    "PrecisionPolicy",
    "ShardedAdamW",
    "StepInfo",
    "allreduce_hook",
    "dump_gradients",
    "load_weights",
]

# Older versions of PyTorch do not look for the entry point, and so would not say what they lack.
_backend.register()
