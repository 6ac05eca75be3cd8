"""A tiny model, its data, and PyTorch's own way to train it."""

import io

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Tiny(nn.Module):
    """It has tied, frozen, unused and sometimes used parameters."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(50, 16)
        self.hidden = nn.Linear(16, 16)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.sometimes = nn.Linear(16, 16)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, step):
        rank = dist.get_rank()
        tokens = torch.randint(
            50, (2, 12), generator=torch.Generator().manual_seed(10 * step + rank)
        )
        x = self.frozen(torch.tanh(self.hidden(self.embedding(tokens[0]))))
        if step % 3 == rank:
            x = x + self.sometimes(x)
        return nn.functional.cross_entropy(self.head(x).float(), tokens[1])


def stock(**options):
    model = DistributedDataParallel(Tiny(), find_unused_parameters=True)
    return model, torch.optim.AdamW(model.parameters(), **options)


def train(model, optimizer, steps, before_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        before_step()
        optimizer.step()


def assert_close(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def assert_equal(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours, theirs)


def from_all_ranks(tensor):
    every = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(every, tensor.detach().contiguous())
    return every


def through_a_file(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))
