"""Compare lightning_coll with its peers, and say which targets are met. docs/benchmarks.md has the method."""

import argparse
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.compare.cases import CASES, GROUPS, Case
from benchmarks.compare.contenders import CONTENDERS, contender
from benchmarks.compare.link import Unavailable
from benchmarks.compare.memory import measure_memory
from benchmarks.compare.probing import count_host_waits, profile
from benchmarks.compare.quality import measure_quality
from benchmarks.compare.report import Report
from benchmarks.compare.scaling import measure_scaling
from benchmarks.compare.sections import Section
from benchmarks.compare.speed import measure_speed
from lightning_coll import CollStrategy

_MEASUREMENTS: dict[str, Callable[[Case], Section]] = {
    "speed": measure_speed,
    "memory": measure_memory,
    "scaling": measure_scaling,
    "quality": measure_quality,
    "waits": count_host_waits,
}


def main(arguments: Sequence[str]) -> int:
    """Return 1 if a contender failed or its loss is wrong. A missed target is no error."""
    options = _parse(arguments)
    report = Report(options.out, arguments)
    for case in options.cases:
        started = time.monotonic()
        try:
            if case.device == "cuda" and not torch.cuda.device_count():
                raise Unavailable("there is no GPU")
            section = profile(case, options.profile) if options.profile else _MEASUREMENTS[case.kind](case)
        except Unavailable as reason:
            section = Section(case.name, f"Not run: {reason}.")
        section.judged = case.same_task(CASES[case.name])
        report.add(section)
        print(f"({case.name} took {time.monotonic() - started:.0f} s)", file=sys.stderr)
    report.finish(with_targets=not options.profile)
    return int(any(section.errors for section in report.sections.values()))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    option = parser.add_argument
    groups = "; ".join(f"{name} ({', '.join(case.name for case in group)})" for name, group in GROUPS.items())
    option("cases", nargs="*", type=_cases, metavar="CASE", help=f"groups or single cases (default: all): {groups}")
    option(
        "--contenders",
        nargs="+",
        action="extend",
        type=_checked_contender,
        metavar="NAME",
        help=f"instead of each case's own; the first is the baseline. Of {', '.join(CONTENDERS)}; "
        "NAME:option=value,... is a variant, and NAME:again a twin that shows the noise",
    )
    option("--rounds", type=_count, help="samples per launch; for quality, seeds")
    option("--steps", type=_count, help="measured steps per turn; for quality, the length of training")
    option("--launches", type=_count, help="times to run each case on fresh processes")
    option("--ranks", dest="world", metavar="RANKS", type=_count, help="instead of each case's own number")
    option("--rate", help="of the shaped link, as tc writes it (default: 1gbit)")
    option("--profile", choices=["python", "torch"], help="print profiles of steady steps instead of measuring")
    option("--smoke", action="store_true", help="toy sizes, to check that everything runs")
    results = Path(__file__).parents[1] / "results" / time.strftime("%Y%m%d-%H%M%S")
    option("--out", type=Path, default=results, help="folder for the results (default: in benchmarks/results)")
    options = parser.parse_args(arguments)
    chosen = dict.fromkeys(case for cases in options.cases for case in cases) or CASES.values()
    options.cases = [_adjusted(case, options) for case in chosen]
    if options.rate and not any(case.rate for case in options.cases):
        parser.error("--rate has no effect: none of these cases uses the shaped link")
    for case in options.cases:
        if objection := _objection(case, options):
            parser.error(f"{case.name} {objection}. Name the cases to run without it.")
    return options


def _adjusted(case: Case, options: argparse.Namespace) -> Case:
    case = case.toy() if options.smoke else case
    changes = {name: getattr(options, name) for name in ("launches", "rounds", "steps", "world")}
    changes |= {"contenders": tuple(dict.fromkeys(options.contenders or ())), "rate": case.rate and options.rate}
    return replace(case, **{name: value for name, value in changes.items() if value})


def _objection(case: Case, options: argparse.Namespace) -> str | None:
    if case.rate and case.world != 2:
        return "runs on a link with 2 ends, so it takes no other --ranks"
    if case.kind == "quality" and options.profile:
        return "cannot be profiled"
    if case.kind == "quality" and {contender(name).kind for name in case.contenders} - {"coll", "ddp"}:
        return "trains the recipe unchanged, which only our contenders and ddp's can"
    return None


def _cases(name: str) -> Sequence[Case]:
    if name not in GROUPS | CASES:
        raise argparse.ArgumentTypeError(f"there is no case {name!r}. Choose from {', '.join(GROUPS | CASES)}.")
    return GROUPS.get(name) or [CASES[name]]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _checked_contender(spec: str) -> str:
    try:
        if (entry := contender(spec)).kind == "coll":
            CollStrategy(**{"micro_batches_per_step": 2, **entry.options})
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return spec


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinding removes the ranks and the link
    sys.exit(main(sys.argv[1:]))
