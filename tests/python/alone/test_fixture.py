"""Every version must load tests/fixtures/checkpoint-v1-torch. Never write it again."""

from pathlib import Path

import torch

import mpx


def test_version_1_loads_whole():
    """It is one step from arange(6), with gradients of 1."""
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    optimizer = mpx.torch.ShardedAdamW([("weight", weight)], mpx.init_single(), state="fp32")
    extra = optimizer.load_checkpoint(Path(__file__).parents[2] / "fixtures/checkpoint-v1-torch")
    assert extra == {"epoch": 3}
    group = optimizer.param_groups[0]
    assert (group["lr"], group["betas"], group["weight_decay"]) == (0.25, (0.5, 0.75), 0)
    weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.arange(6.0).view(2, 3) - 0.5)
    optimizer.consolidate_state_dict()
    assert (optimizer.state_dict()["state"][0]["exp_avg"] == 0.75).all()
