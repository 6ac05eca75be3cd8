"""The tables about collectives."""

from results import (
    Results,
    Table,
    by_size,
    having,
    median,
    percent,
    size_name,
    speed,
    speeds,
    with_mean,
)

SAME_BYTES = "mpi_fp32_same_bytes"


def one_host(results: Results) -> Table:
    table = []
    for collective in ("allreduce", "allgather"):
        for mpi, ratios in results.speeds_by_mpi(collective).items():
            table.append([collective, mpi, *map(speed, ratios.values())])
    return [["mpx", "Against", *map(size_name, ratios)], *table]


def baselines(results: Results) -> Table:
    table = []
    for dtype, baseline, name in (
        ("bf16", SAME_BYTES, "MPI fp32, same bytes"),
        ("bf16", "mpi_user_op", "MPI with a bf16 user op"),
        ("bf16", "mpi_widened", "MPI, widened to fp32"),
        ("bf16", "memcpy", "memcpy"),
        ("fp16", SAME_BYTES, "MPI fp32, same bytes"),
        ("e4m3fn", "mpi_fp32_same_count", "MPI fp32, same count"),
        ("e5m2", "mpi_fp32_same_count", "MPI fp32, same count"),
    ):
        ratios = speeds(results.rows("sweeps/baselines-*", dtype=dtype), baseline)
        table.append([dtype, name, *with_mean(ratios)])
    times = by_size(results.rows("sweeps/baselines-*", dtype="bf16"), "compare", "mpx", "time_us")
    own = ["bf16", "(mpx's time in µs)", *(f"{float(f'{t:.2g}'):,g}" for t in times.values()), ""]
    return [["mpx", "Against", *map(size_name, times), "Geometric mean"], *table, own]


def types(results: Results) -> Table:
    rows = results.rows("sweeps/types-*")

    def cost(dtype: str, accum: str, size: int) -> float:
        found = having(rows, dtype=dtype, accum=accum, size=size)
        return median(found, "in_place", "time_us") / int(found[0]["count"])

    def cell(dtype: str, *accums: str) -> str:
        large, small = (
            max(cost(dtype, accum, size) for accum in accums) / cost("bf16", "fp32", size)
            for size in (64 << 20, 1 << 20)
        )
        return f"{large:.1f} ({small:.1f})"

    names = list(dict.fromkeys(row["dtype"] for row in rows))
    table = [[name, cell(name, "fp32"), cell(name, name), cell(name, *names)] for name in names]
    return [["Input", "Summed in fp32", "In its own type", "In the slowest accumulator"], *table]


def memory(results: Results) -> Table:
    table = [["Ranks", "Algorithm", "Reserved, MiB", "Peak rise in resident memory, MiB"]]
    for run in results.load("sweeps/memory-*"):
        hosts = len(set(run["hosts"]))
        ranks = f"{run['ranks']}" + (f", on {hosts} hosts" if hosts > 1 else "")
        sizes = (f"{run[key] / 2**20:.1f}" for key in ("scratch_bytes", "resident_rise_bytes"))
        table.append([ranks, f"`{run['algorithm']}`", *sizes])
    return table


def error(results: Results) -> Table:
    def of(dtype: str, contender: str, ranks: int) -> str:
        rows = results.rows(f"error/ring-{ranks}", dtype=dtype)
        return percent(median(rows, "compare", contender, "error"))

    names = {"mpx": "mpx", "mpi_user_op": "Ring"}
    columns = [(contender, ranks) for contender in names for ranks in (8, 64)]
    return [
        ["Type", *(f"{names[contender]}, {ranks} ranks" for contender, ranks in columns)],
        *([dtype, *(of(dtype, *column) for column in columns)] for dtype in ("bf16", "e4m3fn")),
    ]


def wires(results: Results) -> Table:
    table = [["Wire", "2 ranks", "8 ranks", "64 ranks"]]
    for wire in ("bf16", "fp16", "mxfp8", "fp8", "int8"):
        runs = (results.rows(f"error/wires-{ranks}", wire=wire) for ranks in (2, 8, 64))
        table.append([f"`{wire}`", *(percent(median(r, "compare", "mpx", "error")) for r in runs)])
    return table


def fast_link(results: Results) -> Table:
    mpi, tcp = (speeds(results.rows(f"hosts/fast-{way}-*"), SAME_BYTES) for way in ("mpi", "tcp"))
    gloo = by_size(having(results.load("hosts/gloo-*"), "size"), "speed")
    return [
        ["mpx over", "Against", *map(size_name, mpi), "Geometric mean"],
        ["MPI", "Open MPI", *with_mean(mpi)],
        ["Its own TCP", "Open MPI", *with_mean(tcp)],
        ["Its own TCP, under `torchrun`", "Gloo", *with_mean(gloo)],
    ]


def slow_link(results: Results) -> Table:
    head = ["Ranks per host", "Wire", "Bytes sent per host", "ms"]
    table = [[*head, "Against MPI fp32, same bytes", "Against MPI with a bf16 user op"]]
    for ranks in (1, 4):
        exact, *lossy = results.rows(f"hosts/slow-{ranks}-plain")
        (compressed,) = results.rows(f"hosts/slow-{ranks}-compressed")
        for row in (exact, compressed, *lossy):
            wire = f"`{row['wire']}`" + (", compressed" if row is compressed else "")
            sent, race = row["in_place"]["bytes_leaving_a_host"] / row["size"], row["compare"]
            ratios = (speed(race[name]["ratio"]) for name in (SAME_BYTES, "mpi_user_op"))
            time = race["mpx"]["time_us"] / 1e3
            table.append([str(ranks), wire, f"{sent:.2f} S", f"{time:.0f}", *ratios])
    return table


def codec(results: Results) -> Table:
    rows = results.rows("sweeps/codec-*")
    table = [["Data", "Compressed size", "Compression, GB/s", "Decompression, GB/s"]]
    for data in dict.fromkeys(row["data"] for row in rows):
        own = having(rows, data=data)
        rates = (f"{median(own, key):.1f}" for key in ("pack_gbps", "unpack_gbps"))
        table.append([data, f"{median(own, 'size'):.3f}", *rates])
    return table


def from_python(results: Results) -> Table:
    ratios = by_size(having(results.load("python/peers-*"), "size"), "speed")
    return [
        ["bf16 allreduce", *map(size_name, ratios)],
        ["Speed against Gloo", *map(speed, ratios.values())],
    ]


def backend(results: Results) -> Table:
    rows = having(results.load("python/backend"), "operation")
    sizes = sorted({row["size"] for row in rows})
    table = [["Operation", *map(size_name, sizes)]]
    for operation in dict.fromkeys(row["operation"] for row in rows):
        ratios = by_size(having(rows, operation=operation), "speed")
        table.append([operation, *(speed(ratios[s]) if s in ratios else "" for s in sizes)])
    over = by_size(having(rows, "us_over_own"), "us_over_own")
    extra = (f"{over[size]:.0f}" if size <= 4 << 20 else "" for size in sizes)
    return [*table, ["(µs that all_reduce adds to mpx's own call)", *extra]]
