"""A tiny model through each trainer: it trains, clips, logs the norm, saves and resumes.

The reference is a loop of plain PyTorch in one process, over the batches of all ranks.
"""

import functools
import re
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpx
from mpx.trainers.accelerate import ShardedAccelerator
from mpx.trainers.lightning import ShardedStrategy
from mpx.trainers.transformers import ShardedTrainer

STEPS, STOP, CLIP, ACCUMULATE = 6, 3, 0.3, 2
# With so large an eps, the size of the gradients counts, and so does clipping.
OPTIONS = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.0}
DATA = torch.randn(STEPS * ACCUMULATE * 2, 8, generator=torch.Generator().manual_seed(1))
WAYS = pytest.mark.parametrize("way", ["backend", "AdamW", "ShardedAdamW"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).float().square().mean()}


@functools.cache
def reference():
    model, norms = Model(), []
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    for batch in DATA.chunk(STEPS):
        model(batch)["loss"].backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > CLIP
    return list(model.parameters()), norms


def expect_the_reference(model, norms, tolerance=1e-4):
    weights, expected = reference()
    assert norms == pytest.approx(expected, rel=tolerance)
    torch.testing.assert_close(list(model.parameters()), weights, rtol=0, atol=tolerance)


def optimizer_for(way, model):
    if way == "ShardedAdamW":
        return mpx.torch.ShardedAdamW(model.parameters(), mpx.init(), state="fp32", **OPTIONS)
    if way == "AdamW":
        return mpx.torch.AdamW(model.parameters(), state="fp32", **OPTIONS)
    return torch.optim.AdamW(model.parameters(), **OPTIONS)


@pytest.fixture(autouse=True)
def reduces_once(request, monkeypatch):
    """DDP is there, unless ShardedAdamW is."""
    wrapped, make = [], DistributedDataParallel.__init__
    monkeypatch.setattr(
        DistributedDataParallel, "__init__", lambda *a, **k: wrapped.append(1) or make(*a, **k)
    )
    yield
    way = getattr(request.node, "callspec", None) and request.node.callspec.params.get("way")
    assert bool(wrapped) == (way in ("backend", "AdamW"))


@WAYS
def test_hugging_faces_trainer(folder, way):
    def run(resume=None):
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=1, num_train_epochs=1,
            gradient_accumulation_steps=ACCUMULATE, max_grad_norm=CLIP, logging_steps=1,
            save_steps=STOP, learning_rate=OPTIONS["lr"], adam_epsilon=OPTIONS["eps"],
            lr_scheduler_type="constant", train_sampling_strategy="sequential", disable_tqdm=True,
        )  # fmt: skip
        make, more = transformers.Trainer, {}
        if way == "AdamW":
            more = {"optimizer_cls_and_kwargs": (mpx.torch.AdamW, OPTIONS | {"state": "fp32"})}
        if way == "ShardedAdamW":
            make, more = ShardedTrainer, {"sharded_options": {"state": "fp32"}}
        trainer = make(Model(), arguments, train_dataset=[{"x": x} for x in DATA], **more)
        trainer.train(resume)
        dist.barrier()
        logged = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
        expect_the_reference(trainer.model, logged)

    run()
    run(str(folder / f"checkpoint-{STOP}"))


def run_accelerate(way, folder, steps, scaler=None):
    accelerator = (ShardedAccelerator if way == "ShardedAdamW" else Accelerator)(
        cpu=True, gradient_accumulation_steps=ACCUMULATE
    )
    accelerator.scaler = scaler  # Accelerate makes one only on a GPU.
    model = Model()
    model, optimizer = accelerator.prepare(model, optimizer_for(way, model))
    if steps.start:
        accelerator.load_state(folder)
    norms, skipped = [], []
    for step in steps:
        for x in DATA.chunk(STEPS)[step][accelerator.process_index :: 2]:
            with accelerator.accumulate(model):
                accelerator.backward(model(x)["loss"])
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), CLIP).item())
                optimizer.step()
                optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return model, norms, skipped


