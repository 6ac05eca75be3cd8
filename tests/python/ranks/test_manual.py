"""The Python snippets of the README and the manual run as written."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpx

ROOT = Path(__file__).parents[3]
SNIPPETS = [
    pytest.param(code, id=f"{page}:{number}")
    for page in ("README.md", "docs/pytorch.md")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
]


def test_there_are_snippets():
    assert len(SNIPPETS) > 4


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(comm, folder, monkeypatch, code):
    monkeypatch.chdir(folder)
    model = nn.Linear(4, 4)
    batch = torch.full((4,), comm.rank + 1.0)
    names = {
        "torch": torch,
        "mpx": mpx,
        "comm": comm,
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
