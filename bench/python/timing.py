"""Times contenders in turn, so that a drifting machine slows them alike."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist


@dataclass
class Contender:
    name: str
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # Not timed.
    held_bytes: Callable[[], int] = lambda: 0
    seconds: list[float] = field(default_factory=list)

    def median(self) -> float:
        return statistics.median(self.seconds)

    def beyond(self, other: "Contender") -> float:
        """The median of the rounds' differences."""
        return statistics.median(a - b for a, b in zip(self.seconds, other.seconds, strict=True))

    def over(self, other: "Contender") -> float:
        """The median of the rounds' ratios."""
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds, strict=True))


def say(**fields: object) -> None:
    """A result is one line of JSON, from rank 0."""
    if dist.get_rank() == 0:
        short = {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in fields.items()}
        print(json.dumps(short), flush=True)


def interleave(contenders: list[Contender], rounds: int, calls: int = 1) -> None:
    """Collective. A sample is the slowest rank's mean over `calls`. Two rounds warm up."""
    for number in range(-2, rounds):
        shift = number % len(contenders)
        for contender in contenders[shift:] + contenders[:shift]:
            contender.prepare()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                contender.run()
            seconds = torch.tensor((time.perf_counter() - start) / calls)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            if number >= 0:
                contender.seconds.append(seconds.item())
