"""Step time: all contenders stay alive side by side and take short turns."""

import math
from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from benchmarks.compare.cases import Case
from benchmarks.compare.contenders import contender
from benchmarks.compare.jobs import Job
from benchmarks.compare.launching import entrants, launch, seconds, shuffled, surviving, turn
from benchmarks.compare.link import shaped_link
from benchmarks.compare.pacer import Reading, Steps
from benchmarks.compare.sections import Section, counted
from benchmarks.compare.stats import estimate, paired_ratio

COMPARED_STEPS = 32
"""Over more steps, training itself would blow rounding up into a visible gap."""
LOSS_TOLERANCE = {"cpu": 1e-5, "cuda": 1e-4}

History = list[list[Reading]]


def measure_speed(case: Case) -> Section:
    count = f"{counted(case.launches * case.rounds, 'round')} of {counted(case.steps, 'step')}"
    section = Section(case.name, f"{case}; {count}.")
    step_s: dict[str, list[float]] = defaultdict(list)
    histories: dict[str, History] = defaultdict(list)
    names = entrants(case, section)
    for _ in range(case.launches):
        with ExitStack() as stack:
            link = stack.enter_context(shaped_link(case.rate)) if case.rate else None
            jobs = {}
            for name in shuffled(names):
                with surviving(name, section):
                    job = stack.enter_context(launch(case, name, link))
                    histories[name] = [job.answers(), job.ask(Steps(case.warm_up))]
                    jobs[name] = job
            for _ in range(case.rounds):
                for name, value in _round(case, jobs, histories, section).items():
                    step_s[name].append(value)
            names = [name for name in names if name in jobs]
    if names:
        _summarise(case, {name: step_s[name] for name in names}, histories, section)
    return section


def _round(case: Case, jobs: dict[str, Job], histories: dict[str, History], section: Section) -> dict[str, float]:
    """Seconds per step of each contender. One that fails is dropped from ``jobs``."""
    for name in shuffled(jobs):
        job = jobs.pop(name)
        with surviving(name, section):
            histories[name].append(job.ask(turn(case)))
            jobs[name] = job
    return {name: seconds(histories[name][-1]) / case.steps for name in jobs}


def _summarise(case: Case, step_s: dict[str, list[float]], histories: dict[str, History], section: Section) -> None:
    baseline = next(iter(step_s))
    losses = {name: _losses(histories[name]) for name in step_s}
    section.samples = {"step_s": step_s, "losses": losses}
    reference = next((name for name in step_s if contender(name).exact), None)
    section.header = ["Contender", "ms per step", f"Speed against `{baseline}`", "Loss gap"]
    section.axis = f"speed against {baseline}"
    for name, values in step_s.items():
        section.bars[name] = paired_ratio(step_s[baseline], values)
        gap = loss_gap(losses[name], losses[reference]) if reference else None
        exact = contender(name).exact
        if not all(map(math.isfinite, losses[name])):
            section.errors.append(f"`{name}` has a loss that is not finite.")
        elif exact and gap is not None and gap > LOSS_TOLERANCE[case.device]:
            section.errors.append(f"`{name}` is exact, but its loss is {gap:.1e} away from that of `{reference}`.")
        milliseconds = estimate([1000 * value for value in values])
        section.rows.append(
            [
                f"`{name}`",
                format(milliseconds, ".0f" if milliseconds.median >= 100 else ".2f"),
                "1" if name == baseline else f"{section.bars[name]:.3f}",
                "" if gap is None else f"{gap:.0e}".replace("0e+00", "0") + ("" if exact else " (not exact)"),
            ]
        )


def loss_gap(losses: list[float], reference: list[float]) -> float:
    """The largest relative difference over the steps that both took; infinite if a loss is not finite."""
    gaps = [abs(loss / expected - 1) for loss, expected in zip(losses, reference, strict=False)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def _losses(history: History) -> list[float]:
    """Step by step, the mean over the ranks."""
    steps = np.concatenate([np.mean([reading.losses for reading in readings], 0) for readings in history])
    return steps[:COMPARED_STEPS].tolist()
