"""Accelerate with ShardedAdamW."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer

from ..torch import GradScaler, ShardedAdamW
from . import _replicas

_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


class _Prepared(AcceleratedOptimizer):  # type: ignore[misc]
    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if self.scaler is None:
            self.optimizer.step(closure)
        else:
            self.scaler.step(self.optimizer, closure)
            self.scaler.update()
            self._is_overflow = not self.optimizer.last_step.applied

    def state_dict(self) -> Any:
        """Accelerate calls this on every rank, but saves only one rank's result."""
        return {} if self.optimizer._consolidated_elsewhere else self.optimizer.state_dict()


class ShardedAccelerator(Accelerator):  # type: ignore[misc]
    """An Accelerator that trains with ShardedAdamW in place of DDP.

    Every optimizer that it prepares must be a ShardedAdamW.
    """

    scaler: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._take_over()

    @classmethod
    def adopt(cls, accelerator: Any) -> None:
        """Converts an Accelerator that a framework has created, but not yet used, in place."""
        accelerator.__class__ = cls
        accelerator._take_over()

    def _take_over(self) -> None:
        if self.distributed_type not in _DATA_PARALLEL:
            raise ValueError(
                f"ShardedAdamW takes the place of DDP, and does not go with "
                f"{self.distributed_type.value}; use mpx.torch.AdamW there"
            )
        if self.scaler is not None:
            self.scaler = GradScaler(
                **(self.scaler_handler.to_kwargs() if self.scaler_handler else {})
            )

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Prepares a model without DDP. For training, it copies rank 0's weights to all ranks."""
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            _replicas.start_alike(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Prepares a ShardedAdamW that spans all processes. Any other optimizer is an error."""
        if not isinstance(optimizer, _Prepared):
            sharded = _replicas.check_sharded(optimizer, self, self.num_processes)
            optimizer = _Prepared(sharded, False, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def no_sync(self, model: Any) -> AbstractContextManager[None]:
        """Returns a context in which backward passes send no gradients."""
        return _replicas.no_sync(self._sharded())

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Clips the averaged gradients, and returns their norm.

        `parameters` must be all the parameters of one optimizer. While gradients are still being
        accumulated, it does nothing and returns NaN.
        """
        if not self.sync_gradients:
            return torch.tensor(torch.nan)
        given = _trained([parameters] if isinstance(parameters, torch.Tensor) else parameters)
        for optimizer in self._sharded():
            if given == _trained(p for group in optimizer.param_groups for p in group["params"]):
                return optimizer.clip_grad_norm_(max_norm, norm_type, scaler=self.scaler)
        raise ValueError("clip_grad_norm_: pass all parameters of one ShardedAdamW, and no others")

    def consolidate(self, on_each_node: bool = False) -> None:
        """Gathers the optimizers' state, so that state_dict() works on rank 0.

        All ranks call it. With `on_each_node`, every rank gets the state.
        """
        for optimizer in self._sharded():
            optimizer.consolidate_state_dict(None if on_each_node else 0)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Gathers the optimizers' state and saves as Accelerator does. All ranks must call it."""
        self.consolidate(self.project_configuration.save_on_each_node)
        return super().save_state(*args, **kwargs)

    def _sharded(self) -> list[ShardedAdamW]:
        return [prepared.optimizer for prepared in self._optimizers]


def _trained(parameters: Iterable[torch.Tensor]) -> set[int]:
    return {id(parameter) for parameter in parameters if parameter.requires_grad}
