"""With fp32 state, ShardedAdamW is DDP and torch.optim.AdamW."""

import contextlib

import pytest
import torch
from models import Tiny, assert_close, assert_equal, from_all_ranks, stock, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpx
from mpx.torch import ShardedAdamW, StepInfo

OVERLAP = {"overlap": True, "bucket_cap_mb": 0.001}
both_ways = pytest.mark.parametrize("way", [{}, OVERLAP], ids=["at_once", "overlapped"])


def groups(model):
    named = dict(model.named_parameters())
    biases = [p for name, p in named.items() if name.endswith("bias")]
    weights = [p for name, p in named.items() if not name.endswith("bias")]
    return [
        {"params": weights, "amsgrad": True},
        {"params": biases, "weight_decay": 0, "eps": 1e-5},
    ]


@both_ways
def test_groups_a_scheduler_and_clipping(comm, way):
    reference, _ = stock()
    theirs = torch.optim.AdamW(groups(reference), weight_decay=0.1)
    model = Tiny(seed=comm.rank)
    ours = ShardedAdamW(groups(model), comm, weight_decay=0.1, state="fp32", max_grad_norm=1, **way)
    assert isinstance(ours, torch.optim.Optimizer)
    # It changes betas too.
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(o, 0.02, total_steps=10) for o in (ours, theirs)
    ]
    norms = []
    for step in range(8):
        train(
            reference,
            theirs,
            [step],
            lambda: norms.append(nn.utils.clip_grad_norm_(reference.parameters(), 1)),
        )
        train(model, ours, [step])
        assert ours.last_step == StepInfo(True, pytest.approx(norms[-1].item(), rel=1e-4))
        for scheduler in schedulers:
            scheduler.step()
    assert min(norms) > 1
    assert_close(model, reference)
    assert_equal(model.unused, Tiny().unused)
    assert all(torch.equal(each, model.head.weight) for each in from_all_ranks(model.head.weight))


@both_ways
@pytest.mark.parametrize("no_sync", [False, True])
def test_accumulation_and_closures(comm, way, no_sync):
    def run(model, optimizer, quiet):
        def closure():
            optimizer.zero_grad(set_to_none=False)
            with quiet():
                model(step).backward()
            loss = model(step + 20)
            loss.backward()
            return loss

        losses = []
        for step in range(4):  # noqa: B007
            with torch.no_grad():
                losses.append(optimizer.step(closure).item())
        return losses

    reference, theirs = stock(lr=0.01, maximize=True)
    model = Tiny()
    ours = ShardedAdamW(model.parameters(), comm, lr=0.01, maximize=True, state="fp32", **way)
    losses = run(model, ours, ours.no_sync if no_sync else contextlib.nullcontext)
    assert losses == pytest.approx(run(reference, theirs, reference.no_sync), rel=1e-4)
    assert_close(model, reference)


def test_buckets_leave_during_the_backward_pass_and_only_once(comm):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    optimizer = ShardedAdamW(model.parameters(), comm, **OVERLAP)
    seen = []
    model[0].weight.register_hook(lambda _: seen.append(comm.counters().calls))

    def calls_before_the_last_gradient():
        before = comm.counters().calls
        model(torch.ones(32)).sum().backward()
        return seen[-1] - before

    with optimizer.no_sync():
        assert calls_before_the_last_gradient() == 0
    assert calls_before_the_last_gradient() >= 3
    comm.barrier()
    # Autograd does not see this, so only a second reduction would.
    model[3].weight.grad.data.fill_(float("nan"))
    optimizer.step()
    assert optimizer.last_step.applied


@pytest.mark.parametrize("buckets", [0, 4])
@pytest.mark.parametrize("own_comm", [False, True])
def test_a_step_is_three_collectives_and_each_bucket_one_more(comm, buckets, own_comm):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    optimizer = ShardedAdamW(
        model.parameters(), comm, max_grad_norm=1, overlap=buckets > 0, bucket_cap_mb=4 / 1024
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    comms = [comm, mpx.init()] if own_comm else [comm]
    scaler = mpx.torch.GradScaler(comms[-1])

    def collectives_of_a_step():
        before = sum(each.counters().calls for each in comms)
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(32)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        assert optimizer.last_step.applied
        return sum(each.counters().calls for each in comms) - before

    collectives_of_a_step()
    assert [collectives_of_a_step() for _ in range(3)] == [3 + buckets] * 3


@both_ways
def test_a_step_that_one_rank_spoils_leaves_the_options_alike(comm, way):
    weight = nn.Parameter(torch.ones(1000))
    optimizer = ShardedAdamW([weight], comm, lr=0.5, weight_decay=0, **way)
    optimizer.param_groups[0]["lr"] = 0.25
    weight.sum().backward()
    if comm.rank == 1:
        weight.grad.mul_(3)
    with pytest.raises(mpx.Error, match="gradients were changed"):
        optimizer.step()
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.full((1000,), 0.75))


