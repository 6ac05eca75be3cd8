"""Habits from stock PyTorch work with ShardedAdamW, or raise an error that says what to do."""

import copy

import pytest
import torch
import torch.distributed as dist
from models import Tiny, assert_close, assert_equal, stock, train
from torch import nn

import mpx
from mpx.torch import ShardedAdamW


@pytest.fixture(params=[False, True], ids=["at_once", "overlapped"])
def make(comm, request):
    def build(model, **options):
        return ShardedAdamW(
            model.parameters(),
            comm,
            0.01,
            state="fp32",
            overlap=request.param,
            bucket_cap_mb=0.001,
            **options,
        )

    return build


def clipper(model):
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def test_ddp_on_top_works_with_its_clipping(make):
    reference, theirs = stock(lr=0.01)
    train(reference, theirs, range(3))
    train(reference, theirs, range(3), clipper(reference))
    model, _ = stock()
    ours = make(model)
    train(model, ours, range(3))
    train(model, ours, range(3), clipper(model))
    assert_close(model, reference)


@pytest.mark.parametrize("overlap", [False, True])
def test_ddp_with_the_hook_works_on_top(comm, overlap):
    reference, theirs = stock(lr=0.01)
    train(reference, theirs, range(4))
    model, _ = stock()
    model.register_comm_hook(mpx.torch.HookState(comm), mpx.torch.allreduce_hook)
    # The ranks use different parameters, so overlapped buckets need a communicator of their own.
    own = mpx.init() if overlap else comm
    ours = ShardedAdamW(
        model.parameters(), own, 0.01, state="fp32", overlap=overlap, bucket_cap_mb=0.001
    )
    train(model, ours, range(4))
    assert_close(model, reference)


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_a_ranks_own_gradients_is_refused(make, foreach):
    model = Tiny()
    optimizer = make(model)
    with pytest.raises(mpx.Error, match="max_grad_norm"):
        train(
            model,
            optimizer,
            [0],
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach),
        )
    assert_equal(model, Tiny())
    train(model, optimizer, [0])
    assert optimizer.last_step.applied


def test_edits_can_be_allowed(make):
    model = Tiny()
    optimizer = make(model, allow_grad_edits=True, weight_decay=0)
    train(model, optimizer, [0], lambda: model.hidden.weight.grad.zero_())
    assert torch.equal(model.hidden.weight, Tiny().hidden.weight)
    assert not torch.equal(model.hidden.bias, Tiny().hidden.bias)


def test_unscale_is_refused(comm, make):
    model, scaler = Tiny(), mpx.torch.GradScaler(comm)
    optimizer = make(model)
    scaler.scale(model(0)).backward()
    with pytest.raises(mpx.Error, match="Remove unscale_"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert optimizer.last_step.applied


@pytest.mark.parametrize("unscale", [False, True])
def test_pytorchs_scaler_is_refused_on_every_rank(comm, make, unscale):
    model, scaler = Tiny(), torch.amp.GradScaler("cpu")
    optimizer = make(model)
    scaler.scale(model(0) * (float("inf") if comm.rank == 0 else 1)).backward()
    if unscale:
        scaler.unscale_(optimizer)
    with pytest.raises(mpx.Error, match=r"use mpx\.torch\.GradScaler"):
        scaler.step(optimizer)
    assert_equal(model, Tiny())


def test_state_dict_on_rank_0_alone_raises_at_once(comm, make):
    model = Tiny()
    optimizer = make(model)
    train(model, optimizer, [0])
    if comm.rank == 0:
        with pytest.raises(mpx.Error, match="consolidate_state_dict"):
            optimizer.state_dict()
    dist.barrier()
    optimizer.consolidate_state_dict(to=0)
    if comm.rank == 0:
        assert optimizer.state_dict()["state"][0]["step"] == 1
    train(model, optimizer, [1])
    with pytest.raises(mpx.Error, match="consolidate_state_dict"):
        optimizer.state_dict()
    with pytest.raises(TypeError, match="save_checkpoint"):
        copy.deepcopy(optimizer)


def test_load_state_dict_on_rank_0_alone_fails_the_step(comm, make):
    model = Tiny()
    optimizer = make(model)
    if comm.rank == 0:
        optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(mpx.Error, match="call it on all"):
        train(model, optimizer, [0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_loaded_later_are_trained(make, dtype):
    reference = Tiny(seed=5).to(dtype)
    train(reference, make(reference), range(2))
    model = Tiny().to(dtype)
    optimizer = make(model)
    model.load_state_dict(Tiny(seed=5).state_dict())
    train(model, optimizer, range(2))
    assert_equal(model, reference)


def test_weights_loaded_on_one_rank_are_noticed(comm, make):
    model = Tiny()
    optimizer = make(model)
    if comm.rank == 0:
        model.load_state_dict(Tiny(seed=5).state_dict())
    with pytest.raises(mpx.Error, match="reload_weights"):
        train(model, optimizer, [0])
    optimizer.reload_weights()
    assert_equal(model, Tiny(seed=5))
    train(model, optimizer, [0])


def test_replaced_parameters_are_noticed(make):
    model = Tiny()
    optimizer = make(model)
    model.load_state_dict(Tiny(seed=5).state_dict(), assign=True)
    with pytest.raises(mpx.Error, match="build the optimizer again"):
        train(model, optimizer, [0])


def test_a_sparse_gradient_on_one_rank_is_refused_on_all(comm, make):
    model = nn.Embedding(5, 3, sparse=comm.rank == 1)
    optimizer = make(model)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(mpx.Error, match="sparse=False"):
        optimizer.step()


def test_a_skip_without_a_scaler_is_announced(comm, make):
    model = Tiny()
    optimizer = make(model)
    (model(0) * (float("nan") if comm.rank == 1 else 1)).backward()
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.step()
    assert_equal(model, Tiny())


def test_ranks_that_differ_are_refused(comm):
    with pytest.raises(mpx.Error, match="differs"):
        ShardedAdamW(nn.Linear(2, 2 + comm.rank).parameters(), comm)
    with pytest.raises(mpx.Error, match="float64"):
        ShardedAdamW(nn.Linear(2, 2, dtype=torch.float64 if comm.rank else None).parameters(), comm)
