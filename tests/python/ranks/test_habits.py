"""Habits from stock PyTorch work with ShardedAdamW, or raise an error that says what to do."""

import copy

import numpy as np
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


def test_clipping_between_backward_passes_is_refused(make):
    model = Tiny()
    optimizer = make(model)
    model(0).backward()
    model.hidden.weight.grad.clamp_(-1e-3, 1e-3)
    model(1).backward()
    with pytest.raises(mpx.Error, match="max_grad_norm"):
        optimizer.step()


def test_clipping_a_layer_that_has_just_thawed_is_refused(make):
    model = Tiny()
    optimizer = make(model)
    model.requires_grad_(False).frozen.requires_grad_(True)
    with pytest.raises(mpx.Error, match="max_grad_norm"):
        train(model, optimizer, [0], clipper(model))


def test_gradients_that_differ_only_in_their_rows_do_not_pass_for_reduced(comm, make):
    model = nn.Embedding(5, 3)
    optimizer = make(model)
    model(torch.tensor([comm.rank])).sum().backward()
    clipper(model)()
    with pytest.raises(mpx.Error, match="max_grad_norm"):
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("retry", [False, True])
def test_one_rank_may_drop_a_batch(comm, make, set_to_none, retry):
    reference, theirs = stock(lr=0.01)
    (reference(2) * (retry or comm.rank != 1)).backward()
    theirs.step()
    model = Tiny()
    optimizer = make(model)
    model(2).backward()
    if comm.rank == 1:
        optimizer.zero_grad(set_to_none)
        if retry:
            model(2).backward()
    optimizer.step()
    assert_close(model.hidden, reference.module.hidden)


def test_the_state_can_be_cleared_and_is_otherwise_refused(make):
    reference, theirs = stock(lr=0.01)
    model = Tiny()
    ours = make(model)
    for each, optimizer in ((reference, theirs), (model, ours)):
        train(each, optimizer, range(2))
        optimizer.state.clear()
        train(each, optimizer, range(2))
    assert_close(model, reference)
    with pytest.raises(mpx.Error, match="consolidate_state_dict"):
        ours.state[model.hidden.weight]
    ours.state = {}
    with pytest.raises(mpx.Error, match=r"state\.clear"):
        train(model, ours, [0])


def test_distributed_checkpoint_takes_no_step_of_its_own(make):
    from torch.distributed.checkpoint import state_dict

    model = Tiny()
    optimizer = make(model)
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    optimizer.consolidate_state_dict()
    saved = state_dict.get_optimizer_state_dict(model, optimizer)
    assert saved["state"]["hidden.weight"]["step"] == 2
    loads = []
    optimizer.register_load_state_dict_post_hook(loads.append)
    state_dict.set_optimizer_state_dict(
        model, optimizer, saved, options=state_dict.StateDictOptions(strict=False)
    )
    assert loads == [optimizer]


def test_a_numpy_schedule_is_saved(comm, make, folder):
    optimizer = make(Tiny())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(1.0))
    optimizer.save_checkpoint(folder, extra=schedule.state_dict())
    other = make(Tiny())
    assert other.load_checkpoint(folder)["_last_lr"] == [0.01 * np.cos(1.0)]
    assert other.param_groups[0]["lr"] == 0.01 * np.cos(1.0)


def test_a_scaler_of_the_whole_job_is_not_assumed_for_a_group(comm):
    model = Tiny()
    optimizer, scaler = ShardedAdamW(model.parameters(), mpx.init_single()), mpx.torch.GradScaler()
    scaler.scale(model(0)).backward()
    with pytest.raises(mpx.Error, match="the optimizer's comm"):
        scaler.step(optimizer)


def test_a_resized_parameter_is_named(make):
    model = Tiny()
    optimizer = make(model)
    model.unused.weight.data = torch.zeros(4, 3)
    with pytest.raises(mpx.Error, match="was resized"):
        train(model, optimizer, [0])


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


@pytest.mark.parametrize("in_place", [False, True])
def test_frozen_weights_loaded_on_one_rank_are_noticed(comm, make, in_place):
    model, base = Tiny(), Tiny(seed=5).frozen
    optimizer = make(model)
    if comm.rank == 0 and in_place:
        model.frozen.load_state_dict(base.state_dict())
    elif comm.rank == 0:
        model.frozen.weight.data = base.weight.data
    with pytest.raises(mpx.Error, match="reload_weights"):
        train(model, optimizer, [0])
    optimizer.reload_weights()
    train(model, optimizer, [0])
    assert torch.equal(model.frozen.weight, Tiny(seed=5).frozen.weight)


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
