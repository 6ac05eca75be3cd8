"""mpx in a PyTorch trainer."""

from ._adamw import ShardedAdamW, StepInfo
from ._dump import dump_gradients
from ._grad_scaler import GradScaler
from ._hook import HookState, allreduce_hook
from ._policy import PrecisionPolicy
from ._shards import AdamWMemory

__all__ = [
    "AdamWMemory",
    "GradScaler",
    "HookState",
    "PrecisionPolicy",
    "ShardedAdamW",
    "StepInfo",
    "allreduce_hook",
    "dump_gradients",
]
