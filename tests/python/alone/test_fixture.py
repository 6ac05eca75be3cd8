"""Every version must load these checkpoints of tests/fixtures. Never write them again."""

from pathlib import Path

import pytest
import torch

import mpx

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("fixture", ["checkpoint-v1-torch", "checkpoint-v1-shapes"])
def test_version_1_loads_whole(fixture):
    """It is one step from arange(6), with gradients of 1."""
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    optimizer = mpx.torch.ShardedAdamW([("weight", weight)], mpx.init_single(), state="fp32")
    extra = optimizer.load_checkpoint(FIXTURES / fixture)
    assert extra == {"epoch": 3}
    group = optimizer.param_groups[0]
    assert (group["lr"], group["betas"], group["weight_decay"]) == (0.25, (0.5, 0.75), 0)
    weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.arange(6.0).view(2, 3) - 0.5)
    optimizer.consolidate_state_dict()
    assert (optimizer.state_dict()["state"][0]["exp_avg"] == 0.75).all()


def test_a_lean_checkpoint_with_its_model_loads_whole():
    """It is one step from weights of 8, with gradients of 1 to 6 and an lr of 2^-10."""
    model = torch.nn.Linear(3, 2).bfloat16()
    model.bias.requires_grad_(False)
    model.register_buffer("seen", torch.tensor(0))
    optimizer = mpx.torch.ShardedAdamW(model.named_parameters(), mpx.init_single(), state="fp32")
    assert optimizer.load_checkpoint(FIXTURES / "checkpoint-v1-lean", model=model) == {"epoch": 4}
    assert (model.bias.tolist(), model.seen.item()) == ([1, 2], 7) and (model.weight == 8).all()
    optimizer.consolidate_state_dict()
    state, gradient = optimizer.state_dict()["state"][0], torch.arange(1.0, 7).view(2, 3)
    assert (state["master"] == 8 - 2**-10).all()
    torch.testing.assert_close(state["exp_avg"], 0.5 * gradient, rtol=0.02, atol=0)
    torch.testing.assert_close(state["exp_avg_sq"], 0.25 * gradient**2, rtol=0.04, atol=0)


def test_the_stored_shape_is_read():
    weight = torch.nn.Parameter(torch.zeros(3, 2))
    optimizer = mpx.torch.ShardedAdamW([("weight", weight)], mpx.init_single(), state="fp32")
    with pytest.raises(mpx.Error, match=r"'weight' has the shape \[3, 2\], but \[2, 3\]"):
        optimizer.load_checkpoint(FIXTURES / "checkpoint-v1-shapes")
