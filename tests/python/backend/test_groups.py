"""Groups, their options, and how they end."""

import json
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import mpx


def sum_of(value, group=None, dtype=torch.float32):
    tensor = torch.full((256,), value, dtype=dtype)
    dist.all_reduce(tensor, group=group)
    return tensor[0].item()


def test_subgroups_and_pairs(rank, size):
    ends = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        assert sum_of(rank + 1, ends) == size + 1
    for backend in ("cpu:mpx,cuda:gloo", "cpu:gloo,cuda:mpx"):
        group = dist.new_group(backend=backend)
        assert group._get_backend(torch.device("cpu")).name() == backend[4:].partition(",")[0]
        assert sum_of(1, group) == size


@pytest.mark.skipif(torch.__version__ < "2.15", reason="this PyTorch splits only groups of GPUs")
def test_a_split(rank, size):
    part = dist.split_group(split_ranks=[[0], list(range(1, size))])
    assert sum_of(1, part) == (1 if rank == 0 else size - 1)


def test_a_group_that_is_not_used_has_no_communicator(rank, size):
    def mappings():
        with open("/proc/self/maps") as lines:
            return sum("memfd:mpx" in line for line in lines)

    before = mappings()
    group = dist.new_group()
    if rank < 2:  # The other ranks do not take part.
        (dist.send if rank == 0 else dist.recv)(torch.ones(1), 1 - rank, group)
    assert mappings() == before
    sum_of(1, group)
    assert rank == 2 or mappings() > before
    dist.destroy_process_group(group)
    assert mappings() == before


def test_dtensors_on_a_mesh(size):
    mesh, whole = init_device_mesh("cpu", (size,)), torch.arange(35.0).view(7, 5)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert rows.redistribute(mesh, [Shard(1)]).full_tensor().equal(whole)
    product = rows.t() @ rows
    assert product.placements == (Partial(),)
    for placement in (Replicate(), Shard(0)):
        assert product.redistribute(mesh, [placement]).full_tensor().equal(whole.t() @ whole)


def test_the_accumulator_and_the_wire_are_options_and_variables(rank, size, monkeypatch):
    every = torch.randint(1000, (size, 512), generator=torch.Generator().manual_seed(0)).float()

    def error(**options):
        tensor = every[rank].clone()
        pg_options = mpx.torch.BackendOptions(**options) if options else None
        dist.all_reduce(tensor, group=dist.new_group(pg_options=pg_options))
        return (tensor - every.sum(0)).norm() / tensor.norm()

    assert error() == 0
    assert 0.001 < error(accum=torch.bfloat16) < 0.005
    assert 0.01 < error(wire="fp8") < 0.05
    monkeypatch.setenv("MPX_ACCUM", " 'bf16'\r")
    assert error() == error(accum="bf16")
    assert error(accum="fp32") == 0
    monkeypatch.setenv("MPX_WIRE", "fp9")
    with pytest.raises(mpx.Error, match=r"MPX_WIRE: .*fp9"):
        dist.new_group()


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("how", ["group", "set_timeout", "call"])
def test_a_timeout_names_the_late_rank(rank, gloo, how, connected):
    second = timedelta(seconds=1)
    group = dist.new_group(timeout=second * (3 if how == "group" else 120))
    if connected:
        dist.barrier(gloo)
        sum_of(1, group)
    if how == "set_timeout":
        dist.set_timeout(second, group)
    if rank == 0:
        with pytest.raises(mpx.Error, match=r"timed out after [13] s waiting for rank"):
            dist.barrier(group, **({"timeout": second} if how == "call" else {}))
        assert group._get_backend(torch.device("cpu")).get_error().name == "TIMEOUT"
    dist.barrier(gloo)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("connected", [False, True])
def test_an_abort_ends_the_calls_that_wait(rank, gloo, connected):
    group = dist.new_group(timeout=timedelta(seconds=8))
    if connected:
        sum_of(1, group)
    dist.barrier(gloo)
    if rank == 0:
        works = [dist.all_reduce(torch.ones(3), group=group, async_op=True) for _ in range(2)]
        with pytest.raises(RuntimeError, match="timed out"):
            works[0].wait(timedelta(seconds=0.1))
        threading.Timer(0.1, group.abort).start()
        for work in works:
            with pytest.raises(mpx.Error) as caught:
                work.wait()
            assert caught.value.code == "aborted"
            if torch.__version__ >= "2.15":  # Older ones do not pass this call on.
                assert work.get_future_result().wait() == 2
    dist.barrier(gloo)


def test_a_rank_that_has_left_is_missed_before_the_deadline(rank, gloo):
    group = dist.new_group()
    dist.barrier(gloo)
    if rank != 1:
        with pytest.raises(RuntimeError, match=r"Connection (closed|reset)"):
            sum_of(1, group)
    dist.destroy_process_group(group)
    del group
    dist.barrier(gloo)


def test_shutting_down_finishes_the_open_calls(rank, size):
    group, tensor = dist.new_group(), torch.ones(3)
    time.sleep(0.2 * rank)
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert tensor.tolist() == [size] * 3


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.skipif(torch.__version__ < "2.15", reason="this PyTorch records only its own backends")
def test_the_flight_recorder_has_each_call(async_op):
    work = dist.all_reduce(torch.ones(7, 3), async_op=async_op)
    if async_op:
        work.get_future_result().wait()
    entry = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="mpx"))["entries"][-1]
    assert (entry["profiling_name"], entry["input_sizes"]) == ("mpx:all_reduce", [[7, 3]])
    assert (entry["retired"], entry["state"]) == (True, "completed")


def test_the_profiler_shows_an_asynchronous_call():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        dist.all_reduce(torch.ones(4), async_op=True).wait()
    assert "mpx::allreduce (async)" in {event.name for event in profiler.events()}


@pytest.mark.parametrize("connected", [False, True])
def test_a_late_rank_of_a_subgroup_is_logged(caplog, monkeypatch, connected):
    monkeypatch.setenv("MPX_WARN_AFTER", "0.2")
    group, rank = dist.new_group([1, 2]), dist.get_rank()
    if rank > 0 and connected:
        dist.barrier(group)
    dist.barrier()
    if rank == 2:
        time.sleep(1.5)
    if rank > 0:
        dist.barrier(group)
    if rank == 1:
        assert "(rank 2 of the job)" in caplog.text if connected else "for rank 1" in caplog.text
    dist.barrier()


def test_mpx_init_takes_its_ranks(size):
    assert mpx.init().size == size
