"""The command line."""

import argparse
import sys

from benchmarks.cost.rank import GPT, GPUS_PER_HOST, MODES, PHASES, SMALL, Run, run_rank
from benchmarks.cost.tables import counts_table, waits_table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=sys.modules[__package__].__doc__)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=f"by default all: {', '.join(MODES)}")
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512], metavar="N", help="the world sizes")
    parser.add_argument("--small", action="store_true", help="a model of 2M parameters, not of 1.3B")
    parser.add_argument("--first-only", action="store_true", help="leave out rank 1")
    options = parser.parse_args()
    if unknown := [mode for mode in options.modes if mode not in MODES]:
        parser.error(f"there is no mode {unknown[0]!r}. Choose from {', '.join(MODES)}.")
    if any(world < 2 or world % min(world, GPUS_PER_HOST) for world in options.ranks):
        parser.error(f"--ranks takes 2 to {GPUS_PER_HOST}, or whole hosts of {GPUS_PER_HOST}.")
    shape, worlds = SMALL if options.small else GPT, sorted(set(options.ranks))

    first: dict[str, dict[int, Run]] = {}
    second: dict[str, dict[int, Run]] = {}
    for mode in options.modes or MODES:
        print(f"Counting {mode}", file=sys.stderr)
        first[mode] = {world: run_rank(MODES[mode], world, shape) for world in worlds}
        if not options.first_only:
            second[mode] = {world: run_rank(MODES[mode], world, shape, 1, run) for world, run in first[mode].items()}

    print(f"One rank of {' / '.join(map(str, worlds))}, with {shape} and {shape.batch}.")
    for phase in PHASES:
        print(f"\nPer {phase}:\n\n{counts_table(phase, first, second)}")
    print(f"\nWhere the host waits:\n\n{waits_table(first)}")


if __name__ == "__main__":
    main()