@WAYS
def test_accelerate(folder, way):
    _, before, _ = run_accelerate(way, folder, range(STOP))
    model, after, _ = run_accelerate(way, folder, range(STOP, STEPS))
    expect_the_reference(model, before + after)


def test_accelerate_with_a_loss_scale(folder):
    model, norms, skipped = run_accelerate(
        "ShardedAdamW", folder, range(STEPS), mpx.torch.GradScaler()
    )
    expect_the_reference(model, norms)
    assert not any(skipped)
    overflowing = mpx.torch.GradScaler(init_scale=2.0**127)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "DATA", DATA * 1000)
        assert run_accelerate("ShardedAdamW", folder, range(1), overflowing)[2] == [True]


def test_the_glue_refuses_an_optimizer_whose_gradients_nothing_would_reduce():
    with pytest.raises(TypeError, match="nothing would reduce"):
        ShardedAccelerator(cpu=True).prepare(torch.optim.AdamW(Model().parameters()))


def test_the_glue_refuses_an_optimizer_of_another_world_size():
    optimizer = mpx.torch.ShardedAdamW(Model().parameters(), mpx.init_single())
    with pytest.raises(ValueError, match="world size of 2, but its ShardedAdamW has 1"):
        ShardedAccelerator(cpu=True).prepare(optimizer)


class Lit(lightning.LightningModule):
    def __init__(self, way):
        super().__init__()
        self.way, self.model, self.norms = way, Model(), []

    def training_step(self, x):
        return self.model(x)["loss"]

    def configure_optimizers(self):
        return optimizer_for(self.way, self)

    def on_before_optimizer_step(self, optimizer):
        if self.way != "ShardedAdamW":
            self.norms.append(nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())

    def on_train_batch_end(self, outputs, batch, index):
        if self.way == "ShardedAdamW" and index % ACCUMULATE == ACCUMULATE - 1:
            self.norms.append(self.trainer.callback_metrics["grad_norm"].item())


def run_lightning(way, folder, steps, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1 + bool(steps.start), logger=False,
        strategy=ShardedStrategy() if way == "ShardedAdamW" else "ddp", gradient_clip_val=CLIP,
        accumulate_grad_batches=ACCUMULATE, use_distributed_sampler=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        **options,
    )  # fmt: skip
    own = torch.cat(DATA.chunk(STEPS)[steps.start : steps.stop])[dist.get_rank() :: 2]
    path, module = folder / "last.ckpt", Lit(way)
    trainer.fit(module, torch.utils.data.DataLoader(own), ckpt_path=path if steps.start else None)
    trainer.save_checkpoint(path)
    return module


@WAYS
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.01)])
def test_lightning(folder, way, precision, tolerance):
    first = run_lightning(way, folder, range(STOP), precision=precision)
    second = run_lightning(way, folder, range(STOP, STEPS), precision=precision)
    expect_the_reference(second, first.norms + second.norms, tolerance)


def test_lightning_with_a_loss_scale(folder):
    scaler = torch.amp.GradScaler("cpu", init_scale=512)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    module = run_lightning("ShardedAdamW", folder, range(STEPS), plugins=plugin)
    expect_the_reference(module, module.norms, 0.002)
    assert plugin.scaler.state_dict()["_growth_tracker"] == STEPS


@pytest.mark.parametrize("module", ["transformers", "accelerate", "lightning"])
def test_the_manuals_snippet_runs(folder, monkeypatch, module):
    page = (Path(__file__).parents[3] / "docs/guides/trainer.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    (code,) = (block for block in blocks if f"mpx.trainers.{module}" in block)
    monkeypatch.chdir(folder)
    model = Model()
    names = {
        "lightning": lightning,
        "model": model,
        "self": model,
        "arguments": transformers.TrainingArguments(folder, use_cpu=True),
        "data": [{"x": x} for x in DATA],
    }
    exec(code, names)
    made = names["optimizer"] if "optimizer" in names else names["trainer"].create_optimizer()
    assert made.comm.size == 2
