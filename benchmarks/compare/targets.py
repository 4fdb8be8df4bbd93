"""The project's performance targets, judged on what was measured."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

from benchmarks.compare.scaling import PHASES
from benchmarks.compare.sections import Section
from benchmarks.compare.stats import Estimate, estimate, paired_ratio

_RELATIONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "under": operator.lt}
_OURS = ("all_reduce", "reduce_scatter")
_PEERS = ("ddp", "ddp_zero", "fsdp2", "deepspeed")
_TENSORS = {"small": 2_000, "large": 20_000}


@dataclass(frozen=True)
class Target:
    case: str
    what: str
    relation: str
    bound: float
    measure: Callable[[Section], Estimate]
    """Raises KeyError if a contender that it needs did not run."""

    def verdict(self, value: Estimate) -> str:
        """The median decides; the interval says whether another run might decide otherwise."""
        low, median, high = (_RELATIONS[self.relation](x, self.bound) for x in (value.low, value.median, value.high))
        return ("met" if median else "missed") + ("" if low == high else ", within noise")


def judge(sections: Mapping[str, Section]) -> Iterator[list[str]]:
    """A table row for each target of the cases that were asked for."""
    for section in sections.values():
        for target in (target for target in targets() if target.case == section.name):
            row = [target.case, target.what, f"{target.relation} {target.bound:g}"]
            try:
                value = target.measure(section)
            except KeyError:
                yield [*row, "", "not measured"]
            else:
                yield [*row, f"{value:.3f}", _verdict(target, value, section)]


def _verdict(target: Target, value: Estimate, section: Section) -> str:
    if section.errors:
        return "not judged: the case has errors"
    return target.verdict(value) if section.judged else "not judged: the case was changed"


def targets() -> Iterator[Target]:
    for case in ("main", "heavy", "tiny", "tensors", "shaped", "gpu_main", "gpu_tiny", "gpu_tensors"):
        yield _faster(case, "all_reduce", "tuned_ddp", 1 if case == "tiny" else 0.97)
    yield _faster("main", "reduce_scatter", "tuned_ddp", 1.2)
    yield _faster("tiny", "reduce_scatter", "tuned_ddp", 0.9)
    yield from (_faster("validation", name, "tuned_ddp", 0.9) for name in _OURS)
    yield from (_faster("main", "reduce_scatter", peer, 1) for peer in _PEERS)
    yield _faster("shaped", "overlap", "tuned_ddp", 1.2)
    for name in ("bf16", "overlap_bf16"):
        yield _faster("shaped", name, "tuned_ddp", 1.5)
        yield from (_faster("shaped", name, peer, 1, "above") for peer in ("ddp_bf16_hook", "ddp_fp16_hook"))
    yield from (_faster("local_sgd", "local_sgd", reference, 0.85) for reference in ("no_comm", "one_rank"))
    yield _faster("local_sgd", "delayed", "no_comm", 0.9)
    yield _faster("muon", "reduce_scatter", "all_reduce", 1.3)
    for peer, bound in ("tuned_ddp", 0.33), ("deepspeed_bf16", 1):
        share = partial(_ratio, "steady_bytes", "masters", peer)
        yield Target("masters", f"`masters` peak against `{peer}`, steady steps", "at most", bound, share)
    for case, quantity, words in [
        ("memory", "whole_bytes", "whole process"),
        ("memory", "above_baseline_bytes", "above baseline"),
        ("memory", "steady_bytes", "steady steps"),
        ("gpu_memory", "whole_bytes", "GPU tensors"),
    ]:
        share = partial(_ratio, quantity, "reduce_scatter", "tuned_ddp")
        yield Target(case, f"`reduce_scatter` peak against `tuned_ddp`, {words}", "at most", 0.5, share)
    for case in ("parameters_x10", "tensors_x10"):
        for name in _OURS:
            for quantity in ("time", "memory"):
                what = f"`{name}` {quantity} growth, worst phase"
                yield Target(case, what, "at most", 11, partial(_worst_growth, name, quantity))
    for name, phase, (size, tensors) in product(_OURS, ("set-up", "checkpoint", "resume"), _TENSORS.items()):
        what = f"`{name}` {phase} time against `tuned_ddp`, {tensors:,} tensors"
        yield Target("tensors_x10", what, "at most", 1.2, partial(_phase_ratio, name, phase, size))
    slowdown = partial(_ratio, "step_s", "invariant", "deterministic")
    for case in ("invariant", "gpu_invariant"):
        yield Target(case, "`invariant` step time against `deterministic`", "at most", 1.05, slowdown)
    for name in ("all_reduce", "reduce_scatter", "overlap", "bf16"):
        yield Target("gpu_waits", f"`{name}` host waits per step", "at most", 0, partial(_host_waits, name))


def _faster(case: str, name: str, other: str, bound: float, relation: str = "at least") -> Target:
    return Target(case, f"`{name}` speed against `{other}`", relation, bound, partial(_ratio, "step_s", other, name))


def _ratio(quantity: str, above: str, below: str, section: Section) -> Estimate:
    return paired_ratio(section.samples[quantity][above], section.samples[quantity][below])


def _phase_ratio(name: str, phase: str, size: str, section: Section) -> Estimate:
    times = section.samples[f"{phase} time"]
    return paired_ratio(times[name][size], times["tuned_ddp"][size])


def _worst_growth(name: str, quantity: str, section: Section) -> Estimate:
    return max((section.bars[f"{name}: {phase} {quantity}"] for phase in PHASES), key=lambda growth: growth.median)


def _host_waits(name: str, section: Section) -> Estimate:
    return estimate(section.samples["host_waits"][name])
