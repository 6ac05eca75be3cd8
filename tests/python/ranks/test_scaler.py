import pytest
import torch
from models import Tiny, assert_close, stock

import mpx

OPTIONS = {"init_scale": 1000.0, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 3}
OVERFLOWS = {2, 3, 8}


def scaled_steps(comm, model, optimizer, scaler, clip):
    scales = []
    for step in range(12):
        optimizer.zero_grad()
        loss = model(step)
        scaler.scale(
            loss * float("inf") if step in OVERFLOWS and comm.rank == 1 else loss
        ).backward()
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


@pytest.mark.parametrize("kind", ["ddp", "sharded", "overlapped"])
def test_it_follows_grad_scaler_under_ddp(comm, kind):
    reference, theirs = stock(lr=0.01)
    expected = scaled_steps(comm, reference, theirs, torch.amp.GradScaler("cpu", **OPTIONS), True)
    if kind == "ddp":
        model, optimizer = stock(lr=0.01)
        scaler = mpx.torch.GradScaler("cpu", **OPTIONS)
    else:
        model = Tiny()
        optimizer = mpx.torch.ShardedAdamW(
            model.parameters(),
            comm,
            lr=0.01,
            state="fp32",
            max_grad_norm=0.5,
            overlap=kind == "overlapped",
            bucket_cap_mb=0.001,
        )
        scaler = mpx.torch.GradScaler(comm, **OPTIONS)
    assert scaled_steps(comm, model, optimizer, scaler, kind == "ddp") == expected
    assert_close(model, reference)


def test_one_ranks_overflow_skips_an_ordinary_optimizer_everywhere(comm):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), mpx.torch.GradScaler(comm, 4.0)
    weight.grad = torch.full((3,), float("nan") if comm.rank == 0 else 8.0)
    scaler.step(optimizer)
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1, 1], 2)
    weight.grad = torch.full((3,), 8.0)
    scaler.step(optimizer)
    assert weight.tolist() == [-3, -3, -3]


def test_state_goes_to_and_from_pytorch(comm):
    theirs = torch.amp.GradScaler("cpu", **OPTIONS)
    ours = mpx.torch.GradScaler(comm)
    ours.load_state_dict(theirs.state_dict() | {"_growth_tracker": 2})
    ours.set_growth_interval(7)
    ours.update(new_scale=64.0)
    expected = theirs.state_dict() | {"scale": 64.0, "growth_interval": 7, "_growth_tracker": 2}
    theirs.load_state_dict(ours.state_dict())
    assert theirs.state_dict() == expected
    assert (ours.get_growth_factor(), ours.get_backoff_factor()) == (1.7, 0.3)


def test_misuse_raises(comm):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer, scaler = torch.optim.SGD([weight]), mpx.torch.GradScaler(comm)
    with pytest.raises(RuntimeError, match="no gradient was checked"):
        scaler.update()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="since the last update"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="since the last update"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="init_scale differs"):
        mpx.torch.GradScaler(comm, 2.0 + comm.rank)


@pytest.mark.parametrize(
    ("name", "parameter", "compute", "scales"),
    [
        ("fp32", torch.float32, torch.float32, False),
        ("O1", torch.float32, torch.float16, True),
        ("mixed_bf16", torch.float32, torch.bfloat16, False),
        ("fp16", torch.float16, torch.float16, True),
        ("fp8", torch.bfloat16, torch.bfloat16, False),
    ],
)
def test_a_policy_trains(comm, name, parameter, compute, scales):
    policy = mpx.torch.PrecisionPolicy(name)
    model = policy.cast(Tiny())
    optimizer = mpx.torch.ShardedAdamW(model.parameters(), comm, 0.03, **policy.optimizer_options())
    scaler, losses = policy.grad_scaler(comm, init_scale=128.0), []
    for _ in range(15):
        optimizer.zero_grad()
        with policy.autocast("cpu"):
            assert model.hidden(model.embedding.weight).dtype == compute
            loss = model(0)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert (model.hidden.weight.dtype, scaler.get_scale()) == (parameter, 128 if scales else 1)
    assert (policy.state == "fp8") == (policy.wire == "fp8") == (name == "fp8")
    assert losses[-1] < losses[0] / 2


def test_a_policy_without_a_loss_scale_still_skips(comm):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([torch.inf if comm.rank == 1 else 1.0])
    scaler = mpx.torch.PrecisionPolicy("mixed_bf16").grad_scaler(comm)
    for enabled in (False, True):
        scaler.load_state_dict(torch.amp.GradScaler("cpu", enabled=enabled).state_dict())
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.item(), scaler.get_scale()) == (1, 1)


def test_a_scalers_own_communicator_takes_no_gpu(comm, monkeypatch):
    monkeypatch.setattr(mpx._launch, "_current_device", lambda _: "cuda:0")
    assert mpx.torch.GradScaler()._comm.device == "cpu"
