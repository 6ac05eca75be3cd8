"""mpx.torch.AdamW, against PyTorch's."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Tiny, assert_close, assert_equal, from_all_ranks, stock, through_a_file, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mpx
from mpx.torch import AdamW

STATES = ["fp32", "bf16", "fp16", "fp8", "hif8", "mxfp8", "adaptive8"]


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.7)}])
def test_with_fp32_state_it_is_stock_adamw(comm, options):
    reference, theirs = stock(lr=0.01, **options)
    model = DistributedDataParallel(Tiny(), find_unused_parameters=True)
    ours = AdamW(model.parameters(), 0.01, state="fp32", **options)
    train(reference, theirs, range(5))
    train(model, ours, range(5))
    assert_close(model, reference)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_replicas_stay_the_same_and_near_stock_in_6_1_bytes_a_parameter(comm):
    model = DistributedDataParallel(Tiny().bfloat16(), find_unused_parameters=True)
    reference, theirs = stock(lr=0.01)
    ours = AdamW(model.parameters(), 0.01)
    train(reference, theirs, range(10))
    train(model, ours, range(10))
    weights = model.module.embedding.weight
    assert all(torch.equal(weights, other) for other in from_all_ranks(weights))
    moved = reference.module.embedding.weight - Tiny().embedding.weight
    assert (weights - reference.module.embedding.weight).norm() < 0.15 * moved.norm()
    assert sum(kept.nbytes for kept in ours.state[weights].values()) <= 6.1 * weights.numel()


def odd_parameters():
    torch.manual_seed(0)
    tensors = [
        torch.randn(3, 5, 4, 6).contiguous(memory_format=torch.channels_last),
        torch.randn(9, 40)[:, ::2],
        torch.randn(300, dtype=torch.complex64),
        torch.randn(7, dtype=torch.float64),
        torch.randn(7, dtype=torch.complex128),
        torch.randn(()),
        torch.randn(0, 3),
    ]
    return [nn.Parameter(tensor) for tensor in tensors]


def take_steps(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for p in optimizer.param_groups[0]["params"]:
            p.grad = torch.randn(p.shape, dtype=p.dtype)
        optimizer.step()
    return [p.detach() for p in optimizer.param_groups[0]["params"]]


def test_any_layout_and_dtype_goes_to_and_from_stock():
    ours, theirs = (
        AdamW(odd_parameters(), 0.1, state="fp32"),
        torch.optim.AdamW(odd_parameters(), 0.1),
    )
    torch.testing.assert_close(take_steps(ours, range(3)), take_steps(theirs, range(3)))
    mine, stocks = through_a_file(ours.state_dict()), through_a_file(theirs.state_dict())
    torch.testing.assert_close(mine["state"], stocks["state"])
    ours.load_state_dict(stocks)
    theirs.load_state_dict(mine)
    torch.testing.assert_close(take_steps(ours, range(3, 6)), take_steps(theirs, range(3, 6)))


@pytest.mark.parametrize("state", STATES)
def test_a_resume_continues_bit_for_bit(state):
    def fresh():
        narrow = [nn.Parameter(torch.ones(50_000, dtype=t)) for t in (torch.bfloat16, torch.half)]
        return AdamW(odd_parameters() + narrow, 0.01, amsgrad=state == "hif8", state=state)

    unbroken, first, second = fresh(), fresh(), fresh()
    weights = take_steps(first, range(4))
    torch._foreach_copy_([p.detach() for p in second.param_groups[0]["params"]], weights)
    second.load_state_dict(through_a_file(first.state_dict()))
    expected = take_steps(unbroken, range(9))
    for optimizer in (copy.deepcopy(first), second):
        assert all(map(torch.equal, take_steps(optimizer, range(4, 9)), expected))


def test_mistakes_are_named_and_change_nothing():
    dense, sparse = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    with pytest.raises(mpx.Error, match="fp7"):
        AdamW([{"params": [dense], "state": "fp7"}])
    optimizer = AdamW([{"params": [dense]}, {"params": [sparse]}], 1)
    dense.grad, sparse.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(mpx.Error, match=r"parameter 1: .*sparse"):
        optimizer.step()
    assert dense.tolist() == [1, 1, 1]
    for name, wrong, message in [
        ("exp_avg", torch.ones(4), r"shape is \(3,\), not \(4,\)"),
        ("exp_avg_sq", -torch.ones(3), "not negative"),
    ]:
        state = through_a_file(optimizer.state_dict())
        state["state"][0][name] = wrong
        with pytest.raises(mpx.Error, match=f"parameter 0: .*{message}"):
            optimizer.load_state_dict(state)


def sharded(mesh, make=AdamW, **options):
    """Some ranks' shards of the last layer are empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 41), nn.Tanh(), nn.Linear(41, 1))
    fully_shard(model, mesh=mesh)
    return model, make(model.parameters(), lr=0.01, **options)


