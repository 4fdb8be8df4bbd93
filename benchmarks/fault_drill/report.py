"""The finished steps lost per fault, as Markdown tables."""

from collections.abc import Iterable

from benchmarks.fault_drill.drill import Outcome
from benchmarks.fault_drill.faults import KINDS, MODES, MOMENTS


def tables(outcomes: list[Outcome]) -> str:
    """A cell has the mean, and in brackets the most and the number of faults."""
    cases = {
        " ".join(filter(None, (kind, excuse and f"({excuse})"))): [
            one for one in outcomes if (one.fault.kind, one.excuse) == (kind, excuse)
        ]
        for kind in KINDS
        for excuse in sorted({one.excuse for one in outcomes})
    }
    by_kind = [[name, *(_cell(group, mode) for mode in MODES)] for name, group in cases.items() if group]
    by_kind.append(["all", *(_cell(outcomes, mode) for mode in MODES)])
    survived = [one for one in outcomes if one.excuse != "no survivor"]
    columns = [(mode, kind) for mode in MODES for kind in KINDS]
    by_moment = [
        [moment, *(_cell([one for one in group if one.fault.kind == kind], mode) for mode, kind in columns)]
        for moment in MOMENTS
        if (group := [one for one in survived if one.fault.moment == moment])
    ]
    return "\n\n".join(
        [
            "Finished steps lost per fault: mean (most; faults)",
            _table(["Fault", *MODES], by_kind),
            _table(["Moment, without kills of a lone rank", *map(", ".join, columns)], by_moment),
        ]
    )


def _cell(outcomes: Iterable[Outcome], mode: str) -> str:
    lost = [one.lost for one in outcomes if one.fault.launch.mode == mode]
    return f"{sum(lost) / len(lost):.2g} ({max(lost)}; {len(lost)})" if lost else ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
