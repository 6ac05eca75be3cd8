"""Draws the manual's plots from the JSON of `mpx-bench --compare`. It needs matplotlib.

    python bench/python/plots.py speed IMAGE SWEEP.json
    python bench/python/plots.py error IMAGE RANKS_2.json RANKS_4.json ...

scripts/plots.sh measures and draws both.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, THEIRS = "#0b57d0", "#c5221f"
CONTENDERS = {
    "mpx": ("mpx, bf16 summed in fp32", OURS),
    "mpi_fp32_same_bytes": ("MPI, fp32 of the same bytes", "#555555"),
    "mpi_user_op": ("MPI, bf16 user op", THEIRS),
    "mpi_widened": ("MPI, bf16 widened to fp32", "#e37400"),
}


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def draw_speed(axes: Any, runs: list[Any]) -> None:
    rows = [row for row in runs[0]["results"] if row["dtype"] == "bf16"]
    sizes = [row["size"] for row in rows]
    for name, (label, color) in CONTENDERS.items():
        speeds = [row["size"] / row["compare"][name]["time_us"] / 1e3 for row in rows]
        axes.plot(sizes, speeds, marker=".", color=color, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [size_name(size) for size in sizes], fontsize="small")
    axes.set(xlabel=f"Size of an allreduce on {runs[0]['ranks']} ranks", ylabel="GB a second")
    axes.set_ylim(bottom=0)


def draw_error(axes: Any, runs: list[Any]) -> None:
    runs = sorted(runs, key=lambda run: run["ranks"])
    ranks = [run["ranks"] for run in runs]
    for dtype, style in (("bf16", "-"), ("e4m3fn", "--")):
        rows = [next(row for row in run["results"] if row["dtype"] == dtype) for run in runs]
        for name, label, color in (("mpx", "mpx", OURS), ("mpi_user_op", "MPI's ring", THEIRS)):
            errors = [100 * row["compare"][name]["error"] for row in rows]
            axes.plot(ranks, errors, style, marker=".", color=color, label=f"{label}, {dtype}")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_xticks(ranks, ranks)
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(xlabel="Ranks", ylabel="Relative L2 error against fp64")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("plot", choices=["speed", "error"])
    parser.add_argument("image", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    arguments = parser.parse_args()

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    draw = draw_speed if arguments.plot == "speed" else draw_error
    try:
        draw(axes, [json.loads(path.read_text()) for path in arguments.runs])
    except (OSError, ValueError, KeyError, StopIteration) as error:
        parser.error(f"these are not runs as scripts/plots.sh makes them: {error!r}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    figure.savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
