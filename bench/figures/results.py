"""The benchmarks' JSON, as scripts/measure.sh leaves it, and how its numbers are written."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Table = list[list[str]]
BySize = dict[int, float]


class NotMeasured(Exception):
    pass


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, pattern: str) -> list[Row]:
        """The objects in those files. A file has one, or several in a row."""
        found, decoder = [], json.JSONDecoder()
        for path in sorted(self._folder.glob(f"{pattern}.json")):
            text = path.read_text().strip()
            while text:
                value, end = decoder.raw_decode(text)
                found.append(value)
                text = text[end:].lstrip()
        if not found:
            raise NotMeasured(pattern)
        return found

    def rows(self, pattern: str, key: str = "results", /, **wanted: object) -> list[Row]:
        """Of all those runs' lists under `key`."""
        return having((row for run in self.load(pattern) for row in run[key]), **wanted)

    def speeds_by_mpi(self, collective: str) -> dict[str, BySize]:
        baseline = "mpi_allgather" if collective == "allgather" else "mpi_fp32_same_bytes"
        rows: dict[str, list[Row]] = defaultdict(list)
        for run in self.load(f"peers/*-{collective}-*"):
            rows[name_of_mpi(run["mpi"])] += run["results"]
        return {mpi: speeds(each, baseline) for mpi, each in rows.items()}

    def speeds_over_the_best_mpi(self, collective: str) -> BySize:
        every = list(self.speeds_by_mpi(collective).values())
        return {size: min(each[size] for each in every) for size in every[0]}


def having(rows: Iterable[Row], *keys: str, **wanted: object) -> list[Row]:
    return [row for row in rows if row.items() >= wanted.items() and row.keys() >= set(keys)]


def median(rows: Iterable[Row], *path: str) -> float:
    values: list[Any] = list(rows)
    for key in path:
        values = [value[key] for value in values]
    return float(statistics.median(values))


def by_size(rows: list[Row], *path: str) -> BySize:
    sizes = sorted({row["size"] for row in rows})
    return {size: median(having(rows, size=size), *path) for size in sizes}


def speeds(rows: list[Row], baseline: str) -> BySize:
    return by_size(rows, "compare", baseline, "ratio")


def name_of_mpi(version: str) -> str:
    name = next((n for n in ("Open MPI", "MPICH", "Intel") if n in version), "MPI")
    number = re.findall(r"\d+\.\d+", version)[:1]
    return " ".join(["Intel MPI" if name == "Intel" else name, *number])


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def speed(ratio: float) -> str:
    """A loss is bold."""
    text = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
    return f"**{text}**" if float(text) < 1 else text


def with_mean(ratios: BySize) -> list[str]:
    return [*map(speed, ratios.values()), speed(statistics.geometric_mean(ratios.values()))]


def percent(share: float) -> str:
    return f"{100 * share:.2g}%"
