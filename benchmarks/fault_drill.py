"""Kill and stop a training job again and again, resume it, and compare its end with an undisturbed run's.

Half the faults come while a checkpoint is being written. The seed fixes each fault's signal, victim and planned
moment; the scheduler adds its own jitter. The exit status is 0 only if nothing went wrong.
"""

import argparse
import contextlib
import ctypes
import gc
import mmap
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"  # ranks are forked from this process, so it must start no thread pool

import lightning.pytorch as pl
import numpy as np
import torch
import torch._dynamo  # every optimizer imports it, which would cost each rank a second
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_coll import CollStrategy
from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.comm.ports import ReservedPort

DEADLINE_S = 120.0
PROBLEMS = (
    "hangs",
    "unloadable files",
    "wrong exits",
    "lost progress",
    "leftover files",
    "runs that ended differently",
)


class Noisy(Dataset):
    """Augments through all three generators."""

    def __init__(self, size: int) -> None:
        self.rows = torch.randn(size, 32, generator=torch.Generator().manual_seed(size))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index] + 0.1 * (torch.randn(32) + np.random.rand() + random.random())


class Progress(ctypes.Structure):
    """Rank 0 writes this in shared memory, and the drill reads it."""

    _fields_ = [(name, ctypes.c_int64) for name in ("batches", "step", "resumed_at", "validating", "finishing")]


class Model(pl.LightningModule):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        hidden = nn.Linear(32, 384), nn.BatchNorm1d(384), nn.GELU(), nn.Dropout(0.1), nn.Linear(384, 384), nn.GELU()
        self.net = nn.Sequential(*hidden, nn.Linear(384, 32))
        self.progress = progress

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self._loss(batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self._loss(batch), sync_dist=True)

    def on_train_start(self) -> None:
        self.progress.resumed_at = self.global_step

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        self.progress.step, self.progress.validating = self.global_step, not self.training
        self.progress.finishing = self.global_step + 1 >= self.trainer.max_steps
        self.progress.batches += 1
        return nn.functional.mse_loss(self.net(batch), batch)


def train(folder: Path, progress: Progress, world: int, grad_sync: str) -> None:
    """The user's script: three epochs of eight steps, validating in the middle and at the end of each."""
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        strategy=CollStrategy(grad_sync=grad_sync, bucket_mb=0.25, pin_cpus=False),
        callbacks=[RankZeroCheckpoint(folder / "checkpoints", every_n_train_steps=3, save_last=True)],
        plugins=[LightningEnvironment()],  # else each launch would start MPI to see whether that launched it
        accelerator="cpu",
        devices=world,
        max_steps=24,
        accumulate_grad_batches=2,
        val_check_interval=7,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=folder,
    )
    data = DataLoader(Noisy(16 * 4 * world), 4, shuffle=True, num_workers=1, persistent_workers=True)
    trainer.fit(Model(progress), data, DataLoader(Noisy(3 * 4 * world), 4), ckpt_path="last")
    trainer.save_checkpoint(folder / "final.ckpt")


