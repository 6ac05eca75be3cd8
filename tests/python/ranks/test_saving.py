"""State dicts, checkpoints and dumps."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models import Tiny, assert_close, assert_equal, from_all_ranks, stock, through_a_file, train
from safetensors import safe_open
from safetensors.torch import load_file

import mpx
from mpx.torch import ShardedAdamW


@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_takes_over_from_adamw_and_hands_back(comm, amsgrad):
    options = {"lr": 0.01, "betas": (0.8, 0.9), "amsgrad": amsgrad}
    reference, theirs = stock(**options)
    train(reference, theirs, range(3))
    model = Tiny()
    ours = ShardedAdamW(model.parameters(), comm, state="fp32")
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    model.load_state_dict(reference.module.state_dict())
    train(reference, theirs, range(3, 6))
    train(model, ours, range(3, 6))
    assert_close(model, reference)

    ours.consolidate_state_dict()
    exported = through_a_file(ours.state_dict())
    torch.testing.assert_close(
        exported["state"], theirs.state_dict()["state"], rtol=1e-3, atol=1e-6
    )
    heir, last = stock()
    heir.module.load_state_dict(model.state_dict())
    last.load_state_dict(exported)
    train(heir, last, range(6, 9))
    train(reference, theirs, range(6, 9))
    assert_close(heir, reference)


def test_a_state_dict_keeps_the_masters(comm):
    models = [Tiny().bfloat16(), Tiny(seed=1).bfloat16()]
    first, second = (ShardedAdamW(model.parameters(), comm, state="fp32") for model in models)
    train(models[0], first, range(3))
    first.consolidate_state_dict()
    second.load_state_dict(through_a_file(first.state_dict()))
    models[1].load_state_dict(models[0].state_dict())
    train(models[0], first, range(3, 9))
    train(models[1], second, range(3, 9))
    assert_equal(*models)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state["state"][0].pop("exp_avg"), "not AdamW's"),
        (lambda state: state["state"][0].update(exp_avg=torch.ones(3)), "shape"),
        (lambda state: state["state"][0]["exp_avg_sq"].fill_(float("nan")), "NaN"),
        (lambda state: state["param_groups"][0]["params"].pop(), "groups differ"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(comm, spoil, message):
    reference, theirs = stock(lr=0.5)
    train(reference, theirs, [0])
    state = theirs.state_dict()
    spoil(state)
    ours = ShardedAdamW(Tiny().parameters(), comm, lr=0.25)
    with pytest.raises(mpx.Error, match=message):
        ours.load_state_dict(state)
    assert (ours.param_groups[0]["lr"], ours.state_dict()["state"]) == (0.25, {})


@pytest.mark.parametrize(
    "options", [{}, {"wire": "int8", "error_feedback": True}], ids=["exact", "lossy"]
)
def test_a_resumed_run_has_the_same_bits(comm, folder, options):
    def start(**more):
        model = Tiny().bfloat16()
        optimizer = ShardedAdamW(model.named_parameters(), comm, 0.01, **options, **more)
        scaler = mpx.torch.GradScaler(comm, growth_interval=2)
        return model, optimizer, scaler, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def run(model, optimizer, scaler, scheduler, steps):
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(model(step)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

    model, optimizer, scaler, scheduler = first = start(amsgrad=True)
    model.frozen.requires_grad_(True)
    run(*first, range(3))
    optimizer.save_checkpoint(
        folder, scaler, extra={"scheduler": scheduler.state_dict(), "step": 3}
    )
    run(*first, range(3, 6))

    second = start()
    extra = second[1].load_checkpoint(folder, second[2])
    second[3].load_state_dict(extra["scheduler"])
    second[0].frozen.requires_grad_(True)
    run(*second, range(extra["step"], 6))
    assert_equal(second[0], model)
    assert second[2].state_dict() == scaler.state_dict()


def test_a_checkpoint_loads_at_another_world_size_and_opens_with_safetensors(comm, folder):
    model = Tiny()
    optimizer = ShardedAdamW(model.named_parameters(), comm, 0.01, wire="fp8", error_feedback=True)
    train(model, optimizer, range(3))
    optimizer.save_checkpoint(folder)
    optimizer.consolidate_state_dict()
    pair = dist.new_group([0, 1])
    for smaller in [mpx.init_single(), *([mpx.init(pair)] if comm.rank < 2 else [])]:
        heir = Tiny()
        loaded = ShardedAdamW(heir.named_parameters(), smaller, wire="fp8", error_feedback=True)
        assert loaded.load_checkpoint(folder) is None
        loaded.consolidate_state_dict()
        assert_equal(heir, model)
        torch.testing.assert_close(
            loaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
        )
        assert loaded.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]

    files, masters, dtypes = sorted(folder.glob("*.safetensors")), {}, set()
    for path in files:
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                dtypes.add(shard.get_tensor(name).dtype)
                if "embedding.weight" in name and "master" in name:
                    masters[name] = shard.get_tensor(name)
    assert len(files) == comm.size
    assert {torch.float8_e4m3fn, torch.float8_e5m2} <= dtypes
    assert torch.equal(torch.cat(list(masters.values())), model.embedding.weight.flatten())


def test_what_cannot_be_saved_or_loaded_is_an_error_on_all_ranks(comm, folder):
    optimizer = ShardedAdamW(Tiny().named_parameters(), comm)
    with pytest.raises(mpx.Error, match="has no checkpoint"):
        optimizer.load_checkpoint(folder)
    with pytest.raises(mpx.Error, match="only tensors"):
        optimizer.save_checkpoint(folder, extra=Tiny())
    optimizer.save_checkpoint(folder)
    other = ShardedAdamW(torch.nn.Linear(2, 2).named_parameters(), comm)
    with pytest.raises(mpx.Error, match="has no parameter 'weight'"):
        other.load_checkpoint(folder)


def test_a_dump_is_not_mixed_with_that_of_more_ranks(comm, folder):
    model = Tiny()
    model(0).backward()
    (Path(folder) / f"rank{comm.size:05}.safetensors").touch()
    with pytest.raises(mpx.Error, match="choose another directory"):
        mpx.torch.dump_gradients(model, comm, folder)


def test_a_dump_has_each_ranks_own_gradients_and_replays(comm, folder):
    model, _ = stock()
    with model.no_sync():
        model(0).backward()
    path = mpx.torch.dump_gradients(model, comm, folder)
    dumped = load_file(path)
    assert torch.equal(dumped["hidden.weight"], model.module.hidden.weight.grad)
    assert not torch.equal(*from_all_ranks(dumped["hidden.weight"])[:2])
    bench = os.path.join(os.environ.get("MPX_TEST_BIN", ""), "mpx-bench")
    if comm.rank == 0 and os.path.exists(bench):
        # Without the launcher's variables it is a job of its own.
        own = {
            name: value
            for name, value in os.environ.items()
            if name in ("PATH", "LD_LIBRARY_PATH") or name.startswith("OPAL_")
        }
        replay = subprocess.run(
            [bench, "replay", *sorted(folder.iterdir())], capture_output=True, text=True, env=own
        )
        assert replay.returncode == 0, replay.stderr
        assert "mxfp8" in replay.stdout
    comm.barrier()
    model(0).backward()
    with pytest.warns(UserWarning, match="no_sync"):
        mpx.torch.dump_gradients(model, comm, folder)
    if not os.path.exists(bench):
        pytest.skip("the dump was not replayed, since there is no mpx-bench")


def test_a_newer_record_is_refused_before_anything_is_loaded(comm, folder, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr("mpx.torch._checkpoint._RECORD", "torch 2")
        ShardedAdamW(Tiny(seed=1).parameters(), comm).save_checkpoint(folder)
    model = Tiny()
    with pytest.raises(mpx.Error, match="a newer mpx"):
        ShardedAdamW(model.parameters(), comm).load_checkpoint(folder)
    assert_equal(model, Tiny())


def test_a_group_of_frozen_parameters_need_not_be_in_the_checkpoint(comm, folder):
    ShardedAdamW([torch.nn.Parameter(torch.ones(2))], comm, lr=0.5).save_checkpoint(folder)
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = ShardedAdamW([{"params": [weight]}, {"params": [torch.zeros(1)]}], comm, lr=0.25)
    optimizer.load_checkpoint(folder)
    assert weight.tolist() == [1, 1]
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]


def test_another_shape_is_refused_by_name(comm, folder):
    ShardedAdamW(torch.nn.Linear(6, 4, bias=False).named_parameters(), comm).save_checkpoint(folder)
    turned = ShardedAdamW(torch.nn.Linear(4, 6, bias=False).named_parameters(), comm)
    with pytest.raises(mpx.Error, match=r"'weight' has the shape \[6, 4\], but \[4, 6\]"):
        turned.load_checkpoint(folder)


def test_a_checkpoint_that_is_replaced_during_a_load_gives_the_new_one(comm, folder, monkeypatch):
    other = ShardedAdamW(Tiny(seed=1).parameters(), comm)
    other.save_checkpoint(folder, extra="old")
    load = mpx._core.load_checkpoint

    def replace_then_load(*arguments):
        monkeypatch.undo()
        other.save_checkpoint(folder, extra="new" * 100)
        load(*arguments)

    monkeypatch.setattr(mpx._core, "load_checkpoint", replace_then_load)
    assert ShardedAdamW(Tiny().parameters(), comm).load_checkpoint(folder) == "new" * 100
