"""Hugging Face's Trainer with ShardedAdamW."""

from typing import Any

from transformers import Trainer

from .. import init
from ..torch import ShardedAdamW
from .accelerate import ShardedAccelerator


class ShardedTrainer(Trainer):  # type: ignore[misc]
    """A Hugging Face Trainer that uses ShardedAdamW in place of DDP and of `args.optim`.

    `sharded_options` are keyword arguments for that optimizer, such as `{"state": "bf16",
    "overlap": True}`. To combine it with a subclass of Trainer, derive from both.
    """

    optimizer_cls_and_kwargs: Any

    def __init__(
        self, *args: Any, sharded_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            given = self.args
            options = {
                "comm": init(device=given.device),
                "lr": given.learning_rate,
                "betas": (given.adam_beta1, given.adam_beta2),
                "eps": given.adam_epsilon,
            }
            self.optimizer_cls_and_kwargs = ShardedAdamW, options | (sharded_options or {})

    def create_accelerator_and_postprocess(self) -> None:
        """Creates the Trainer's accelerator, as a ShardedAccelerator."""
        super().create_accelerator_and_postprocess()
        ShardedAccelerator.adopt(self.accelerator)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.accelerator.consolidate(self.args.save_on_each_node)
        super()._save_optimizer_and_scheduler(output_dir)
