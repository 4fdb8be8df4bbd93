"""How time and memory grow with a model ten times as large."""

import statistics
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.compare.cases import Case
from benchmarks.compare.launching import entrants, launch, seconds, shuffled, surviving, turn
from benchmarks.compare.pacer import Reading, Save, Steps
from benchmarks.compare.sections import Section, counted
from benchmarks.compare.stats import paired_ratio

PHASES = ("set-up", "step", "checkpoint", "resume")
_UNITS = {"time": ("ms", 1e3), "memory": ("MiB", 2**-20)}

Sizes = dict[str, dict[str, list[list[Reading]]]]
"""For the small model and the large one, the readings of each phase."""


def measure_scaling(case: Case) -> Section:
    section = Section(case.name, f"{case}; {counted(case.launches, 'launch')}.", axis="growth")
    section.header = ["Contender", "Phase", "Time", "Growth", "Peak memory above baseline", "Growth"]
    found = {name: {"small": defaultdict(list), "large": defaultdict(list)} for name in entrants(case, section)}
    for _ in range(case.launches):
        survivors = set()
        for name in shuffled(found):
            with surviving(name, section):
                _run_both_sizes(case, name, found[name])
                survivors.add(name)
        found = {name: sizes for name, sizes in found.items() if name in survivors}
    for name, sizes in found.items():
        section.rows += [_summarise(case, name, phase, sizes, section) for phase in PHASES]
    return section


def _summarise(case: Case, name: str, phase: str, sizes: Sizes, section: Section) -> list[str]:
    cells = [f"`{name}`", phase]
    for quantity, (unit, scale) in _UNITS.items():
        measure = seconds if quantity == "time" else _bytes
        steps = case.steps if (phase, quantity) == ("step", "time") else 1
        values = {size: [measure(readings) / steps for readings in phases[phase]] for size, phases in sizes.items()}
        section.samples.setdefault(f"{phase} {quantity}", {})[name] = values
        growth = section.bars[f"{name}: {phase} {quantity}"] = paired_ratio(values["large"], values["small"])
        medians = [f"{statistics.median(samples) * scale:,.0f}" for samples in values.values()]
        cells += [f"{' to '.join(medians)} {unit}", f"{growth:.1f}"]
    return cells


def _run_both_sizes(case: Case, name: str, sizes: Sizes) -> None:
    assert case.larger is not None
    cases = {"small": case, "large": replace(case, model=case.larger)}
    with ExitStack() as stack:
        jobs = {}
        for size, sized in cases.items():
            jobs[size] = stack.enter_context(launch(sized, name))
            sizes[size]["set-up"].append(jobs[size].answers())
            jobs[size].ask(Steps(case.warm_up))
        for phase, request in [*[("step", turn(case))] * case.rounds, ("checkpoint", Save())]:
            for size, job in jobs.items():
                sizes[size][phase].append(job.ask(request))
        for size, job in jobs.items():
            with launch(cases[size], name, resuming=job) as resumed:
                sizes[size]["resume"].append(resumed.answers())


def _bytes(readings: list[Reading]) -> float:
    return max(reading.peak_bytes - reading.baseline_bytes for reading in readings)
