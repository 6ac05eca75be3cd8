"""The manual's plots."""

from typing import Any

from results import Results, median, size_name

OURS, THEIRS = "#0b57d0", "#c5221f"


def speed(axes: Any, results: Results) -> None:
    for collective, color in (("allreduce", OURS), ("allgather", "#e37400")):
        ratios = results.speeds_over_the_best_mpi(collective)
        axes.plot(ratios.keys(), ratios.values(), ".-", color=color, label=f"bf16 {collective}")
    axes.axhline(1, color="#555555", linestyle="--", label="The fastest of three MPIs at each size")
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(ratios), map(size_name, ratios), fontsize="small")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="Size, on 2 ranks of one host", ylabel="mpx's speed")
    axes.set_ylim(bottom=0)


def error(axes: Any, results: Results) -> None:
    ranks = sorted(run["ranks"] for run in results.load("error/ring-*"))
    for dtype, style in (("bf16", "-"), ("e4m3fn", "--")):
        runs = [results.rows(f"error/ring-{each}", dtype=dtype) for each in ranks]
        for name, label, color in (("mpx", "mpx", OURS), ("mpi_user_op", "MPI's ring", THEIRS)):
            errors = [100 * median(rows, "compare", name, "error") for rows in runs]
            axes.plot(ranks, errors, style, marker=".", color=color, label=f"{label}, {dtype}")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_xticks(ranks, ranks)
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(xlabel="Ranks", ylabel="Relative L2 error against fp64")


def finetune(axes: Any, results: Results) -> None:
    for way, label, color, width in (
        ("ddp", "DDP and AdamW, fp32 state", "#999999", 4.0),
        ("mpx", "mpx ShardedAdamW, fp8 state", OURS, 1.3),
    ):
        losses = results.load(f"finetune/{way}")[0]["losses"]
        axes.plot(range(1, len(losses) + 1), losses, label=label, color=color, linewidth=width)
    axes.set(xlabel="Step", ylabel="Training loss, nats per token")
