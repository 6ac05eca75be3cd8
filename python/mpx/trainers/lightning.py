"""Lightning with ShardedAdamW."""

from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from ..torch import GradScaler, ShardedAdamW
from . import _replicas


class ShardedStrategy(DDPStrategy):  # type: ignore[misc]
    """A Lightning strategy that trains with ShardedAdamW in place of DDP.

    Every optimizer must be a ShardedAdamW. The strategy logs each step's `grad_norm`, which cannot
    be computed from one rank's gradients.
    """

    def configure_ddp(self) -> None:
        """Copies rank 0's parameters and buffers to all ranks, without wrapping the model."""
        _replicas.start_alike(self.model)

    def setup_optimizers(self, trainer: Any) -> None:
        """Creates the optimizers, and checks that each is a ShardedAdamW."""
        super().setup_optimizers(trainer)
        self._sharded()

    def setup_precision_plugin(self) -> None:
        """Hands gradient clipping to the optimizer, and loss scaling to mpx.torch.GradScaler."""
        super().setup_precision_plugin()
        plugin = self.precision_plugin
        plugin.clip_gradients = self._clip
        stock = getattr(plugin, "scaler", None)
        if stock is not None and not isinstance(stock, GradScaler):
            plugin.scaler = GradScaler(enabled=stock.is_enabled())
            plugin.scaler.load_state_dict(stock.state_dict())

    def block_backward_sync(self) -> AbstractContextManager[None]:
        """Returns a context in which backward passes send no gradients."""
        return _replicas.no_sync(self._sharded())

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Steps the optimizer, and logs `grad_norm`."""
        returned = super().optimizer_step(optimizer, *args, **kwargs)
        if (step := self._bare(optimizer).last_step) is not None:
            self.lightning_module.log("grad_norm", step.grad_norm, batch_size=1)
        return returned

    def optimizer_state(self, optimizer: Any) -> Any:
        """Gathers the optimizer's state dict on rank 0. Other ranks get an empty dict."""
        sharded = self._bare(optimizer)
        sharded.consolidate_state_dict(to=0)
        return sharded.state_dict() if sharded.comm.rank == 0 else {}

    def _clip(
        self, optimizer: Any, clip_val: float = 0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        """Only records the limit. Lightning calls this just before the step, which clips."""
        if clip_val > 0:
            if gradient_clip_algorithm != "norm":
                raise ValueError('ShardedAdamW clips only with gradient_clip_algorithm="norm"')
            self._bare(optimizer).max_grad_norm = clip_val

    def _bare(self, optimizer: Any) -> ShardedAdamW:
        bare = getattr(optimizer, "_optimizer", optimizer)
        return _replicas.check_sharded(bare, self, self.world_size)

    def _sharded(self) -> list[ShardedAdamW]:
        return [self._bare(optimizer) for optimizer in self.optimizers]
