"""Kill ranks, raise in them and send them SIGTERM, and restart on 1 to 5 ranks after each fault.

The seed fixes each fault's kind, victim and moment, and each launch's world size and mode. Where the other ranks are at
that moment is up to the scheduler. The exit status is 0 only if nothing went wrong.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fault_drill.drill import PROBLEMS, Drill
from benchmarks.fault_drill.faults import KINDS, MODES, MOMENTS, plan
from benchmarks.fault_drill.report import tables


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fault_drill", description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="how many (default: 300)")
    parser.add_argument("--seed", type=int, default=0, help="of the faults (default: 0)")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="only these")
    parser.add_argument("--moments", nargs="+", choices=MOMENTS, default=MOMENTS, help="only these")
    parser.add_argument("--mode", choices=MODES, help="for every launch with a fault")
    parser.add_argument("--folder", type=Path, help="make the runs' folder in this one, and keep it")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    if options.folder and not options.folder.is_dir():
        parser.error(f"--folder: {options.folder} is not a folder")
    faults = plan(options.faults, options.seed, options.kinds, options.moments)
    if options.mode:
        faults = [fault._replace(launch=fault.launch._replace(mode=options.mode)) for fault in faults]
    started, root = time.monotonic(), Path(tempfile.mkdtemp(prefix="fault-drill-", dir=options.folder)).absolute()
    drill = Drill(root)
    drill.run(faults, options.seed)
    print(f"\n{tables(drill.outcomes)}\n")
    print(f"{len(drill.outcomes)} faults in {drill.runs} runs, seed {options.seed}, {time.monotonic() - started:.0f} s")
    print(f"The unbroken one-rank run ends with {drill.digest}")
    for name in PROBLEMS:
        print(f"{drill.problems[name]:5d}  {name}")
    if drill.problems or options.folder:
        print(f"The logs and checkpoints are in {root}")
    else:
        shutil.rmtree(root)
    return 1 if drill.problems else 0


if __name__ == "__main__":
    sys.exit(main())
