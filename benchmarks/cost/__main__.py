"""The command line."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.compare.models import Transformer
from benchmarks.cost import page
from benchmarks.cost.rank import ALONE, GPT, MODES, PHASES, SMALL, Run, run_rank
from benchmarks.cost.tables import counts_table, prediction_table, waits_table
from benchmarks.cost.trace import GPUS_PER_HOST

_PAGE = Path(__file__).parents[2] / "docs" / "scaling.md"
_WORKERS = 2


def main() -> None:
    options = _parse()
    shape, worlds = SMALL if options.small else GPT, sorted(set(options.ranks))
    jobs = [(mode, world) for mode in options.modes or MODES for world in worlds]
    first: dict[str, dict[int, Run]] = {}
    second: dict[str, dict[int, Run]] = {}
    with ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("fork")) as pool:
        alone = pool.submit(run_rank, ALONE, 1, shape)
        for (mode, world), runs in zip(jobs, pool.map(partial(_count, shape, options.first_only), jobs), strict=True):
            print(f"Counted {mode} on {world} ranks", file=sys.stderr)
            for ranks, run in zip((first, second), runs, strict=False):
                ranks.setdefault(mode, {})[world] = run

    print(f"One rank of {' / '.join(map(str, worlds))}, with {shape} and {shape.batch}.")
    for phase in PHASES:
        print(f"\nPer {phase}:\n\n{counts_table(phase, first, second)}")
    print(f"\nWhere the host waits:\n\n{waits_table(first)}")
    print(f"\nCalculated, not measured:\n\n{prediction_table(first, alone.result())}")
    if options.write:
        page.write(first, alone.result(), options.write)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=sys.modules[__package__].__doc__)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=f"by default all: {', '.join(MODES)}")
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512], metavar="N", help="the world sizes")
    parser.add_argument("--small", action="store_true", help="a model of 2M parameters, not of 1.3B")
    parser.add_argument("--first-only", action="store_true", help="leave out rank 1")
    parser.add_argument(
        "--write", nargs="?", const=_PAGE, type=Path, metavar="PAGE", help="rewrite docs/scaling.md and its chart"
    )
    options = parser.parse_args()
    if unknown := [mode for mode in options.modes if mode not in MODES]:
        parser.error(f"there is no mode {unknown[0]!r}. Choose from {', '.join(MODES)}.")
    if any(world < 2 or world % min(world, GPUS_PER_HOST) for world in options.ranks):
        parser.error(f"--ranks takes 2 to {GPUS_PER_HOST}, or whole hosts of {GPUS_PER_HOST}.")
    if options.write == _PAGE and (options.small or options.modes or options.ranks != parser.get_default("ranks")):
        parser.error("the manual's page describes the default model, modes and ranks. Give --write a copy of it.")
    if options.write and not options.write.is_file():
        parser.error(f"there is no page {options.write} to rewrite.")
    return options


def _count(shape: Transformer, first_only: bool, job: tuple[str, int]) -> list[Run]:
    mode, world = job
    first = run_rank(MODES[mode], world, shape)
    return [first] if first_only else [first, run_rank(MODES[mode], world, shape, 1, first)]


if __name__ == "__main__":
    main()
