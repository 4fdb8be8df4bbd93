"""Rewrites the figures in docs/scaling.md, and draws its chart."""

import re
from pathlib import Path

from benchmarks.cost.prediction import Cluster
from benchmarks.cost.rank import MODES, Run
from benchmarks.cost.tables import Runs, counts_table, peak_gib, prediction_table, step_ms

_OURS, _PEER = ("#a9c7ea", "#5f98d6", "#1f5796"), ("#d4d7da", "#a8adb3", "#6d737a")
_SHOWN_BESIDES_STEPS = ("ddp", "fsdp2", "all_reduce", "reduce_scatter", "powersgd", "local_sgd")


def write(runs: Runs, alone: Run, page: Path) -> None:
    """Replace what stands between each ``<!-- NAME -->`` and ``<!-- end -->``."""
    few = {mode: runs[mode] for mode in _SHOWN_BESIDES_STEPS if mode in runs}
    blocks = {
        "step": counts_table("step", runs, {}),
        "validation": counts_table("validation", few, {}),
        "save": counts_table("save", few, {}),
        "prediction": prediction_table(runs, alone),
        "constants": str(Cluster()),
    }
    pattern = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    page.write_text(pattern.sub(lambda m: f"<!-- {m[1]} -->\n\n{blocks[m[1]]}\n\n<!-- end -->", page.read_text()))
    _draw(runs, alone, page.with_suffix(".png"))


def _draw(runs: Runs, alone: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.4 + 0.42 * len(runs)), layout="constrained")
    worlds = list(next(iter(runs.values())))
    height = 0.8 / len(worlds)
    panels = figure.subplots(1, 2, sharey=True)
    for panel, value, axis in zip(panels, (step_ms, peak_gib), ("Step, ms", "Peak memory, GiB"), strict=True):
        limit = 4 * value(alone)  # one far longer bar would flatten the rest; its label has the figure
        for i, world in enumerate(worlds):
            values = [value(each[world]) for each in runs.values()]
            bars = panel.barh(
                [row + (i + 0.5) * height - 0.4 for row in range(len(runs))],
                [min(each, limit) for each in values],
                height,
                color=[(_OURS if MODES[mode].kind == "coll" else _PEER)[i % 3] for mode in runs],
                label=f"{world} GPUs",
            )
            panel.bar_label(bars, [f"{v:,.0f}{' (cut off)' * (v > limit)}" for v in values], padding=2, fontsize=7)
        panel.axvline(value(alone), color="black", linewidth=0.6, linestyle=":", label="One GPU alone")
        panel.set_xlabel(axis)
        panel.margins(x=0.16, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(runs)), list(runs))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Calculated, not measured", fontweight="bold")
    figure.savefig(path, dpi=90)
