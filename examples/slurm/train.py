"""A small training job that saves when it gets SIGUSR1, and resumes on 1, 2, 4 or 8 ranks.

However it is interrupted, it ends with the same weights. train.sbatch starts it.
"""

import argparse
import hashlib
import signal
import threading
from pathlib import Path

import torch

import mpx
import mpx.torch

MICRO_BATCHES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder that all nodes see")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    preempted = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: preempted.set())
    comm = mpx.init()
    if MICRO_BATCHES % comm.size != 0:
        parser.error(f"the ranks must divide {MICRO_BATCHES}")

    torch.set_num_threads(1)  # PyTorch's own sums may depend on the number.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = mpx.torch.ShardedAdamW(model.named_parameters(), comm, lr=1e-2)
    step = 0
    if (arguments.checkpoint / "manifest.json").exists():
        step = optimizer.load_checkpoint(arguments.checkpoint, model=model)
    if comm.rank == 0:
        print(f"{comm.size} ranks start at step {step}", flush=True)

    # The signal reaches the ranks at different times, so they agree on where to stop.
    stop = torch.zeros(1)
    while step < arguments.steps and not stop:
        for piece in range(step * MICRO_BATCHES + comm.rank, (step + 1) * MICRO_BATCHES, comm.size):
            inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(piece))
            (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
            optimizer.accumulate()
        optimizer.step()
        step += 1
        comm.allreduce(stop.fill_(preempted.is_set()), op="max")

    optimizer.save_checkpoint(arguments.checkpoint, extra=step, model=model)
    if comm.rank == 0:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        print(f"saved at step {step}, with weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
