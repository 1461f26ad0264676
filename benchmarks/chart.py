"""Draws docs/performance.png from the table of ratios in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
ROW = re.compile(r"^\| ([^|]+) \| [^|]+ \| ([\d.]+) \(([\d.]+) to ([\d.]+)\) \|[^|]*\|$", re.MULTILINE)


def main():
    section = PAGE.read_text(encoding="utf-8").partition("## Wrapping")[2].partition("\n## ")[0]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for work, *figures in ROW.findall(section):
        ratio, low, high = map(float, figures)
        axes.barh(work, ratio, xerr=[[ratio - low], [high - ratio]], color="tab:blue", height=0.6)
    axes.legend([axes.axvline(1, color="grey", linestyle="--")], ["baseline"])
    axes.invert_yaxis()
    axes.set_xlabel("crossgrad relative to the baseline (lower is better)")
    figure.savefig(PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
