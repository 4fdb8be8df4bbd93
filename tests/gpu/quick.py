"""One check of the NCCL path, for a bare machine with one GPU: ``python -m tests.gpu.quick [strict]``.

It needs torch, Lightning and NumPy alone, starts two ranks once, and prints each result as it comes. With ``strict`` it
runs on CPUs, over the backend that imitates NCCL's rules.
"""

import os

# The ranks are forked from this process: it must start neither a thread pool nor CUDA.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import sys
import tempfile
import time
import traceback

import lightning
import torch

from tests.gpu.checks import CHECKS, WORLD
from tests.harness import current_backend, fork_ranks, report

DEADLINE_S = 450


def run_checks(console):
    """Inside a rank. Returns the number of failures."""
    rank, failures = int(os.environ["RANK"]), 0
    if rank == 0:
        on_gpu = current_backend() == "nccl"
        place = f"{torch.cuda.get_device_name()}, NCCL {torch.cuda.nccl.version()}" if on_gpu else "CPU, no CUDA call"
        console.write(f"torch {torch.__version__}, Lightning {lightning.__version__}, {place}\n")
    for name, check in CHECKS.items():
        start = time.monotonic()
        try:
            check()
        except Exception:
            failures += 1
            console.write(f"FAILED on rank {rank}: {name}\n{traceback.format_exc(-4)}")
        else:
            if rank == 0:
                console.write(f"ok {time.monotonic() - start:5.1f} s  {name}\n")
    return failures


def main(backend="nccl"):
    if backend not in ("nccl", "strict"):
        sys.exit(__doc__)
    if backend == "nccl" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To run the same checks on CPUs: python -m tests.gpu.quick strict")
    with tempfile.TemporaryDirectory() as folder, open(os.dup(1), "w", buffering=1) as console:
        os.chdir(folder)
        outcomes = fork_ranks(run_checks, WORLD, (console,), backend, DEADLINE_S)
    if any(outcome.code for outcome in outcomes):
        sys.exit(report(outcomes))
    failures = max(outcome.value for outcome in outcomes)
    print(f"{len(CHECKS) - failures} of {len(CHECKS)} checks hold.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
