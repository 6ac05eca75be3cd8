"""Uneven inputs: under torch's Join, a rank that has run out goes on stepping with no gradient."""

from typing import Any

import torch
from torch.distributed.algorithms.join import JoinHook

from . import _tensors


def share_options(optimizer: Any, joined: bool) -> None:
    """Collective. A rank that has joined runs no scheduler, so it takes another's options."""
    groups = optimizer.param_groups
    own = [float(joined), *(x for group in groups for x in _tensors.hyperparameters(group)[:5])]
    every = torch.empty(optimizer.comm.size, len(own), dtype=torch.float64, device="cpu")
    optimizer.comm.allgather(every.new_tensor(own).view(torch.uint8), every.view(torch.uint8))
    if joined:
        running = every[every[:, 0] == 0][0, 1:].view(-1, 5).tolist()
        for group, (lr, beta1, beta2, eps, decay) in zip(groups, running, strict=True):
            lr = group["lr"].fill_(lr) if isinstance(group["lr"], torch.Tensor) else lr
            group.update(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)


class ShadowSteps(JoinHook):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # A bucket would wait for a rank that is itself waiting for the step to begin.
        optimizer._plan.watch.sending = False

    def main_hook(self) -> None:
        optimizer, scaler = self._optimizer, self._optimizer._last_scaler
        optimizer.zero_grad()
        optimizer._joined = True
        try:
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
        finally:
            optimizer._joined = False

    def post_hook(self, is_last_joiner: bool) -> None:
        self._optimizer._join_config = self._optimizer._join_config._replace(enable=False)
        self._optimizer._plan.watch.sending = True
