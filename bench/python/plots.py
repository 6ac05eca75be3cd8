"""Draws the manual's plots from the JSON of `mpx-bench --compare`. It needs matplotlib.

    python bench/python/plots.py speed IMAGE SWEEP.json ...
    python bench/python/plots.py error IMAGE RANKS_2.json RANKS_4.json ...

scripts/peers.sh measures and draws the first, which also prints a table, and scripts/plots.sh the
second.
"""

import argparse
import json
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, THEIRS = "#0b57d0", "#c5221f"
BASELINES = {"allreduce": "mpi_fp32_same_bytes", "allgather": "mpi_allgather"}
BEST = "the fastest MPI"
Speeds = dict[str, dict[int, float]]  # By MPI and size: its time over mpx's.


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def name_of_mpi(version: str) -> str:
    name = next((n for n in ("Open MPI", "MPICH", "Intel") if n in version), "MPI")
    number = re.findall(r"\d+\.\d+", version)[:1]
    return " ".join(["Intel MPI" if name == "Intel" else name, *number])


def speeds_of(runs: list[Any], collective: str) -> Speeds:
    """Medians over the runs. The fastest MPI at a size is the one with the lowest."""
    ratios: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row in run["results"]:
            if baseline := row["compare"].get(BASELINES[collective]):
                ratios[name_of_mpi(run["mpi"])][row["size"]].append(baseline["ratio"])
    speeds = {
        mpi: {size: statistics.median(each) for size, each in sizes.items()}
        for mpi, sizes in ratios.items()
    }
    sizes = next(iter(speeds.values()))
    return speeds | {BEST: {size: min(each[size] for each in speeds.values()) for size in sizes}}


def draw_speed(axes: Any, runs: list[Any]) -> None:
    tables = {collective: speeds_of(runs, collective) for collective in BASELINES}
    sizes = list(tables["allreduce"][BEST])
    print("| mpx | Against |", " | ".join(map(size_name, sizes)), "|")
    print("|---" * (2 + len(sizes)) + "|")
    for (collective, speeds), color in zip(tables.items(), (OURS, "#e37400"), strict=True):
        for mpi, each in speeds.items():
            print(f"| {collective} | {mpi} |", " | ".join(f"{each[s]:.2f}" for s in sizes), "|")
        axes.plot(sizes, speeds[BEST].values(), marker=".", color=color, label=f"bf16 {collective}")
    axes.axhline(1, color="#555555", linestyle="--", label="The fastest of three MPIs at each size")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [size_name(size) for size in sizes], fontsize="small")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel=f"Size, on {runs[0]['ranks']} ranks of one host", ylabel="mpx's speed")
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
        parser.error(f"these are not runs as the scripts make them: {error!r}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        frameon=False,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=3 if arguments.plot == "speed" else 2,
    )
    figure.savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
