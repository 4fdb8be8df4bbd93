"""Deals the faults to one run after another, and judges what each launch leaves."""

import ctypes
import functools
import mmap
import random
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # every optimizer imports it, which would cost each rank a second
from lightning.fabric.utilities import registry

from benchmarks.fault_drill.faults import Fault, Launch, Progress, Trigger, draw_launch
from benchmarks.fault_drill.job import run_job
from benchmarks.fault_drill.training import EPOCH_STEPS, train
from lightning_coll.process.fingerprint import take_fingerprint

PROBLEMS = ("hangs", "unloadable files", "wrong digests", "wrong exits", "needless losses", "leftover files")


class Outcome(NamedTuple):
    fault: Fault
    lost: int
    """Steps that every rank had finished, and that no file holds."""
    excuse: str
    """Why some may be lost, if they may."""


class Drill:
    """A run is restarted until it ends. Each restart and each end must have the digest of an unbroken one-rank run."""

    def __init__(self, root: Path, epochs: int = 8) -> None:
        self.root, self._epochs, self._file_bytes = root, epochs, 0
        self.problems: Counter[str] = Counter()
        self.outcomes: list[Outcome] = []
        self.runs = self._launches = 0
        _warm_up()
        reference, digests = root / "unbroken", root / "digests.txt"
        codes, progress, logs = self._launch(reference, Launch(1, "replicated"), None, digests)
        if codes != [0]:
            raise RuntimeError(f"The unbroken run failed:\n{(logs / 'rank0.log').read_text()}")
        self._digests = digests.read_bytes().split()
        self.digest = progress.last_digest.decode()
        self._file_bytes = (reference / "checkpoints/last.ckpt").stat().st_size

    def run(self, faults: list[Fault], seed: int = 0) -> None:
        waiting, draw = faults[::-1], random.Random(seed)
        while waiting:
            before, folder = len(waiting), self.root / f"run{self.runs}"
            self.runs += 1
            while self._go_on(folder, waiting, draw):
                pass
            if len(waiting) == before:
                raise RuntimeError(f"A whole run has ended without {waiting[-1]}. See {folder}.")

    def _go_on(self, folder: Path, waiting: list[Fault], draw: random.Random) -> bool:
        """Launch once, with the next fault. Return whether the run needs another launch."""
        fault, newest = waiting[-1] if waiting else None, _newest(saved_steps(folder))
        codes, progress, logs = self._launch(folder, fault.launch if fault else draw_launch(draw), fault)
        steps, last_step = saved_steps(folder), self._epochs * EPOCH_STEPS
        found = Counter({"hangs": None in codes, "unloadable files": steps.count(None)})
        if progress.resumed_at >= 0:
            found["wrong digests"] += progress.first_digest != self._digests[progress.resumed_at]
            found["needless losses"] += progress.resumed_at != newest
        if has_ended := codes == [0] * len(codes):
            found["wrong digests"] += progress.last_digest.decode() != self.digest
            found["leftover files"] += len(list(folder.glob("checkpoints/.*.tmp")))
        finished = max(min(progress.finished[: len(codes)]), newest)
        line = f"{len(codes)} ranks, steps {newest} to {finished}"
        if progress.struck:
            fault = waiting.pop()
            outcome = Outcome(fault, max(finished - _newest(steps), 0), _excuse(fault, progress))
            self.outcomes.append(outcome)
            found["needless losses"] += bool(outcome.lost and not outcome.excuse)
            came_too_late = fault.kind == "SIGTERM" and finished == last_step
            found["wrong exits"] += not (came_too_late or _ended_properly(fault, progress, codes, logs))
            line += f", {fault.launch.mode}: {fault.kind} on rank {fault.rank} at {progress.place.decode()}"
            line += f"; {outcome.lost} lost"
        else:
            found["wrong exits"] += not has_ended
        self.problems += found
        print(f"{logs.relative_to(self.root)}: {line}; exits {codes}", *(f"  <- {name}" for name in +found), flush=True)
        return progress.struck and not (has_ended or found["wrong digests"] or found["unloadable files"])

    def _launch(
        self, folder: Path, launch: Launch, fault: Fault | None, digests: Path | None = None
    ) -> tuple[list[int | None], Progress, Path]:
        progress = Progress.from_buffer(mmap.mmap(-1, ctypes.sizeof(Progress)))
        progress.resumed_at, logs = -1, folder / f"launch{self._launches}"
        self._launches += 1

        def be_rank(rank: int) -> None:
            train(folder, launch, self._epochs, Trigger(fault, rank, progress, self._file_bytes), progress, digests)

        return run_job(be_rank, launch.world, logs, progress.pids), progress, logs


def _excuse(fault: Fault, progress: Progress) -> str:
    if fault.kind == "SIGTERM":
        return ""
    if fault.kind == "kill" and fault.launch.world == 1:
        return "no survivor"
    if fault.kind == "kill" and fault.launch.mode == "sharded":
        return "a shard died"
    return "inside the update" if progress.in_update else ""


def _ended_properly(fault: Fault, progress: Progress, codes: list[int | None], logs: Path) -> bool:
    if fault.kind == "SIGTERM" and progress.in_training:
        return set(codes) == {143}
    is_shown = fault.kind != "exception" or "planted at" in (logs / f"rank{fault.rank}.log").read_text(errors="replace")
    return is_shown and 0 not in codes


def saved_steps(folder: Path) -> list[int | None]:
    """The step of each checkpoint, by plain torch and zipfile; None for one that is not whole or not as named."""
    steps: list[int | None] = []
    for path in folder.glob("checkpoints/*.ckpt"):
        try:
            with zipfile.ZipFile(path) as archive:
                step = None if archive.testzip() else torch.load(path, weights_only=True)["global_step"]
        except Exception:
            step = None
        named = re.search(r"step=(\d+)", path.name)
        steps.append(step if named is None or int(named[1]) == step else None)
    return steps


def _newest(steps: list[int | None]) -> int:
    return max(filter(None, steps), default=0)


@functools.cache
def _warm_up() -> None:
    """Read the installed packages' metadata once, and not in each rank."""
    registry.entry_points = functools.cache(registry.entry_points)
    registry.entry_points(group="lightning.pytorch.callbacks_factory")
    take_fingerprint(torch.device("cpu"))
