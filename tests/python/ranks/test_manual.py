"""The Python fragments of the README and the manual run as written."""

import re
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpx

ROOT = Path(__file__).parents[3]


def snippets():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        blocks = re.findall(r"```(python|diff)\n(.*?)```", page.read_text(), re.S)
        for number, (language, code) in enumerate(blocks):
            if re.match(r"# \w+\.py\n", code):  # tests/python/manual runs whole programs.
                continue
            if language == "python":
                yield pytest.param(code, id=f"{page.name}:{number}")
                continue
            for side, other in ("-+", "+-"):
                lines = [line[1:] for line in code.splitlines() if line[0] != other]
                yield pytest.param("\n".join(lines), id=f"{page.name}:{number}{side}")


SNIPPETS = list(snippets())


class Model(nn.Linear):
    """With `labels` it gives its loss, as a Hugging Face model does."""

    def forward(self, x, labels=None):
        y = super().forward(x)
        return y if labels is None else Output(y.sum())


Output = namedtuple("Output", "loss")


def test_there_are_snippets():
    assert len(SNIPPETS) > 4


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(comm, folder, monkeypatch, code):
    if "torch.cuda" in code:
        pytest.skip("it needs a GPU, on which test_cuda.py takes the same steps")
    if "mpx.trainers" in code:
        pytest.skip("tests/python/trainers runs it, with the trainer's own set-up")
    if "init_process_group" in code:
        pytest.skip("these ranks have a default group, and the whole program ddp.py has that line")
    if 'backend="mpx"' in code and torch.__version__ < "2.14":
        pytest.skip("this PyTorch is too old for the backend")
    monkeypatch.chdir(folder)
    model = Model(4, 4)
    batch = torch.full((4,), comm.rank + 1.0)
    names = {
        "torch": torch,
        "mpx": mpx,
        "safetensors": safetensors,
        "DistributedDataParallel": DistributedDataParallel,
        "comm": comm,
        "rank": comm.rank,
        "tensor": torch.ones(4),
        "model": model,
        "ddp_model": DistributedDataParallel(nn.Linear(4, 4)),
        "batches": [batch, batch],
        "loss_of": lambda module, x: module(x.to(next(module.parameters()).dtype)).sum(),
    }
    if "optimizer =" not in code:
        names["optimizer"] = mpx.torch.ShardedAdamW(model.parameters(), comm)
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
        names["scaler"] = mpx.torch.GradScaler(comm)
        names["loss_of"](model, batch).backward()
    exec(code, names)
