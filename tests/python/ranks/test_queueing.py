"""What a trainer on a GPU relies on, as far as the host can show it."""

import numpy as np
import pytest
import torch
from models import Tiny, assert_equal

import mpx
from mpx.torch import GradScaler, ShardedAdamW


def scaled_run(comm, lr, steps, **options):
    model = Tiny()
    optimizer = ShardedAdamW(model.parameters(), comm, lr, max_grad_norm=0.1, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = GradScaler(init_scale=48, growth_interval=2)
    seen = []
    for step in steps:
        optimizer.zero_grad()
        overflow = float("inf") if step == 3 and comm.rank == 1 else 1
        scaler.scale(model(step) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        seen.append((repr(optimizer.last_step), scaler.get_scale()))
    return model, optimizer, scaler, seen


@pytest.mark.parametrize("overlap", [False, True])
def test_a_capturable_step_has_the_bits_of_a_plain_one(comm, overlap):
    reference, _, their_scaler, expected = scaled_run(comm, 0.25, range(6))
    model, _, scaler, seen = scaled_run(
        comm, torch.tensor(0.25), range(6), capturable=True, overlap=overlap, bucket_cap_mb=0.001
    )
    assert seen == expected
    assert [scale for _, scale in seen] == [48, 96, 96, 48, 48, 96]
    assert_equal(model, reference)
    assert scaler.state_dict() == their_scaler.state_dict()


def test_loading_keeps_the_tensor_that_a_graph_reads_its_lr_from(comm, folder):
    lr = torch.tensor(0.25)
    _, optimizer, scaler, _ = scaled_run(comm, lr, range(1), capturable=True)
    optimizer.save_checkpoint(folder, scaler)
    lr.fill_(7)
    optimizer.load_checkpoint(folder, scaler)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.125


def test_what_a_capturable_step_cannot_do_is_refused(comm):
    first, second = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(3))
    first.grad, second.grad = torch.ones(3), torch.ones(3)
    for groups, lr, message in (
        ([{"params": [first]}, {"params": [second], "lr": 1}], torch.tensor(1.0), "of all groups"),
        ([first], torch.tensor(1.0).double(), "one fp32 on cpu"),
    ):
        with pytest.raises(mpx.Error, match=message):
            ShardedAdamW(groups, comm, lr, capturable=True).step()
    scaler = GradScaler(comm)
    scaler.step(ShardedAdamW([first], comm, capturable=True))
    with pytest.raises(mpx.Error, match="only optimizer"):
        scaler.step(torch.optim.SGD([second], 1))
    with pytest.raises(mpx.Error, match="only optimizer"):
        ShardedAdamW([second], comm).step(scaler=scaler)
    with pytest.raises(mpx.Error, match="moved the scale already"):
        scaler.update(4.0)


def test_the_state_of_a_captured_step_stays_where_it_is_and_is_never_stale(comm):
    model, optimizer, _, _ = scaled_run(comm, torch.tensor(0.25), range(1), capturable=True)
    optimizer._plan.captured = True
    optimizer.consolidate_state_dict()
    saved = optimizer.state_dict()
    with pytest.raises(mpx.Error, match="graph has captured"):
        optimizer.load_state_dict(saved)
    optimizer._plan.shards.core.try_queue_step(True, None, None, 0)  # As a replay does.
    with pytest.raises(mpx.Error, match="consolidate_state_dict"):
        optimizer.state_dict()
    model.frozen.requires_grad_(True)
    with pytest.raises(mpx.Error, match="graph has captured"):
        optimizer.step()


def test_groups_that_share_an_lr_refuse_to_load_different_ones(comm):
    def groups(**second):
        return [{"params": [torch.nn.Parameter(torch.ones(3))], **own} for own in ({}, second)]

    optimizer = ShardedAdamW(groups(), comm, torch.tensor(0.5), capturable=True)
    with pytest.raises(mpx.Error, match="different learning rates"):
        optimizer.load_state_dict(torch.optim.AdamW(groups(lr=0.1)).state_dict())


def test_buckets_leave_on_a_stream_of_their_own_that_the_step_joins(comm, monkeypatch):
    waits, senders = [], []
    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda *pair: waits.append(pair))
    model, compute = Tiny(), torch.cpu.current_stream()
    optimizer = ShardedAdamW(model.parameters(), comm, overlap=True, bucket_cap_mb=0.001)
    shards = optimizer._plan.shards
    monkeypatch.setattr(shards, "stream", lambda: senders.append(torch.cpu.current_stream()) or 0)
    model(0).backward()
    optimizer.step()
    side = senders[0]
    buckets = senders.count(side)
    assert side is not compute
    assert buckets > 1
    assert senders[buckets:] == [compute]
    assert waits == [(side, compute)] * buckets + [(compute, side)]


def test_a_status_gathers_the_flags_of_calls(comm):
    status, values = mpx.Status(comm), torch.ones(3)
    comm.allreduce(values, status=status)
    assert not status.found_inf()
    values[0] = float("inf")
    for call in (
        lambda: comm.allreduce(values, status=status, async_op=True),
        lambda: comm.broadcast(values, check_inf=True, status=status),
        lambda: comm.allgather(values, torch.empty(3 * comm.size), check_inf=True, status=status),
    ):
        call().wait()
        comm.allreduce(torch.ones(3), status=status)
        assert status.found_inf()
        status.reset()
        assert not status.found_inf()


def test_an_array_on_a_gpu_is_asked_to_order_the_stream(comm):
    class OnAGpu:
        dtype = "float32"

        def __init__(self):
            self.values, self.streams = np.ones(4, np.float32), set()

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream=None):
            self.streams.add(stream)
            return self.values.__dlpack__()

    given, out = OnAGpu(), OnAGpu()
    comm.allreduce(given, out)
    assert given.streams == out.streams == {1}


def test_a_disabled_scaler_connects_only_when_an_optimizer_takes_it(comm, folder):
    if comm.rank == 0:  # A collective would hang here.
        GradScaler(enabled=False).update()
    optimizer = ShardedAdamW(Tiny().parameters(), comm)
    optimizer.save_checkpoint(folder, GradScaler(enabled=False), extra=3)
    assert optimizer.load_checkpoint(folder, GradScaler(enabled=False)) == 3
