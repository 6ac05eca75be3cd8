"""Every operation, against arithmetic in fp64 or against Gloo."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import mpx

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
OTHERS = [torch.float64, torch.int64, torch.int16, torch.bool, torch.complex64]


def values(rank, dtype, count=600):
    """Multiples of 1/64, whose sums are exact in fp32 and not in the narrow types."""
    whole = torch.randint(-2000, 2000, (count,), generator=torch.Generator().manual_seed(rank))
    return (whole / 64 if dtype.is_floating_point else whole).to(dtype)


def rounded_once(dtype, size, combine=sum, count=600):
    return combine([values(r, dtype, count).double() for r in range(size)]).to(dtype)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.contiguous().view(torch.uint8).equal(expected.contiguous().view(torch.uint8))


def finish(work):
    assert work is None or work.wait()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_sum_is_rounded_once(rank, size, dtype, async_op):
    expected = rounded_once(dtype, size)
    tensor = values(rank, dtype)
    finish(dist.all_reduce(tensor, async_op=async_op))
    assert_same(tensor, expected)

    tensor = values(rank, dtype)
    finish(dist.reduce(tensor, size - 1, async_op=async_op))
    assert_same(tensor, expected if rank == size - 1 else values(rank, dtype))

    part = torch.empty(600 // size, dtype=dtype)
    finish(dist.reduce_scatter_tensor(part, values(rank, dtype), async_op=async_op))
    assert_same(part, expected.chunk(size)[rank])

    counts = [600 - size + 1] + [1] * (size - 1)
    part = torch.empty(counts[rank], dtype=dtype)
    finish(dist.reduce_scatter(part, list(values(rank, dtype).split(counts)), async_op=async_op))
    assert_same(part, expected.split(counts)[rank])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.float64])
def test_every_op(rank, size, dtype):
    for op, combine in [
        (ReduceOp.AVG, lambda all: sum(all) / size),
        (ReduceOp.MAX, lambda all: torch.stack(all).amax(0)),
        (ReduceOp.MIN, lambda all: torch.stack(all).amin(0)),
        (ReduceOp.PRODUCT, lambda all: torch.stack(all).prod(0)),
        (ReduceOp.PREMUL_SUM(rank + 1.0), lambda all: sum(x * r for r, x in enumerate(all, 1))),
    ]:
        tensor = values(rank, dtype)
        dist.all_reduce(tensor, op, async_op=True).wait()
        expected = rounded_once(dtype, size, combine).double()
        torch.testing.assert_close(
            tensor.double(), expected, rtol=torch.finfo(dtype).eps * 2, atol=0
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, *OTHERS])
def test_copies_take_any_dtype(rank, size, dtype):
    own, every = values(rank, dtype), [values(r, dtype) for r in range(size)]
    flat, listed = torch.empty(600 * size, dtype=dtype), [torch.empty_like(own) for _ in every]
    dist.all_gather_into_tensor(flat, own)
    assert_same(flat, torch.cat(every))
    dist.all_gather(listed, own)
    assert_same(torch.cat(listed), torch.cat(every))
    uneven = [torch.empty(r, dtype=dtype) for r in range(size)]
    dist.all_gather(uneven, own[:rank])
    assert_same(torch.cat(uneven), torch.cat([x[:r] for r, x in enumerate(every)]))

    received = own.clone()
    dist.broadcast(received, 1)
    assert_same(received, every[1])
    dist.scatter(received, every if rank == 0 else None)
    assert_same(received, own)
    gathered = [torch.empty_like(own) for _ in every] if rank == 1 else None
    dist.gather(own, gathered, 1)
    assert_same(torch.cat(gathered or every), torch.cat(every))
    dist.all_to_all_single(received, own)
    assert_same(received, torch.cat([x.chunk(size)[rank] for x in every]))
    ring = [
        dist.P2POp(dist.isend, own, (rank + 1) % size),
        dist.P2POp(dist.irecv, received, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_same(received, every[rank - 1])


def test_tensors_need_not_be_contiguous_or_plain(rank, size):
    expected = rounded_once(torch.float32, size).view(20, 30)
    matrix = values(rank, torch.float32).view(20, 30)
    weights = torch.nn.Parameter(matrix.t().contiguous().t() if rank == 0 else matrix.clone())
    with torch.inference_mode():
        columns = matrix.clone()[:, ::2]
    for tensor, right in ((weights, expected), (columns, expected[:, ::2])):
        dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.equal(right)
    for tensor, right in (
        (torch.tensor(1.0), size),
        (torch.tensor(1), size),
        (torch.eye(2).to_sparse(), 2 * size),
    ):
        dist.all_reduce(tensor)
        assert tensor.sum() == right
    dist.all_reduce(torch.empty(0))


def test_objects_and_coalescing(rank, size):
    every = [None] * size
    dist.all_gather_object(every, {"rank": "x" * rank})
    assert every == [{"rank": "x" * r} for r in range(size)]
    tensors = [values(rank, torch.bfloat16, count) for count in (5, 600)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    for tensor in tensors:
        assert_same(tensor, rounded_once(torch.bfloat16, size, count=len(tensor)))


def test_calls_run_in_order_whoever_runs_them(rank, size):
    tensor, other = torch.ones(size * 100_000), torch.empty(size * 100_000)
    works = []
    for _ in range(5):
        works.append(dist.all_reduce(tensor, async_op=True))
        works.append(dist.all_to_all_single(other, tensor, async_op=True))
        works.append(dist.all_reduce(other, async_op=True))
        works.append(dist.all_to_all_single(tensor, other, async_op=True))
    dist.barrier()
    if torch.__version__ >= "2.15":  # Older ones do not pass this call on.
        assert all(work.is_completed() for work in works)
    assert tensor.unique().tolist() == [size**10]
    dist.all_to_all_single(other.zero_(), tensor, async_op=True)
    dist.all_reduce(other, ReduceOp.MIN)
    assert other.equal(tensor)


def test_a_futures_callback_may_wait_for_a_call_of_its_own(size):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(torch.ones(1_000_000), async_op=True).get_future().then(again)
    assert future.wait().unique().tolist() == [size**2]


def test_ranks_that_disagree_get_a_named_error_and_go_on(rank, size):
    odd = rank == 1
    for call, message in [
        (lambda: dist.all_reduce(torch.ones(3 + odd)), "count differs: .*rank 1 has 4"),
        (
            lambda: dist.all_reduce(torch.ones(3, dtype=torch.half if odd else torch.bfloat16)),
            "dtype differs",
        ),
        (
            lambda: dist.all_reduce(torch.ones(3), ReduceOp.MAX if odd else ReduceOp.SUM),
            "op differs",
        ),
        (lambda: dist.barrier() if odd else dist.broadcast(torch.ones(3), 0), "collective differs"),
        (
            lambda: dist.all_gather([torch.ones(3)] * (size + odd), torch.ones(3)),
            "rank 1: .*the list has",
        ),
        (lambda: dist.all_reduce(torch.ones(3 + odd), async_op=True).wait(), "count differs"),
    ]:
        with pytest.raises(mpx.Error, match=message):
            call()
    with pytest.raises(RuntimeError, match="count differs"):
        dist.all_reduce(torch.ones(3 + odd), async_op=True).get_future().wait()
    dist.barrier()
