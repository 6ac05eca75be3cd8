"""Micro-batches, released gradients and the other lean options."""

import weakref

import pytest
import torch
from models import Tiny, assert_close, assert_equal, stock, train

import mpx
from mpx.torch import GradScaler, ShardedAdamW

SENDING = [{}, {"overlap": True}, {"release_grads": True}]


def sharded(comm, unused=False, **options):
    model = Tiny()
    for layer in () if unused else (model.unused, model.sometimes):  # They hold the buckets up.
        layer.requires_grad_(False)
    return model, ShardedAdamW(model.parameters(), comm, bucket_cap_mb=0.001, **options)


@pytest.mark.parametrize("sending", SENDING)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("unused", [False, True])
def test_accumulate_takes_the_mean_of_the_micro_batches(comm, sending, scaled, unused):
    reference, theirs = stock(eps=0.1)
    model, ours = sharded(comm, unused, eps=0.1, state="fp32", max_grad_norm=0.1, **sending)
    scaler = GradScaler(comm, init_scale=24, growth_interval=1, enabled=scaled)
    for step, pieces in enumerate([3, 1, 0, 4, 2]):
        for piece in range(max(pieces, 1)):
            (reference(10 * step + piece) / max(pieces, 1)).backward()
            scaler.scale(model(10 * step + piece)).backward()
            if pieces and (step, piece) != (4, 1):  # The last may be left to the step.
                ours.accumulate()
                assert all(p.grad is None for p in model.parameters())
        if not unused:
            reference.module.sometimes.zero_grad()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        theirs.step()
        scaler.step(ours)
        scaler.update()
        assert ours.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        theirs.zero_grad()
        ours.zero_grad()
    assert_close(model, reference)


def test_gradients_are_freed_during_the_backward_pass_and_change_no_bit(comm):
    layers = [torch.nn.Parameter(torch.ones(1000)) for _ in range(8)]
    made, alive = [], []

    def note(parameter):
        alive.append(sum(not storage.expired() for storage in made))
        made.append(
            torch.multiprocessing.reductions.StorageWeakRef(parameter.grad.untyped_storage())
        )

    for layer in layers:
        layer.register_post_accumulate_grad_hook(note)
    optimizer = ShardedAdamW(layers, comm, release_grads=True, bucket_cap_mb=0.001)
    sum(layer.square().sum() for layer in layers).backward()
    assert len(alive) == 8 and max(alive) <= 1
    assert all(layer.grad is None for layer in layers)
    optimizer.step()

    kept, released = sharded(comm), sharded(comm, release_grads=True)
    for pair in kept, released:
        train(*pair, range(4))
    assert_equal(released[0], kept[0])


@pytest.mark.parametrize("accumulate", [False, True])
def test_no_released_gradient_is_lost_to_a_load_or_a_thaw(comm, accumulate):
    def run(**options):
        model, optimizer = sharded(comm, state="fp32", **options)
        before_step = optimizer.accumulate if accumulate else lambda: None
        train(model, optimizer, range(2), before_step)
        optimizer.consolidate_state_dict()
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, range(2, 4), before_step)
        model.frozen.requires_grad_(True)
        train(model, optimizer, range(4, 6), before_step)
        return model

    assert_close(run(release_grads=True), run())


def test_a_second_backward_pass_needs_accumulate_or_no_sync(comm):
    model, optimizer = sharded(comm, release_grads=True)
    model(0).backward()
    model(1).backward()
    with pytest.raises(mpx.Error, match="call accumulate"):
        optimizer.step()
    model(5).backward()
    with pytest.raises(mpx.Error, match="call discard"):
        optimizer.zero_grad()
    optimizer.discard()
    assert_equal(model, Tiny())

    reference, plain = sharded(comm)
    for each, stepper in (model, optimizer), (reference, plain):
        with stepper.no_sync():
            each(0).backward()
        each(1).backward()
        stepper.step()
    assert_equal(model, reference)


@pytest.mark.parametrize("sending", SENDING)
def test_only_discard_drops_a_micro_batch(comm, folder, sending):
    weights = torch.nn.Parameter(torch.ones(256))
    optimizer = ShardedAdamW([weights], comm, **sending)

    def backward(norm):
        (weights * norm / 16).sum().backward()

    backward(float("nan"))
    optimizer.accumulate()
    if comm.rank == 0:
        backward(100)
    optimizer.discard()
    for norm in 5, 3, 1:
        backward(norm)
        optimizer.save_checkpoint(folder)
        optimizer.accumulate()
        optimizer.zero_grad()
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(3)

    backward(4)
    optimizer.accumulate()
    with pytest.raises(mpx.Error, match="no parameter has a gradient on any rank"):
        optimizer.accumulate()


def test_a_step_warns_once_of_weights_at_the_floor(comm, recwarn):
    for state, share in ("fp8", 127 / 128), ("adaptive8", 0):
        weights = torch.nn.Parameter(torch.zeros(1280))
        weights.grad = torch.where(torch.arange(1280) % 128 == 0, 1e3, 1e-4)
        optimizer = ShardedAdamW([weights], comm, state=state)
        for _ in range(10):
            optimizer.step()
        assert optimizer.last_step.stalled_fraction == pytest.approx(share)
    assert ["adaptive8" in str(each.message) for each in recwarn] == [True]


def test_repartitioning_holds_one_parameters_state_at_a_time(comm, monkeypatch):
    model, optimizer = sharded(comm)
    train(model, optimizer, range(3))
    shards, gathered, most = optimizer._plan.shards, [], []
    gather = shards.gather

    def counting(*arguments):
        state = gather(*arguments)
        gathered.extend(weakref.ref(state[key]) for key in state if key == "exp_avg")
        most.append(sum(each() is not None for each in gathered))
        return state

    monkeypatch.setattr(shards, "gather", counting)
    model.frozen.requires_grad_(True)
    train(model, optimizer, range(3, 4))
    assert len(gathered) == 3 and max(most) <= 2
