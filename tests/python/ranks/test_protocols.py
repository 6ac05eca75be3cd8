"""PyTorch's own ways to save, to hook and to shard, and arrays of other libraries."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Tiny, assert_equal, train
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mpx
from mpx.torch import ShardedAdamW


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_through_distributed_checkpoint_has_the_same_bits(comm, folder, dtype, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def start(seed):
        model = Tiny(seed).to(dtype)
        return model, ShardedAdamW(model.parameters(), comm, 0.01, amsgrad=True, state="fp32")

    def state_of(run):
        return dict(zip(["model", "optimizer"], get_state_dict(*run, options=options), strict=True))

    first, second = start(0), start(1)
    train(*first, range(3))
    dcp.save(state_of(first), checkpoint_id=folder)
    state = state_of(second)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        *second,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )
    train(*first, range(3, 6))
    train(*second, range(3, 6))
    assert_equal(first[0], second[0])


@pytest.mark.parametrize("kind", ["mpx", "stock"])
def test_state_dict_hooks_see_and_edit_the_state(comm, folder, kind):
    weight = torch.nn.Parameter(torch.zeros(3))
    options = {"betas": (0.5, 0.5), "weight_decay": 0}
    if kind == "stock":
        optimizer = torch.optim.AdamW([weight], **options)
    else:
        optimizer = ShardedAdamW([weight], comm, state="fp32", **options)
        optimizer.register_state_dict_pre_hook(ShardedAdamW.consolidate_state_dict)
    weight.sum().backward()
    optimizer.step()

    def add_double(_, packed):
        packed["state"][0] = packed["state"][0] | {"double": 2 * packed["state"][0]["exp_avg"]}

    def triple(loaded):
        loaded.state[weight]["exp_avg"] *= 3

    def halve(saving, _):
        saving.state[weight]["exp_avg"].div_(2)

    optimizer.register_state_dict_post_hook(add_double)
    optimizer.register_load_state_dict_post_hook(triple)
    saved = optimizer.state_dict()
    assert saved["state"][0]["double"].tolist() == [1] * 3
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["exp_avg"].tolist() == [1.5] * 3

    halving = optimizer.register_state_dict_post_hook(halve)
    optimizer.state_dict()
    halving.remove()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].tolist() == [0.75 / 2 + 0.5] * 3
    if kind == "mpx":
        optimizer.save_checkpoint(folder)


def test_the_shards_of_fsdp_are_refused_and_left_as_they_are(comm):
    model = fully_shard(torch.nn.Linear(4, 12), mesh=init_device_mesh("cpu", (comm.size,)))
    shards = [torch.nn.Parameter(p.to_local()) for p in model.parameters()]
    before = [shard.clone() for shard in shards]
    beside_an_adapter = [*(shard.detach() for shard in shards), torch.nn.Parameter(torch.ones(2))]
    for parameters in (model.parameters(), shards, beside_an_adapter):
        with pytest.raises(mpx.Error, match=r"With FSDP, use torch\.optim\.AdamW"):
            ShardedAdamW(parameters, comm)
    assert all(map(torch.equal, shards, before))
    # Ranks that have the same shard may train it together.
    own, _ = dist.new_subgroups(1)
    ShardedAdamW(shards, mpx.init(own))


class Foreign:
    def __init__(self):
        self.values = np.ones(4, np.float32)
        self.dtype = self.values.dtype

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class Immutable(Foreign):
    """As a JAX array is."""

    def __getitem__(self, index):
        return self.values[index]

    def __setitem__(self, index, value):
        raise TypeError("it does not support item assignment")


class Copying(Foreign):
    def __dlpack__(self, **_):
        return self.values.copy().__dlpack__()


@pytest.mark.parametrize(
    ("kind", "message"), [(Immutable, "immutable"), (Copying, "exports a copy")]
)
def test_an_array_whose_writes_are_wrong_or_lost_is_only_an_input(comm, kind, message):
    array, out = kind(), Foreign()
    with pytest.raises(mpx.Error, match=message):
        comm.allreduce(array)
    comm.allreduce(array, out)
    assert (array.values.tolist(), out.values.tolist()) == ([1] * 4, [comm.size] * 4)
