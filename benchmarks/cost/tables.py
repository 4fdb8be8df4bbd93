"""The counts, as Markdown."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.cost.prediction import Cluster
from benchmarks.cost.rank import PHASES, Run
from benchmarks.cost.trace import HostWait

Runs = Mapping[str, Mapping[int, Run]]
"""By mode and world size."""

_COLUMNS = {
    "collectives": "Collectives",
    "collective_bytes": "Their MB",
    "control_rounds": "Control rounds",
    "control_messages": "Control messages",
    "control_bytes": "Their MB",
    "operations": "Operations",
    "host_waits": "Host waits",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def series(values: Iterable[float]) -> str:
    """One figure for each world size, or a single one if all read the same."""
    texts = [f"{value:,.0f}" if value >= 10 else f"{value:.2g}" if value >= 0.005 else "0" for value in values]
    return texts[0] if len(set(texts)) == 1 else " / ".join(texts)


def counts_table(phase: str, first: Runs, second: Runs) -> str:
    """A row for rank 0, and one for rank 1 where that differs. Modes that read the same share a row."""
    labels: dict[tuple[str, ...], list[str]] = {}
    for mode, runs in first.items():
        own, other = _cells(runs, phase), _cells(second.get(mode) or runs, phase)
        labels.setdefault(own, []).append(f"`{mode}`")
        if other != own:
            labels.setdefault(other, []).append(f"`{mode}` (rank 1)")
    return table(["Mode", *_COLUMNS.values()], ([", ".join(names), *cells] for cells, names in labels.items()))


def waits_table(first: Runs) -> str:
    """Where the host waits, in the largest job."""
    rows = []
    for mode, runs in first.items():
        places = [Counter(wait.place for wait in runs[max(runs)].during(phase, HostWait)) for phase in PHASES]
        rows.append([f"`{mode}`", *(", ".join(f"{place} ({n})" for place, n in each.items()) for each in places)])
    return table(["Mode", *PHASES], rows)


def step_ms(run: Run) -> float:
    return 1e3 * Cluster().elapsed(run.events, run.spans["step"]) / run.steps


def peak_gib(run: Run) -> float:
    return run.peak_bytes / 2**30


def prediction_table(first: Runs, alone: Run) -> str:
    worlds = list(next(iter(first.values())))
    rows = {"One GPU alone": [alone] * len(worlds)} | {f"`{mode}`": runs.values() for mode, runs in first.items()}
    header = [f"{name} {world}" for name in ("Step in ms at", "GiB at") for world in worlds]
    cells = (
        [label, *(f"{step_ms(run):,.0f}" for run in runs), *(f"{peak_gib(run):.1f}" for run in runs)]
        for label, runs in rows.items()
    )
    return table(["Mode", *header], cells)


def _cells(runs: Mapping[int, Run], phase: str) -> tuple[str, ...]:
    counts = [run.counts(phase) for run in runs.values()]
    units = {name: 1e6 if name.endswith("bytes") else 1 for name in _COLUMNS}
    return tuple(series(getattr(each, name) / unit for each in counts) for name, unit in units.items())
