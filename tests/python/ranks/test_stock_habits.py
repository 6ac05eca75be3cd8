"""What stock PyTorch takes, ShardedAdamW, the hook and the scaler take too."""

import copy
import pickle

import pytest
import torch
from models import Tiny, assert_close, assert_equal, stock, train
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import mpx
from mpx.torch import GradScaler, ShardedAdamW


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_join(comm, overlap, scaled):
    def run(joins):
        model, scaler = Tiny(), GradScaler(comm, enabled=scaled)
        optimizer = ShardedAdamW(
            model.parameters(), comm, 0.1, overlap=overlap, bucket_cap_mb=0.001
        )
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with Join([optimizer], enable=joins):
            for step in range(2 + comm.rank if joins else 1 + comm.size):
                optimizer.zero_grad()
                if step < 2 + comm.rank:
                    scaler.scale(model(step)).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
        return model

    assert_equal(run(joins=True), run(joins=False))


class Wide(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(6, 50, dtype=dtype).t())
        self.bias = nn.Parameter(torch.randn(3))

    def forward(self, step):
        generator = torch.Generator().manual_seed(10 * step + torch.distributed.get_rank())
        x = torch.randn(50, 6, dtype=self.weight.dtype, generator=generator)
        return (self.weight - x).abs().square().sum() + self.bias.square().sum()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
def test_fp64_and_complex_parameters(comm, folder, dtype):
    if dtype.is_complex and torch.__version__ < "2.9":
        pytest.skip("this PyTorch's DDP, the reference, takes no complex numbers")
    reference, model = DistributedDataParallel(Wide(dtype)), Wide(dtype)
    theirs = torch.optim.AdamW(reference.parameters(), 0.1)
    ours = ShardedAdamW(model.parameters(), comm, 0.1, state="fp32")
    for each, optimizer in ((reference, theirs), (model, ours)):
        train(each, optimizer, range(2))
        next(each.parameters()).detach().mul_(0.5)
        train(each, optimizer, range(2, 4))
    assert_close(model, reference)
    ours.save_checkpoint(folder)
    train(model, ours, [9])
    ours.load_checkpoint(folder)
    ours.consolidate_state_dict()
    state = ours.state_dict()
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(state)
    train(reference, theirs, [4])
    train(model, ours, [4])
    assert_close(model, reference)


def test_the_hook_and_the_scaler_take_fp64(comm):
    reference, model = (DistributedDataParallel(Wide(torch.float64)) for _ in range(2))
    model.register_comm_hook(state := mpx.torch.HookState(comm), mpx.torch.allreduce_hook)
    scaler, optimizer = GradScaler(comm), torch.optim.SGD(model.parameters(), 0.1)
    reference(0).backward()
    scaler.scale(model(0)).backward()
    scaler.unscale_(optimizer)
    torch.testing.assert_close(
        model.module.weight.grad, reference.module.weight.grad, rtol=1e-13, atol=1e-13
    )
    assert not state.found_inf()
    scaler.update()
    model.module.weight.grad[0, 0] = torch.inf if comm.rank == 0 else 0
    scaler.step(optimizer)
    assert_equal(model, reference)


def test_a_frozen_tensor_from_inference_mode(comm):
    reference, theirs = stock()
    model = Tiny()
    with torch.inference_mode():
        model.frozen.bias = nn.Parameter(model.frozen.bias + comm.rank, requires_grad=False)
    train(reference, theirs, range(2))
    train(model, ShardedAdamW(model.parameters(), comm, state="fp32"), range(2))
    assert_close(model, reference)


@pytest.mark.parametrize("overlap", [False, True])
def test_to_with_swapping(comm, overlap):
    def run(swaps):
        model = Tiny()
        optimizer = ShardedAdamW(model.parameters(), comm, overlap=overlap)
        train(model, optimizer, range(2))
        torch.__future__.set_swap_module_params_on_conversion(swaps)
        try:
            model.to(torch.bfloat16)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        train(model, optimizer, range(2, 4))
        return model

    assert_equal(run(swaps=True), run(swaps=False))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_scaler_goes_on_over_all_ranks(comm, clone):
    weights = nn.Parameter(torch.ones(1))
    weights.grad = torch.tensor([torch.inf if comm.rank == 0 else 1.0])
    scaler = clone(GradScaler(comm, 64, backoff_factor=0.25))
    scaler.step(torch.optim.SGD([weights], 1))
    scaler.update()
    assert (scaler.get_scale(), weights.item()) == (16, 1)


@pytest.mark.parametrize("gradient", [1.0, torch.inf])
def test_the_scalers_options_change_before_update(comm, gradient):
    def run(scaler, make):
        weights = nn.Parameter(torch.ones(1))
        optimizer = make([weights])
        scaler.scale(weights * gradient).backward()
        scaler.step(optimizer)
        scaler.set_growth_interval(1)
        scaler.set_backoff_factor(0.125)
        scaler.update()
        return scaler.get_scale()

    expected = run(torch.amp.GradScaler("cpu"), torch.optim.AdamW)
    for make in (torch.optim.AdamW, lambda parameters: ShardedAdamW(parameters, comm)):
        assert run(GradScaler(comm), make) == expected


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_checkpoint_loads_with_and_without_compiles_names(comm, folder, compiled_first):
    def optimizer_of(model, compiled):
        named = torch.compile(model, backend="eager") if compiled else model
        return ShardedAdamW(named.named_parameters(), comm)

    model, other = Tiny(), Tiny(seed=1)
    other.frozen.load_state_dict(model.frozen.state_dict())
    first, second = optimizer_of(model, compiled_first), optimizer_of(other, not compiled_first)
    train(model, first, range(2))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    train(model, first, range(2, 4))
    train(other, second, range(2, 4))
    assert_equal(other, model)


@pytest.mark.parametrize("overlap", [False, True])
def test_clip_grad_norm_gives_the_norm_before_the_step(comm, overlap):
    reference, theirs = stock(lr=0.01, eps=0.1)
    model, norms, expected = Tiny(), [], []
    ours = ShardedAdamW(model.parameters(), comm, 0.01, eps=0.1, state="fp32", overlap=overlap)
    clip = torch.nn.utils.clip_grad_norm_
    train(reference, theirs, range(3), lambda: expected.append(clip(reference.parameters(), 0.5)))
    model(7).backward()
    ours.clip_grad_norm_(1)  # The trainer leaves this step out.
    train(model, ours, range(3), lambda: norms.append(ours.clip_grad_norm_(0.5)))
    torch.testing.assert_close(norms, expected)
    assert_close(model, reference)

    ours.clip_grad_norm_(0.5)
    model.hidden.weight.grad.mul_(2)
    with pytest.raises(mpx.Error, match="changed after clip_grad_norm_"):
        ours.step()
