import copy

import pytest
import torch
from models import Tiny, assert_close, from_all_ranks, stock, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpx


def hooked(model, state, **options):
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.001, **options)
    ddp.register_comm_hook(state, mpx.torch.allreduce_hook)
    return ddp


@pytest.mark.parametrize("as_view", [False, True])
def test_it_trains_as_ddp_does(comm, as_view):
    reference, theirs = stock(lr=0.01)
    model = hooked(
        Tiny(),
        mpx.torch.HookState(comm),
        find_unused_parameters=True,
        gradient_as_bucket_view=as_view,
    )
    ours = torch.optim.AdamW(model.parameters(), lr=0.01)
    calls = comm.counters().calls
    for step in range(4):
        train(reference, theirs, [step])
        train(model, ours, [step])
        for a, b in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(a.grad, b.grad)
    assert comm.counters().calls - calls > 4
    assert_close(copy.deepcopy(model), reference)


def test_bf16_gradients_are_rounded_once(comm):
    layer = nn.Linear(500, 1, bias=False).bfloat16()
    x = torch.randn(500, generator=torch.Generator().manual_seed(comm.rank)).bfloat16()
    model = hooked(layer, mpx.torch.HookState(comm))
    model(x).backward()
    every = [each.float() for each in from_all_ranks(x)]
    assert torch.equal(
        layer.weight.grad[0], (sum(every[1:], every[0]) * (1 / comm.size)).bfloat16()
    )


class Scale:
    value = 1.0

    def get_scale(self):
        return self.value


class Sum(nn.Module):
    """The gradient of parameter i is row i of the input."""

    def __init__(self):
        super().__init__()
        self.rows = nn.ParameterList(torch.zeros(300) for _ in range(4))

    def forward(self, x):
        return sum((row * given).sum() for row, given in zip(self.rows, x, strict=True))


def test_feedback_survives_new_buckets_a_new_scale_and_a_skipped_step(comm):
    x = torch.randn(4, 300, generator=torch.Generator().manual_seed(comm.rank))
    exact = torch.stack(from_all_ranks(x)).mean(0)

    def errors(skip_at):
        scale = Scale()
        state = mpx.torch.HookState(comm, wire="fp8", error_feedback=True, scaler=scale)
        model, found = hooked(Sum(), state), []
        for step in range(60):
            scale.value = 1024.0 if step % 2 else 1.0
            if step == skip_at:
                spoiled = x * 1000
                spoiled[0, 0] = float("inf") if comm.rank == 0 else 0
                model(spoiled).backward()
                assert state.found_inf()
            model.zero_grad()
            (model(x) * scale.value).backward()
            assert not state.found_inf()
            found.append(torch.stack([p.grad for p in model.parameters()]) / scale.value - exact)
        return torch.stack(found)

    clean = errors(None)
    assert clean[1:].mean(0).norm() * 10 < clean[0].norm()
    assert torch.equal(errors(30), clean)


def test_an_error_comes_out_of_backward(comm):
    model = hooked(
        nn.Linear(4, 1), mpx.torch.HookState(comm, wire="bf16" if comm.rank else "exact")
    )
    with pytest.raises(RuntimeError, match="wire differs"):
        model(torch.ones(4)).backward()
    comm.barrier()
