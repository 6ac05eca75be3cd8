"""Comparing replicas, and PyTorch's profiler."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import mpx


def test_compare_names_the_odd_rank(comm):
    tensors = [torch.arange(5), torch.ones(1000, dtype=torch.bfloat16)]
    assert comm.compare(tensors) is None
    assert comm.compare(torch.nn.BatchNorm1d(3).state_dict().values()) is None
    assert comm.compare(iter([torch.ones(0), torch.eye(3)[:, 0], torch.eye(3).numpy().T])) is None
    if comm.rank == 1:
        tensors[1][999] = 2
    found = comm.compare(tensors)
    assert (found.indices, found.outlier_ranks) == ([1], [1] if comm.size > 2 else [0, 1])
    assert "buffer 1 differs" in found.message
    with pytest.raises(mpx.Error, match=r"rank 0: .*a str is no tensor"):
        comm.compare("text" if comm.rank == 0 else tensors)


def test_a_flipped_bit_stops_a_step_and_a_save(comm, folder):
    model = torch.nn.Linear(8, 8)
    optimizer = mpx.torch.ShardedAdamW(model.named_parameters(), comm, compare_every=1)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.compare_weights()
    if comm.rank == 1:
        model.bias.detach().numpy().view("uint8")[5] ^= 1  # PyTorch does not see it.
    weight = model.weight.detach().clone()
    for call in (
        optimizer.step,
        optimizer.compare_weights,
        optimizer.consolidate_state_dict,
        lambda: optimizer.save_checkpoint(folder),
    ):
        with pytest.raises(mpx.Error, match="parameter 'bias' differs") as caught:
            call()
        assert caught.value.code == "mismatch"
    assert torch.equal(model.weight, weight) and not list(folder.iterdir())
    optimizer.reload_weights()
    optimizer.step()
    assert optimizer.last_step.applied


def test_the_profiler_shows_calls_and_a_steps_phases(comm):
    model = torch.nn.Linear(8, 8)
    optimizer = mpx.torch.ShardedAdamW(model.parameters(), comm)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        comm.broadcast(torch.ones(4))
        comm.allreduce(torch.ones(4), async_op=True).wait()
        optimizer.step()
    comm.barrier()
    parents = {(event.name, getattr(event.cpu_parent, "name", None)) for event in profiler.events()}
    step = "Optimizer.step#ShardedAdamW.step"
    assert parents >= {
        ("mpx::broadcast", None),
        ("mpx::allreduce (async)", None),
        *((f"mpx::step::{phase}", step) for phase in ("reduce", "agree", "update", "gather")),
        ("mpx::reduce_scatter", "mpx::step::reduce"),
        ("mpx::allgather", "mpx::step::gather"),
    }
    assert ("mpx::barrier", None) not in parents
