"""What the lossy modes cost in validation loss."""

import math
from functools import partial

from benchmarks.compare.cases import Case
from benchmarks.compare.contenders import contender
from benchmarks.compare.jobs import Job
from benchmarks.compare.launching import entrants, surviving
from benchmarks.compare.sections import Section, counted
from benchmarks.compare.stats import estimate
from benchmarks.compare.training import train_and_validate


def measure_quality(case: Case) -> Section:
    length = f"{counted(case.steps, 'step')}; {counted(case.rounds, 'seed')}"
    section = Section(case.name, f"{case}; {length}. Losses are in nats per byte.")
    losses: dict[str, list[float]] = {}
    for name in entrants(case, section):
        with surviving(name, section):
            losses[name] = [_validation_loss(case, name, seed) for seed in range(case.rounds)]
    section.samples["val_loss"] = losses
    baseline = next(iter(losses), "")
    section.header = ["Contender", "Validation loss", f"Above `{baseline}`, same seed"]
    section.axis = f"validation loss against {baseline}"
    for name, values in losses.items():
        if not all(map(math.isfinite, values)):
            section.errors.append(f"`{name}` diverged: {values}.")
            continue
        pairs = list(zip(values, losses[baseline], strict=True))
        excess = estimate([loss - exact for loss, exact in pairs])
        section.rows.append([f"`{name}`", f"{estimate(values):.4f}", "" if name == baseline else f"{excess:+.4f}"])
        section.bars[name] = estimate([loss / exact for loss, exact in pairs])
    if case.rounds == 1 and losses:
        with surviving(baseline, section):
            other = _validation_loss(case, baseline, seed=1)
            section.notes.append(f"For scale: with another seed, `{baseline}` reaches {other:.4f}.")
    return section


def _validation_loss(case: Case, name: str, seed: int) -> float:
    with Job(partial(train_and_validate, case, contender(name), seed), case.world, case.device) as job:
        return job.answers()[0]
