"""One panel of bars for each case."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.compare.contenders import contender
from benchmarks.compare.sections import Section

_OURS, _PEER = "#2a6fbb", "#a8adb3"


def draw(sections: Sequence[Section], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(2, len(sections))
    rows = [sections[start : start + columns] for start in range(0, len(sections), columns)]
    heights = [1.0 + 0.26 * max(len(section.bars) for section in row) for row in rows]
    figure = Figure(figsize=(6.5 * columns, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
    for index, section in enumerate(sections):
        panel, bars = figure.add_subplot(grid[index]), list(section.bars.values())
        panel.barh(
            list(section.bars),
            [bar.median for bar in bars],
            xerr=[[bar.median - bar.low for bar in bars], [bar.high - bar.median for bar in bars]],
            color=[_OURS if contender(label.partition(":")[0]).kind == "coll" else _PEER for label in section.bars],
            error_kw={"linewidth": 0.8},
        )
        for place, bar in enumerate(bars):
            panel.annotate(f"{bar.median:.2f}", (bar.high, place), (4, 0), textcoords="offset points", va="center")
        panel.axvline(1, color="black", linewidth=0.6, linestyle=":")
        panel.set_title(section.name, loc="left", fontweight="bold")
        panel.set_xlabel(section.axis)
        panel.margins(x=0.12)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