class Job:
    """One launch. As under torchrun, each rank leads a process group, and the others get SIGTERM when one dies."""

    def __init__(self, folder: Path, world: int, grad_sync: str) -> None:
        self.folder, self.started = folder, time.monotonic()
        self.progress = Progress.from_buffer(mmap.mmap(-1, ctypes.sizeof(Progress)))
        self.progress.resumed_at = -1
        self.codes: dict[int, int] = {}
        self._leftovers = temporaries(folder)
        folder.mkdir(exist_ok=True)
        self._port = ReservedPort()
        sys.stdout.flush()
        self.pids = [self._fork(rank, world, self._port.number, grad_sync) for rank in range(world)]

    def _fork(self, rank: int, world: int, port: int, grad_sync: str) -> int:
        if pid := os.fork():
            os.setpgid(pid, pid)
            return pid
        code = 1
        try:
            os.setpgid(0, 0)
            gc.freeze()  # a collection would copy every page of the parent's
            sys.stdout = sys.stderr = log = open(self.folder / f"rank{rank}.log", "a", buffering=1)  # noqa: SIM115
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            os.environ.update({name: str(value) for name, value in place.items()})
            train(self.folder, Progress() if rank else self.progress, world, grad_sync)
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def running(self) -> list[int]:
        for pid in set(self.pids) - set(self.codes):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.killpg(pid, signal.SIGKILL)  # its loader workers
                self.codes[pid] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if self.codes[pid]:
                    self.send(signal.SIGTERM)
        return [pid for pid in self.pids if pid not in self.codes]

    def send(self, number: int, rank: int | None = None) -> None:
        """To one rank's process, or to every process of the job."""
        for pid in set(self.pids if rank is None else [self.pids[rank]]) - set(self.codes):
            (os.killpg if rank is None else os.kill)(pid, number)

    def wait_for(self, condition: Callable[[], bool]) -> bool:
        """False if the job ends first, or runs out of time."""
        while self.running() and time.monotonic() < self.started + DEADLINE_S:
            if condition():
                return True
            time.sleep(0.0005)
        return False

    def freeze_in_write(self, least_bytes: float) -> bool:
        """If rank 0 has an unfinished file of this size, leave it frozen there and return True."""

        def is_writing() -> bool:
            with contextlib.suppress(FileNotFoundError):
                return any(path.stat().st_size >= least_bytes for path in self._own_temporaries())
            return False

        if not is_writing():
            return False
        self.send(signal.SIGSTOP, 0)
        os.waitid(os.P_PID, self.pids[0], os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if is_writing():
            return True
        self.send(signal.SIGCONT, 0)
        return False

    def _own_temporaries(self) -> list[Path]:
        return [path for path in temporaries(self.folder) if path not in self._leftovers]

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        while self.running():
            self.send(signal.SIGKILL)
            time.sleep(0.01)


class Fault(NamedTuple):
    number: signal.Signals
    rank: int | None
    in_write: bool
    batches: int
    """It waits until the launch has begun this many batches. With 0 it may come during the start-up."""
    fraction: float
    """How far into the write, the batch or the start-up."""


def plan(faults: int, seed: int, world: int) -> list[Fault]:
    draw = random.Random(seed)
    kinds = [((signal.SIGKILL, signal.SIGTERM)[i // 2 % 2], i % 2 == 0) for i in range(faults)]
    draw.shuffle(kinds)
    victims = [None, *range(world)]
    return [Fault(n, draw.choice(victims), w, max(0, draw.randint(-2, 16)), draw.random()) for n, w in kinds]


def temporaries(folder: Path) -> list[Path]:
    return list(folder.glob("checkpoints/.*.tmp"))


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


def ends_the_same(folder: Path, reference: Path) -> bool:
    ours, theirs = (torch.load(one / "final.ckpt", weights_only=True) for one in (folder, reference))
    try:
        tensors = [(one["state_dict"], one["optimizer_states"][0]["state"]) for one in (ours, theirs)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    except AssertionError:
        return False
    return ours["lr_schedulers"] == theirs["lr_schedulers"]


class Drill:
    """Runs of 24 steps follow one another until every fault has struck. Each is resumed until it ends."""

    def __init__(self, root: Path, world: int, grad_sync: str) -> None:
        self.root, self.settings = root, (world, grad_sync)
        self.counts: Counter[str] = Counter()
        with Job(root / "reference", *self.settings) as job:
            job.wait_for(lambda: job.progress.batches > 0)
            self.start_s = time.monotonic() - job.started
            job.wait_for(lambda: False)
            self.batch_s = (time.monotonic() - job.started - self.start_s) / max(job.progress.batches, 1)
        if any(job.codes.values()):
            raise RuntimeError(f"The undisturbed run failed:\n{(job.folder / 'rank0.log').read_text()}")
        self.file_bytes = (job.folder / "final.ckpt").stat().st_size

    def run(self, faults: list[Fault]) -> Counter[str]:
        while faults and not self.problems():
            if self.counts["runs"] > 10 + self.counts["faults"]:
                raise RuntimeError("Runs keep ending before their fault: the drill cannot catch a write in progress.")
            folder = self.root / f"run{self.counts['runs']}"
            while not self._launch(folder, faults):
                if self.problems():
                    return self.counts
            self.counts["runs"] += 1
            self.counts["runs that ended differently"] += not ends_the_same(folder, self.root / "reference")
            self.counts["leftover files"] += len(temporaries(folder))
        return self.counts

    def problems(self) -> int:
        return sum(self.counts[name] for name in PROBLEMS)

    def _launch(self, folder: Path, faults: list[Fault]) -> bool:
        """Start the job and deal it the next fault, if it lasts long enough. Return whether it reached its end."""
        newest = max(filter(None, saved_steps(folder)), default=0)
        with Job(folder, *self.settings) as job:
            fault = faults.pop() if faults and self._await_moment(job, faults[-1]) else None
            progress = Progress.from_buffer_copy(job.progress)
            if fault:
                job.send(fault.number, fault.rank)
                job.send(signal.SIGCONT, 0)
            training = progress.batches > 0 and not job.progress.finishing
            job.wait_for(lambda: False)
            self.counts["hangs"] += bool(job.running())
        steps, codes = saved_steps(folder), [job.codes[pid] for pid in job.pids]
        self.counts["unloadable files"] += steps.count(None)
        self.counts["lost progress"] += job.progress.resumed_at not in (-1, newest)
        self.counts["lost progress"] += max(filter(None, steps), default=0) < newest
        if fault is None:
            self.counts["wrong exits"] += any(codes)
            return not any(codes)
        stage = "validation" if progress.validating else "training" if progress.batches else "start-up"
        moment = "a write" if fault.in_write else stage
        self.counts.update(["faults", f"{fault.number.name} during {moment}"])
        if fault.number == signal.SIGTERM and training:  # the job must save where it stands, and exit in good order
            self.counts["wrong exits"] += set(codes) != {143}
            self.counts["lost progress"] += max(filter(None, steps), default=0) < progress.step
        victim = "all" if fault.rank is None else f"rank {fault.rank}"
        print(f"{folder.name}: {fault.number.name} to {victim} during {moment}, step {progress.step}; exits {codes}")
        return False

    def _await_moment(self, job: Job, fault: Fault) -> bool:
        if not job.wait_for(lambda: job.progress.batches >= fault.batches):
            return False
        if fault.in_write:  # a fifth of them wait for the last byte, and so come during the fsync or the rename
            return job.wait_for(lambda: job.freeze_in_write(min(1.25 * fault.fraction, 0.99) * self.file_bytes))
        moment = time.monotonic() + fault.fraction * (self.batch_s if fault.batches else self.start_s)
        return job.wait_for(lambda: time.monotonic() >= moment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--faults", type=int, default=100, help="how many")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--ranks", type=int, default=2, help="CPU ranks of the job")
    parser.add_argument("--grad-sync", default="reduce_scatter", help="the strategy's mode")
    parser.add_argument("--folder", type=Path, help="make the runs' folder in this one, and keep it")
    options = parser.parse_args()
    if min(options.faults, options.ranks) < 1:
        parser.error("--faults and --ranks must be at least 1")
    started = time.monotonic()
    root = Path(tempfile.mkdtemp(prefix="fault-drill-", dir=options.folder))
    drill = Drill(root, options.ranks, options.grad_sync)
    counts = drill.run(plan(options.faults, options.seed, options.ranks))
    print(f"\n{options.grad_sync} on {options.ranks} ranks, seed {options.seed}, {time.monotonic() - started:.0f} s")
    for name in ("faults", *sorted(name for name in counts if " during " in name), "runs", *PROBLEMS):
        print(f"{counts[name]:5d}  {name}")
    if drill.problems() or options.folder:
        print(f"The logs and checkpoints are in {root}")
    else:
        shutil.rmtree(root)
    return 1 if drill.problems() else 0


if __name__ == "__main__":
    sys.exit(main())
