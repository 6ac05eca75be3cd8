"""Rewrites the manual's tables and plots from the JSON of scripts/measure.sh.

A table lies between the comments <!-- MODULE.FUNCTION --> and <!-- end -->, and that function of
this folder makes it. What has not been measured stays as it is.
"""

import argparse
import importlib
import re
from pathlib import Path

import plots
from matplotlib.figure import Figure
from results import NotMeasured, Results

ROOT = Path(__file__).parents[2]


def update_tables(page: Path, results: Results) -> None:
    def rewritten(old: re.Match[str]) -> str:
        try:
            head, *rows = getattr(importlib.import_module(old[1]), old[2])(results)
        except NotMeasured as missing:
            print(f"{old[1]}.{old[2]} stays, since there is no {missing}")
            return old[0]
        lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
        lines.insert(1, "|---" * len(head) + "|")
        return "\n".join([f"<!-- {old[1]}.{old[2]} -->", "", *lines, "", "<!-- end -->"])

    table = re.compile(r"<!-- (\w+)\.(\w+) -->.*?<!-- end -->", re.S)
    page.write_text(table.sub(rewritten, page.read_text()))


def update_plots(results: Results) -> None:
    for draw, columns in ((plots.speed, 3), (plots.error, 2), (plots.finetune, 2)):
        figure = Figure(figsize=(7, 3.6), layout="constrained")
        axes = figure.subplots()
        try:
            draw(axes, results)
        except NotMeasured as missing:
            print(f"{draw.__name__}.png stays, since there is no {missing}")
            continue
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns)
        figure.savefig(ROOT / f"docs/images/{draw.__name__}.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    results = Results(parser.parse_args().folder)
    for page in ("README.md", "docs/performance.md"):
        update_tables(ROOT / page, results)
    update_plots(results)


if __name__ == "__main__":
    main()
