"""A model's whole state dict in a checkpoint, and getting it out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mpx
from mpx.torch import ShardedAdamW, load_weights

LEAN = {"state": "adaptive8", "master": "remainder", "grad_shard": "bf16"}
COMMAND = [sys.executable, "-c", "import mpx._commands as c; exit(c.checkpoint())"]
if "MPX_TEST_BIN" in os.environ:
    COMMAND = [Path(os.environ["MPX_TEST_BIN"]) / "mpx-checkpoint"]


def command(*words):
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True)


def network(seed, layout=torch.contiguous_format):
    torch.manual_seed(seed)
    convolutions = [nn.Conv2d(4, 4, (3, 5), padding="same") for _ in range(4)]
    model = nn.Sequential(*convolutions, nn.BatchNorm2d(4)).bfloat16().to(memory_format=layout)
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    model.register_buffer("mask", torch.rand(3, 2).T > 0.5)
    model.register_buffer("nothing", torch.empty(0, 2))
    return model


def train(model, optimizer, steps, rank):
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + rank)
        model(
            torch.randn(2, 4, 5, 5, generator=generator).bfloat16()
        ).float().exp().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last])
def saved(request, comm, folder):
    """The optimizer that was saved from under a compile wrapper, and rank 0's state dict."""
    model = network(0, request.param)
    wrapper = nn.ModuleDict({"_orig_mod": model})
    optimizer = ShardedAdamW(wrapper.named_parameters(), comm, **LEAN)
    train(model, optimizer, range(3), comm.rank)
    optimizer.save_checkpoint(folder, model=wrapper)
    expected = [{name: tensor.clone() for name, tensor in model.state_dict().items()}]
    torch.distributed.broadcast_object_list(expected)
    return optimizer, expected[0]


def test_the_state_dict_comes_out_whole(comm, folder, saved, tmp_path):
    optimizer, expected = saved
    assert_same(load_weights(folder), expected)
    network(1).load_state_dict(load_weights(folder))
    optimizer.consolidate_state_dict()
    master = optimizer.state_dict()["state"][0]["master"]
    assert torch.equal(load_weights(folder, masters=True)["1.weight"], master)

    assert command("export", folder, tmp_path / "a b").returncode == 0
    assert_same(load_file(tmp_path / "a b"), expected)
    listing = command("inspect", folder).stdout
    assert 'tensor "3.weight": BF16 [4, 4, 3, 5], 3 steps, adaptive8 state' in listing
    assert 'tensor "4.num_batches_tracked": I64 []' in listing


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_loads_in_any_memory_format(comm, folder, saved, layout):
    first, expected = saved
    model = network(1, layout)
    optimizer = ShardedAdamW(model.named_parameters(), comm, state="fp32")
    optimizer.load_checkpoint(folder, model=model)
    assert_same(model.state_dict(), expected)
    assert model[0].weight.is_contiguous(memory_format=layout)
    for each in first, optimizer:
        each.consolidate_state_dict()
    assert_same(optimizer.state_dict()["state"], first.state_dict()["state"])
    train(model, optimizer, range(3, 4), comm.rank)


def test_another_model_is_refused_and_left_alone(comm, folder, saved):
    model = network(0)
    model.mask = torch.zeros(3, 2, dtype=torch.bool)
    optimizer = ShardedAdamW(model.named_parameters(), comm)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(mpx.Error, match=r"mask BOOL \[3, 2\].*mask BOOL \[2, 3\]"):
        optimizer.load_checkpoint(folder, model=model)
    assert_same(model.state_dict(), before)
    optimizer.save_checkpoint(folder)
    with pytest.raises(mpx.Error, match="saved without `model`"):
        optimizer.load_checkpoint(folder, model=model)
    assert set(load_weights(folder)) == {n for n, p in model.named_parameters() if p.requires_grad}


def test_parameters_in_another_order_are_refused(comm, folder):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    wrapped = nn.parallel.DistributedDataParallel(model)
    ShardedAdamW(model.parameters(), comm).save_checkpoint(folder, model=wrapped)
    assert_same(load_weights(folder), model.state_dict())
    with pytest.raises(mpx.Error, match="another order"):
        ShardedAdamW(list(model.parameters())[::-1], comm).load_checkpoint(folder, model=model)


def test_the_command_names_what_is_wrong_and_loses_nothing(comm, folder, saved, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert command("verify", copy).returncode == 0
    (tmp_path / "mine").write_text("mine")
    for words, status, message in [
        (["export", copy, tmp_path / "mine"], 1, "mine exists"),
        (["inspect", tmp_path], 1, "there is no checkpoint"),
        (["list", copy], 2, "no command 'list'"),
        (["export"], 2, "directory is missing"),
    ]:
        run = command(*words)
        assert run.returncode == status and message in run.stderr
    shard = max(copy.glob("*.safetensors"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "fails its checksum" in command("verify", copy).stderr
    assert (tmp_path / "mine").read_text() == "mine"


def test_adaptive8_is_stored_as_the_manual_says(comm, folder):
    weights = nn.Parameter(torch.zeros(128))
    weights.grad = torch.logspace(-6, 2, 128) * (torch.arange(128) % 3 - 1)
    optimizer = ShardedAdamW([("w", weights)], comm, state="adaptive8")
    optimizer.step()
    optimizer.save_checkpoint(folder)
    stored = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    scale, codes = stored["exp_avg_sq_scale/0/w"], stored["exp_avg_sq/0/w"].int()
    bits = torch.where(codes > 0, (scale & ~31) + (codes << (scale & 31)), 0)
    step = stored["exp_avg_scale/0/w"] / 127 * 2.0 ** ((bits >> 24) - 63)
    torch.testing.assert_close(bits.view(torch.float32), 1e-3 * weights.grad**2, rtol=0.26, atol=0)
    assert ((stored["exp_avg/0/w"] * step - 0.1 * weights.grad).abs() <= 1.001 * step).all()