def train_sharded(model, optimizer, steps, scaler=None):
    for step in steps:
        torch.manual_seed(step)
        loss = model(torch.randn(8, 30)).square().mean()
        if scaler is None:
            loss.backward()
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            if step == 1 and dist.get_rank() == 0:
                model[0].weight.grad.to_local()[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
    return [p.full_tensor() for p in model.parameters()]


def test_fsdp2_with_a_loss_scale(comm):
    mesh, scaler = init_device_mesh("cpu", (comm.size,)), mpx.torch.GradScaler(init_scale=8)
    expected = train_sharded(*sharded(mesh, torch.optim.AdamW), [0, 2, 3])
    torch.testing.assert_close(
        train_sharded(*sharded(mesh, state="fp32"), range(4), scaler), expected
    )
    assert scaler.get_scale() == 4


@pytest.mark.parametrize("flatten", [False, True])
def test_fsdp2_resumes_exactly_and_on_another_number_of_ranks(comm, folder, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(pair):
        return dict(zip("ab", get_state_dict(*pair, options=options), strict=True))

    def resumed(mesh, **more):
        pair = sharded(mesh, **more)
        dcp.load(state := state_of(pair), checkpoint_id=folder, no_dist=True)
        set_state_dict(
            *pair, model_state_dict=state["a"], optim_state_dict=state["b"], options=options
        )
        return pair

    mesh, fewer = init_device_mesh("cpu", (comm.size,)), DeviceMesh("cpu", range(comm.size - 1))
    first = sharded(mesh)
    train_sharded(*first, range(3))
    dcp.save(state_of(first), checkpoint_id=folder)
    expected = train_sharded(*first, range(3, 6))
    assert all(map(torch.equal, train_sharded(*resumed(mesh), range(3, 6)), expected))
    if comm.size == 2 and torch.__version__ < "2.14":
        pytest.skip("on PyTorch 2.8, FSDP2 strays on one rank with stock AdamW alone too")
    if comm.rank < comm.size - 1:
        for make in (AdamW, torch.optim.AdamW):
            actual = train_sharded(*resumed(fewer, make=make), range(3, 6))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0.008)
            assert (actual[0] - expected[0]).abs().mean() < 0.001


def test_a_compiled_step(comm):
    for make in (AdamW, lambda parameters: mpx.torch.ShardedAdamW(parameters, comm)):
        model, reference = Tiny(), Tiny()
        optimizer = make(model.parameters())
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(model, optimizer, range(2))
        train(reference, make(reference.parameters()), range(2))
        assert_equal(model, reference)


def test_another_format_or_dtype_in_the_middle_of_a_run_is_refused():
    model = torch.nn.Linear(4, 4)
    optimizer = AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["state"] = "fp8"
    for call in optimizer.step, optimizer.state_dict:
        with pytest.raises(mpx.Error, match="kept as 'adaptive8'"):
            call()
    del optimizer.param_groups[0]["state"]
    model.bfloat16()
    with pytest.raises(mpx.Error, match="its dtype has changed"):
        optimizer.step()
