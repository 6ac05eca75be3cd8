"""Training on CUDA tensors. What needs no more of CUDA runs on the host too, to test the test."""

import os

import pytest
import torch
from models import assert_equal, from_all_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpx
from mpx.torch import GradScaler, ShardedAdamW

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
BUSY = 1 << 30  # Cycles: about half a second.


@pytest.fixture(scope="module")
def gpu(comm):
    """The ranks may all share one."""
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", comm.rank)) % torch.cuda.device_count())
    return mpx.init(algorithm="peer", ranks_per_host=0)


@pytest.fixture(params=["host", pytest.param("gpu", marks=needs_gpu)])
def ranks(request, comm):
    return comm if request.param == "host" else request.getfixturevalue("gpu")


class Linear(nn.Module):
    """Its gradients are its input, on any device. So the host's bits are the reference."""

    def __init__(self, device):
        super().__init__()
        start = torch.randn(4, 70_000, generator=torch.Generator().manual_seed(0))
        self.rows = nn.ParameterList(row.bfloat16().to(device) for row in start)

    def forward(self, x):
        return sum((row * x[i]).float().sum() for i, row in enumerate(self.rows))


def batch(ranks, step):
    x = torch.randn(4, 70_000, generator=torch.Generator().manual_seed(10 * step + ranks.rank))
    if step == 3 and ranks.rank == 1:
        x[2, 5] = torch.inf
    return x.bfloat16().to(ranks.device)


class Trainer:
    def __init__(self, ranks, **options):
        self.model = Linear(ranks.device)
        self.lr = torch.tensor(0.25, device=ranks.device)
        self.optimizer = ShardedAdamW(
            self.model.parameters(), ranks, self.lr, max_grad_norm=1, bucket_cap_mb=0.2, **options
        )
        self.scaler = GradScaler(init_scale=16, growth_interval=2)

    def step(self, x):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(x)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.lr.mul_(0.5)

    def expect_the_hosts_bits(self, comm, steps):
        reference = Trainer(comm)
        for step in range(steps):
            reference.step(batch(comm, step))
        assert self.optimizer.last_step == reference.optimizer.last_step
        assert self.scaler.state_dict() == reference.scaler.state_dict()
        assert self.scaler.state_dict()["overflows"] == 1
        assert_equal(self.model.cpu(), reference.model)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_training_has_the_hosts_bits(comm, ranks, overlap, capturable):
    trainer = Trainer(ranks, overlap=overlap, capturable=capturable)
    for step in range(6):
        trainer.step(batch(ranks, step))
    trainer.expect_the_hosts_bits(comm, 6)


def test_the_hook_gives_the_exact_mean(ranks):
    model = DistributedDataParallel(Linear(ranks.device), bucket_cap_mb=0.2)
    model.register_comm_hook(mpx.torch.HookState(ranks), mpx.torch.allreduce_hook)
    for step in range(3):
        model.zero_grad()
        model(batch(ranks, step)).backward()
        every = [x.float() for x in from_all_ranks(batch(ranks, step).cpu())]
        expected = (sum(every[1:], every[0]) * (1 / ranks.size)).bfloat16()
        assert torch.equal(torch.stack([p.grad for p in model.parameters()]).cpu(), expected)


@needs_gpu
@pytest.mark.parametrize("overlap", [False, True])
def test_a_gpu_replays_a_graph_of_the_whole_step(comm, gpu, overlap):
    trainer = Trainer(gpu, overlap=overlap, capturable=True)
    x, side = batch(gpu, 0), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for step in range(2):
            trainer.step(x.copy_(batch(gpu, step)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        trainer.step(x)
    for step in range(2, 6):
        x.copy_(batch(gpu, step))
        graph.replay()
    trainer.expect_the_hosts_bits(comm, 6)


@needs_gpu
def test_a_capturable_step_leaves_the_gpu_behind(gpu):
    trainer, x = Trainer(gpu, overlap=True, capturable=True), batch(gpu, 0)
    for _ in range(3):
        trainer.step(x)
    torch.cuda._sleep(4 * BUSY)
    asleep = torch.cuda.current_stream().record_event()
    trainer.step(x)
    assert not asleep.query()
    assert trainer.optimizer.last_step.applied


@needs_gpu
def test_the_backward_pass_goes_on_while_a_gpu_waits_for_a_late_one(gpu):
    trainer, x = Trainer(gpu, overlap=True), batch(gpu, 0)
    for _ in range(2):
        trainer.step(x)
    if gpu.rank == 1:
        torch.cuda._sleep(8 * BUSY)
    trainer.scaler.scale(trainer.model(x)).backward()
    if gpu.rank == 0:
        torch.cuda.current_stream().synchronize()
        assert not trainer.optimizer._plan.watch._side.stream.query()
    trainer.scaler.step(trainer.optimizer)
    assert trainer.optimizer.last_step.applied


@needs_gpu
def test_a_gpu_replays_a_collective_into_its_status(gpu):
    values, status = torch.ones(1000, device=gpu.device), mpx.Status(gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        status.reset()
        gpu.allreduce(values, status=status)
    for value in (torch.inf, 2):
        values.fill_(value)
        graph.replay()
        assert status.found_inf() == (value == torch.inf)
        assert values.unique().tolist() == [value * gpu.size]


@needs_gpu
def test_cupys_and_jaxs_arrays_on_a_gpu_are_ordered(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    index = torch.cuda.current_device()
    with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True) as stream:
        values = cupy.zeros(1000, "float32")
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(BUSY)
        values += 1
        gpu.allreduce(values)
        assert set(values.tolist()) == {gpu.size}
    with jax.default_device(jax.devices()[index]):
        ones = jax.numpy.ones((4096, 4096))
        out = torch.empty(4096, 4096, device=gpu.device)
        gpu.allreduce(ones @ ones, out)
    assert out.unique().tolist() == [4096 * gpu.size]


@needs_gpu
def test_pytorchs_cache_is_released_when_a_gpu_runs_out(gpu):
    if gpu.rank == 0:
        alone = mpx.init_single(device=gpu.device)
        weights = nn.Parameter(torch.zeros(1 << 28, device=gpu.device))
        torch.empty(torch.cuda.mem_get_info()[0] - (1 << 29), dtype=torch.uint8, device=gpu.device)
        assert torch.cuda.mem_get_info()[0] < 1 << 30
        assert ShardedAdamW([weights], alone).memory().total > 1 << 30
    gpu.barrier()
