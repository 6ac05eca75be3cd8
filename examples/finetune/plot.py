"""Draws the loss curves that finetune.py wrote. It needs matplotlib.

python examples/finetune/plot.py ddp.json mpx.json loss.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "ddp": ("DDP and AdamW, fp32 state", "#999999", 4.0),
    "mpx": ("mpx ShardedAdamW, fp8 state", "#0b57d0", 1.3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for path in arguments.runs:
        run = json.loads(path.read_text())
        label, color, width = STYLES[run["trainer"]]
        steps = range(1, len(run["losses"]) + 1)
        axes.plot(steps, run["losses"], label=label, color=color, linewidth=width)
    axes.set(xlabel="Step", ylabel="Training loss, nats a token")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    figure.savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
