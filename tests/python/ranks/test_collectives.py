import gc
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist

import mpx

FLOATS = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
]


def inputs(comm, count, dtype):
    return [
        torch.randn(count, generator=torch.Generator().manual_seed(r)).to(dtype)
        for r in range(comm.size)
    ]


def tree_sum(tensors):
    """The contract's order for up to 3 ranks."""
    return sum((tensor.float() for tensor in tensors[1:]), tensors[0].float())


def test_the_launcher_gave_all_ranks(comm):
    assert (comm.rank, comm.size) == (dist.get_rank(), dist.get_world_size())
    assert comm.size > 1
    assert comm.device == "cpu"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [5, 300_001])
def test_a_mean_is_rounded_once_in_place(comm, dtype, count):
    every = inputs(comm, count, dtype)
    tensor = every[comm.rank].clone()
    assert not comm.allreduce(tensor, op="mean").found_inf()
    expected = (tree_sum(every) * (1 / comm.size)).to(dtype)
    assert torch.equal(tensor.view(torch.uint8), expected.view(torch.uint8))


def test_out_accum_scale_and_wire(comm):
    every = inputs(comm, 1000, torch.bfloat16)
    tensor, out = every[comm.rank].clone(), torch.empty(1000)
    comm.allreduce(tensor, out=out, scale=0.25)
    assert torch.equal(out, tree_sum(every) * 0.25)
    assert torch.equal(tensor, every[comm.rank])
    comm.allreduce(tensor, out=out, accum=torch.bfloat16)
    assert torch.equal(out, sum(every[1:], every[0]).float())
    comm.allreduce(tensor, out=out, wire="int8")
    assert 0 < (out - tree_sum(every)).norm() / out.norm() < 0.02


def test_error_feedback_cancels_the_wires_error(comm):
    every = inputs(comm, 1000, torch.float32)
    feedback, outs = mpx.ErrorFeedback(), torch.empty(50, 1000)
    for out in outs:
        comm.allreduce(every[comm.rank], out, wire="fp8", feedback=feedback)
    assert (outs.mean(0) - tree_sum(every)).norm() * 10 < (outs[0] - tree_sum(every)).norm()


def test_one_ranks_inf_is_every_ranks_flag(comm):
    tensor = torch.tensor([1.0, float("inf") if comm.rank == 1 else 1.0])
    assert comm.allreduce(tensor).found_inf()
    assert comm.allreduce(torch.full((3,), 60000, dtype=torch.float16)).found_inf()


def test_numpy_arrays_lists_and_buffers(comm):
    n = comm.size
    arrays = [
        np.ones((2, 3), np.float32),
        np.ones(4, ml_dtypes.bfloat16),
        np.ones((), np.float16),
        np.ones(0, np.float32),
    ]
    comm.allreduce(arrays)
    assert all((array == n).all() for array in arrays)
    codes = np.full(4, 0x38, np.uint8)  # 1 in e4m3fn
    codes.flags.writeable = False
    out = np.empty(4, np.float32)
    comm.allreduce(mpx.Buffer(codes, "e4m3fn", multiplier=comm.rank + 1), out)
    assert (out == n * (n + 1) / 2).all()


def test_scatter_gather_and_broadcast(comm):
    counts = [3, 0, 5][: comm.size]
    whole = torch.arange(sum(counts), dtype=torch.float32)
    shard = torch.empty(counts[comm.rank])
    comm.reduce_scatter(whole, shard, counts=counts)
    assert torch.equal(shard, whole.split(counts)[comm.rank] * comm.size)
    gathered = torch.empty_like(whole, dtype=torch.bfloat16)
    comm.allgather(shard, gathered, counts=counts)
    assert torch.equal(gathered.float(), whole * comm.size)
    number = torch.tensor([comm.rank], dtype=torch.int32)
    comm.broadcast(number, 1)
    assert number.item() == 1


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda t: t.t(), {}, "not contiguous"),
        (lambda t: t[:, ::2], {}, "not contiguous"),
        (lambda t: t.double(), {}, "float64"),
        (lambda t: t.to_sparse(), {}, "only dense"),
        (lambda t: t.tolist(), {}, "no tensor or array"),
        (lambda t: np.broadcast_to(t.numpy(), t.shape), {}, "read-only"),
        (lambda t: mpx.Buffer(t, "bf16"), {}, "4 bytes"),
        (lambda t: t[0], {}, "count differs"),
        (lambda t: t, {"op": "median"}, "median"),
        (lambda t: t, {"scale": "big"}, "wrong type"),
    ],
)
def test_one_ranks_mistake_is_every_ranks_error(comm, spoil, options, message):
    tensor = torch.ones(4, 4)
    with pytest.raises(mpx.Error, match=message):
        comm.allreduce(spoil(tensor), **options) if comm.rank == 1 else comm.allreduce(tensor)
    assert (tensor == 1).all()
    comm.allreduce(tensor)
    assert (tensor == comm.size).all()


def test_autograd_notices_the_write(comm):
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    comm.allreduce(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_asynchronous_call_overlaps_and_keeps_its_tensors(comm):
    out = torch.zeros(1 << 20)
    if comm.rank != 0:
        dist.barrier()
    result = comm.allreduce(torch.ones(1 << 20), out, async_op=True)
    if comm.rank == 0:
        assert not result.ready()
        gc.collect()
        torch.full((1 << 20,), 7.0)  # Would take the input's memory, had it been freed.
        dist.barrier()
    while not result.ready():
        time.sleep(0.001)
    assert (out == comm.size).all()


def test_an_asynchronous_error_is_never_lost(comm):
    result = comm.allreduce(torch.ones(comm.rank + 1), async_op=True)
    with pytest.raises(mpx.Error, match="count differs") as caught:
        result.wait()
    assert caught.value.code == "mismatch"
    comm.allreduce(torch.ones(comm.rank + 1), async_op=True)
    with pytest.raises(mpx.Error, match="nobody waited"):
        comm.barrier()
    comm.barrier()


def test_other_threads_run_while_it_waits(comm):
    waiting = threading.Event()

    def let_the_others_come():
        waiting.wait()
        time.sleep(0.05)
        dist.barrier()

    thread = threading.Thread(target=let_the_others_come)
    thread.start()
    waiting.set()
    if comm.rank != 0:
        thread.join()
    tensor = torch.ones(1)
    comm.allreduce(tensor)
    thread.join()
    assert tensor.item() == comm.size


def test_a_process_group_is_a_subset(comm):
    members = [0, comm.size - 1]
    group = dist.new_group(members)
    if comm.rank not in members:
        with pytest.raises(mpx.Error, match="only a group's members"):
            mpx.init(group)
        return
    for algorithm in ("auto", "direct", "doubling"):
        subset = mpx.init(group, algorithm=algorithm)
        tensor = torch.full((400_000,), comm.rank + 1.0)
        subset.allreduce(tensor)
        assert (subset.size, subset.rank) == (2, members.index(comm.rank))
        assert (tensor == comm.size + 1).all()


def test_a_late_rank_is_named(comm):
    hasty = mpx.init(timeout=1, algorithm="direct")
    if comm.rank == 0:
        with pytest.raises(mpx.Error, match=r"timed out after 1 s waiting for rank \d") as caught:
            hasty.barrier()
        assert caught.value.code == "timeout"
        with pytest.raises(mpx.Error, match="failed earlier"):
            hasty.barrier()
    group = dist.new_group()
    if comm.rank == 0:
        with pytest.raises(mpx.Error, match="waiting for rank 1"):
            mpx.init(group, timeout=0.2)
    dist.barrier()
