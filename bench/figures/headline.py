"""The README's table."""

from results import BySize, Results, Table, by_size, having, median, size_name, speed, speeds


def span(ratios: BySize) -> str:
    worst = min(ratios, key=ratios.__getitem__)
    where = f", slowest at {size_name(worst)}" if ratios[worst] < 0.995 else ""
    return f"{speed(ratios[worst])} to {speed(max(ratios.values()))}{where}"


def headline(results: Results) -> Table:
    best, bytes_ = results.speeds_over_the_best_mpi, "mpi_fp32_same_bytes"
    mpi, tcp = (speeds(results.rows(f"hosts/fast-{way}-*"), bytes_) for way in ("mpi", "tcp"))
    # MPI has a fast and a slow mode on that link, so this takes the better of two baselines.
    race = results.rows("hosts/slow-1-compressed")[0]["compare"]
    slow = min(race[name]["ratio"] for name in (bytes_, "mpi_user_op"))
    python = results.load("python/peers-*")
    step = median(having(python, optimizer="fused AdamW"), "speed")
    return [
        ["mpx", "Against", "Speed"],
        [
            "Allreduce on one host, 1 KiB to 64 MiB",
            "The fastest of Open MPI 5, MPICH and Intel MPI at each size",
            span(best("allreduce")),
        ],
        ["Allgather, likewise", "The same", span(best("allgather"))],
        ["Allreduce between two hosts, over MPI", "Open MPI 4", span(mpi)],
        ["The same over mpx's own TCP", "Open MPI 4", span(tcp)],
        ["16 MiB at 1 Gbit/s, compressed without loss", "Open MPI 4 on bf16", speed(slow)],
        [
            "Allreduce from PyTorch, 1 to 64 MiB",
            "Gloo",
            span(by_size(having(python, "size"), "speed")),
        ],
        ["A whole optimizer step from PyTorch", "Gloo and fused AdamW", speed(step)],
    ]