def test_a_step_reports_an_asynchronous_error_that_was_dropped(comm):
    weight = nn.Parameter(torch.ones(4))
    optimizer = ShardedAdamW([weight], comm)
    comm.allreduce(torch.ones(3 + comm.rank), async_op=True)
    weight.sum().backward()
    with pytest.raises(mpx.Error, match="nobody waited"):
        optimizer.step()


@both_ways
def test_a_batch_that_is_dropped_leaves_no_trace(comm, way):
    reference, theirs = stock()
    model = Tiny()
    ours = ShardedAdamW(model.parameters(), comm, state="fp32", **way)
    for step, clear in enumerate([ours.zero_grad, model.zero_grad]):
        model(30).backward()
        clear()
        model(step).backward()
        ours.step()
        ours.zero_grad()
    train(reference, theirs, range(2))
    assert_close(model, reference)


@both_ways
def test_parameters_that_are_unfrozen_added_or_moved(comm, way):
    def run(model, make):
        optimizer = make([*model.hidden.parameters(), *model.frozen.parameters()])
        for step in range(8):
            if step == 2:
                model.frozen.requires_grad_(True)
            if step == 4:
                optimizer.add_param_group({"params": [model.embedding.weight], "lr": 0.1})
            if step == 6:
                model.hidden.weight.data = model.hidden.weight.data.clone()
                model.hidden.bias.requires_grad_(False)
            model.zero_grad()
            model(step).backward()
            if not isinstance(optimizer, ShardedAdamW):
                for p in (
                    *model.hidden.parameters(),
                    *model.frozen.parameters(),
                    model.head.weight,
                ):
                    if p.grad is not None:
                        p.grad = torch.stack(from_all_ranks(p.grad)).mean(0)
            optimizer.step()
        return model

    reference = run(Tiny(), lambda params: torch.optim.AdamW(params, 0.01))
    assert_close(
        run(Tiny(), lambda params: ShardedAdamW(params, comm, 0.01, state="fp32", **way)), reference
    )


def test_weights_mapped_at_an_odd_address(comm):
    reference, theirs = stock()
    model = Tiny()
    for p in model.parameters():
        mapped = torch.frombuffer(bytearray(p.nbytes + 1), dtype=p.dtype, offset=1)
        p.data = mapped.view_as(p).copy_(p.data)
    train(reference, theirs, range(3))
    train(model, ShardedAdamW(model.parameters(), comm, state="fp32"), range(3))
    assert_close(model, reference)


def test_channels_last(comm):
    def run(wrap, make):
        torch.manual_seed(0)
        layer = nn.Conv2d(3, 4, (2, 5)).to(memory_format=torch.channels_last)
        model, optimizer = wrap(layer), make(layer.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.randn(1, 3, 6, 6, generator=torch.Generator().manual_seed(comm.rank))
            model(x).square().sum().backward()
            optimizer.step()
        return layer, optimizer

    reference, theirs = run(DistributedDataParallel, torch.optim.AdamW)
    model, ours = run(lambda layer: layer, lambda params: ShardedAdamW(params, comm, state="fp32"))
    assert_close(model, reference)
    ours.consolidate_state_dict()
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("name", ["main_grad", "decoupled_grad"])
def test_a_frameworks_gradients_feed_a_master(comm, name):
    weight = nn.Parameter(torch.ones(300, dtype=torch.bfloat16))
    optimizer = ShardedAdamW([weight], comm, 1e-4, weight_decay=0)
    for _ in range(100):
        weight.grad = -torch.ones_like(weight)
        setattr(weight, name, torch.full((300,), comm.rank + 1.0))
        optimizer.step()
    # Each step alone is too small for bf16.
    torch.testing.assert_close(weight.float(), torch.full((300,), 0.99), atol=0.003, rtol=0)
    optimizer.zero_grad()
    assert weight.grad is None
    assert weight.main_grad.eq(0).all() if name == "main_grad" else weight.decoupled_grad is None


def test_fp8_state_is_small_and_a_group_can_have_another(comm):
    weights = [nn.Parameter(torch.zeros(128 * 600)) for _ in range(2)]
    optimizer = ShardedAdamW(
        [{"params": weights[:1]}, {"params": weights[1:], "state": "fp32"}], comm
    )
    moments = sum(from_all_ranks(torch.tensor(optimizer.memory().moments)))
    assert moments == 128 * 600 * (2 + 8 / 128 + 8)
