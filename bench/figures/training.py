"""The tables about the optimizer."""

import statistics

from results import Results, Row, Table, having, median, speed

STATES = ("fp32", "adaptive8", "bf16", "fp16", "fp8", "hif8", "mxfp8")


def step(results: Results) -> Table:
    def column(runs: list[Row]) -> list[str]:
        phases = (median(runs, "mpx", f"{phase}_ms") for phase in ("reduce", "update", "gather"))
        held = (("mpx", "total"), ("mpx", "resident"), ("baseline", "total"))
        return [
            *(speed(median(runs, name, "ratio")) for name in ("baseline", "bucketed")),
            f"{median(runs, 'over_memcpy'):.1f}",
            ", ".join(f"{ms:.1f}" for ms in phases),
            *(f"{median(runs, name, 'bytes', key) / 1e6:,.0f}" for name, key in held),
        ]

    names = [
        "Speed against the baseline",
        "Speed against the bucketed baseline",
        "Time over a memcpy of the gradients",
        "Milliseconds to reduce, update, gather",
        "MB per rank that mpx holds",
        "MB rise in resident memory, with a save and a load",
        "MB per rank that the baseline holds",
    ]
    models = ("flat", "split", "gpt2")
    columns = [column(results.rows("step/*", "models", model=model)) for model in models]
    return [["", *(f"`{m}`" for m in models)], *map(list, zip(names, *columns, strict=True))]


def loss_of(results: Results, name: str) -> list[str]:
    own, exact = (
        statistics.mean(run["loss"] for run in results.load(f"training/{each}-?"))
        for each in (name, "fp32")
    )
    return [f"{own:.4f}", f"{own / exact - 1:+.1%}" if name != "fp32" else ""]


def states(results: Results) -> Table:
    table = [["State", "Held-out loss", "Against fp32", "5th percentile", "50th", "95th"]]
    for state in STATES:
        (row,) = having(results.load("training/moments"), state=state)
        spread = (f"{value:.2f}" for value in row["percentiles"])
        table.append([f"`{state}`", *loss_of(results, state), *spread])
    return table


def options(results: Results) -> Table:
    names = {
        "lean": "bf16 weights, `adaptive8`, `remainder` and a bf16 shard",
        "wire": "`fp8` state, and the `mxfp8` wire",
        "feedback": "The same with error feedback",
    }
    rows = ([text, *loss_of(results, name)] for name, text in names.items())
    return [["Options", "Held-out loss", "Against fp32"], *rows]


def movement(results: Results) -> Table:
    rows = results.load("training/moments")
    table = [["Weights", "`adaptive8`", "`fp8`"]]
    for row in having(rows, "beside"):
        ratio = f"{row['beside']:.0e}".replace("1e+0", "10^").replace("1e+", "10^")
        moved = (f"{row[state]:.3f}" for state in ("adaptive8", "fp8"))
        table.append([f"Beside a gradient {ratio} times larger", *moved])
    for row in having(rows, "beta2"):
        name = f"Rows seen once in 150 steps, `beta2` {row['beta2']}"
        table.append([name, f"{row['adaptive8']:.3f}", ""])
    return table


def optimizers(results: Results) -> Table:
    rows = having(results.load("python/peers-*"), "optimizer")
    table = [["Optimizer", "ms", "mpx's speed", "MB per rank"]]
    for name in dict.fromkeys(row["optimizer"] for row in rows):
        ms, ratio, held = (
            median(having(rows, optimizer=name), k) for k in ("ms", "speed", "bytes")
        )
        table.append([name, f"{ms:.0f}", speed(ratio), f"{held / 1e6:.0f}"])
    return table


def local_adamw(results: Results) -> Table:
    (row,) = having(results.load("python/backend"), "optimizer")
    return [
        ["Optimizer", "Speed against fused AdamW with fp32 masters", "Bytes per parameter"],
        [f"`{row['optimizer']}`", speed(row["speed"]), f"{row['bytes_per_parameter']:.2f}"],
    ]


def lean(results: Results) -> Table:
    names = {
        "fp8": "`fp8`",
        "adaptive8": "`adaptive8`",
        "lean": "`adaptive8`, `remainder`, a bf16 shard and `release_grads`",
        "compare": "`fp8` with `compare_every=1`",
    }
    peaks = {row["way"]: f"{row['peak']:.2f}" for row in results.load("python/peak-*")}
    table = [["Options", "Bytes per owned element", "Peak bytes per parameter", "Speed"]]
    for way, name in names.items():
        rows = having(results.load("python/lean-*"), way=way)
        held, ratio = median(rows, "held"), median(rows, "speed")
        table.append([name, f"{held:.2f}", peaks.get(way, ""), speed(ratio)])
    return table


def finetune(results: Results) -> Table:
    runs = [results.load(f"finetune/{way}")[0] for way in ("ddp", "mpx")]
    return [
        ["", "DDP and fused `AdamW`", "`ShardedAdamW`, fp8 state"],
        ["Held-out loss", *(f"{run['held_out_loss']:.3f}" for run in runs)],
        ["Seconds per step, in all", *(f"{run['seconds_a_step']:.2f}" for run in runs)],
        ["Optimizer's MB per rank", *(f"{run['optimizer_bytes'] / 1e6:,.0f}" for run in runs)],
        ["Peak resident MB per rank", *(f"{r['peak_resident_bytes'] / 1e6:,.0f}" for r in runs)],
    ]


def trainers(results: Results) -> Table:
    names = {
        "trainer": "Trainer, on the backend with `mpx.torch.AdamW`",
        "fsdp": "FSDP2 with the same, resumed from 2 ranks on 3",
    }
    table = [["DistilGPT2", "mpx", "Reference"]]
    for key, name in names.items():
        runs = (results.load(f"trainers/{key}-{way}") for way in ("mpx", "reference"))
        table.append([name, *(f"{median(run, 'loss'):.4f}" for run in runs)])
    return table
