"""How time and memory grow with a model ten times as large."""

import statistics
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.compare.cases import Case
from benchmarks.compare.launching import entrants, launch, seconds, surviving, turn
from benchmarks.compare.pacer import Reading, Save, Steps
from benchmarks.compare.sections import Section, counted
from benchmarks.compare.stats import paired_ratio

PHASES = ("set-up", "step", "checkpoint")
_UNITS = {"time": ("ms", 1e3), "memory": ("MiB", 2**-20)}


def measure_scaling(case: Case) -> Section:
    section = Section(case.name, f"{case}; {counted(case.launches, 'launch')}.", axis="growth")
    section.header = ["Contender", "Phase", "Time", "Growth", "Peak memory above baseline", "Growth"]
    for name in entrants(case, section):
        with surviving(name, section):
            sizes = _run_both_sizes(case, name)
            for phase in PHASES:
                cells = [f"`{name}`", phase]
                for quantity, (unit, scale) in _UNITS.items():
                    measure = seconds if quantity == "time" else _bytes
                    small, large = ([measure(readings) for readings in size[phase]] for size in sizes)
                    if quantity == "time" and phase == "step":
                        small, large = ([value / case.steps for value in values] for values in (small, large))
                    section.samples.setdefault(f"{phase} {quantity}", {})[name] = {"small": small, "large": large}
                    growth = section.bars[f"{name}: {phase} {quantity}"] = paired_ratio(large, small)
                    medians = [f"{statistics.median(values) * scale:,.0f}" for values in (small, large)]
                    cells += [f"{' to '.join(medians)} {unit}", f"{growth:.1f}"]
                section.rows.append(cells)
    return section


def _run_both_sizes(case: Case, name: str) -> list[dict[str, list[list[Reading]]]]:
    """For the small model and the large one, the readings of each phase."""
    assert case.larger is not None
    sizes: list[dict[str, list[list[Reading]]]] = [defaultdict(list), defaultdict(list)]
    for _ in range(case.launches):
        with ExitStack() as stack:
            jobs = []
            for size, model in zip(sizes, (case.model, case.larger), strict=True):
                jobs.append(stack.enter_context(launch(replace(case, model=model), name)))
                size["set-up"].append(jobs[-1].answers())
                jobs[-1].ask(Steps(case.warm_up))
            for phase, request in [*[("step", turn(case))] * case.rounds, ("checkpoint", Save())]:
                for size, job in zip(sizes, jobs, strict=True):
                    size[phase].append(job.ask(request))
    return sizes


def _bytes(readings: list[Reading]) -> float:
    return max(reading.peak_bytes - reading.baseline_bytes for reading in readings)
