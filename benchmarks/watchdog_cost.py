"""What the watchdog costs the demo's step, what its leader costs at 1,024 ranks, and how soon a fault ends a job.

A cost of 1% is below the noise of a step's time, so it is measured twice. *CPU time* is what all ranks' processes
use, the store included, while their training threads sleep: that with the watchdog less that without. It is counted
as if all of it delayed the step. *Step time* compares short fits with and without the watchdog, which alternate.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"  # ranks are forked from this process, so it must start no thread pool

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from lightning_coll import CollStrategy
from lightning_coll.comm.ports import ReservedPort
from lightning_coll.engines.watchdog import report
from lightning_coll.engines.watchdog.diagnosis import diagnose
from lightning_coll.engines.watchdog.heartbeat import Heartbeat
from lightning_coll.engines.watchdog.monitor import HeartbeatMonitor
from lightning_coll.engines.watchdog.store import HeartbeatStore
from lightning_coll.engines.watchdog.timing import TIMING
from lightning_coll.examples.faults import FAULTY_STEP, Faulty, Samples
from lightning_coll.examples.gpt import GPT
from lightning_coll.examples.text import TextData

TARGET_SHARE = 0.01
TARGET_END_S = 15.0
FAULTS = ("save_on_rank_zero", "deadlock", "killed", "rank_zero_killed", "exception")
WARM_UP = 3


def on_ranks(ranks: int, folder: Path, function: Callable[..., None], *arguments: Any) -> list[int | None]:
    """Fork the ranks, with their output in ``folder``, and return their exit codes."""
    port = ReservedPort()

    def run(rank: int) -> None:
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port.number))
        os.chdir(folder)
        os.dup2(os.open("console.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        function(ranks, *arguments)

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def make_trainer(ranks: int, watched: bool, **options: Any) -> pl.Trainer:
    timeout = 1800 if watched else None
    strategy = CollStrategy(hang_timeout_s=timeout, seed=0, cluster_environment=LightningEnvironment())
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(strategy=strategy, accelerator="cpu", devices=ranks, limit_val_batches=0, **off, **options)


class Stopwatch(pl.Callback):
    def __init__(self, sleep_s: float) -> None:
        self.sleep_s = sleep_s
        self.starts: list[float] = []
        self.cpu_share = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_before_backward(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps - 1:  # with a stack as deep as a step's
            cpu, wall = time.process_time(), time.perf_counter()
            time.sleep(self.sleep_s)
            self.cpu_share = (time.process_time() - cpu) / (time.perf_counter() - wall)

    @property
    def step_s(self) -> float:
        return (self.starts[-1] - self.starts[WARM_UP]) / (len(self.starts) - 1 - WARM_UP)


def alternate(ranks: int, options: argparse.Namespace) -> None:
    samples: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    for i in range(options.rounds):
        for watched in (True, False) if i % 2 else (False, True):
            watch = Stopwatch(options.sleep)
            trainer = make_trainer(ranks, watched, max_steps=WARM_UP + options.steps + 1, callbacks=[watch])
            trainer.fit(GPT(prompt=""), TextData())
            share = torch.tensor(watch.cpu_share)
            dist.all_reduce(share)
            samples[watched].append((watch.step_s, share.item()))
    if dist.get_rank() == 0:
        torch.save(samples, "samples.pt")


def step_cost(options: argparse.Namespace, folder: Path) -> None:
    if any(on_ranks(options.ranks, folder, alternate, options)):
        sys.exit((folder / "console.txt").read_text())
    samples = torch.load(folder / "samples.pt")
    pairs = list(zip(samples[True], samples[False], strict=True))
    share = statistics.median(on[1] - off[1] for on, off in pairs)
    ratios = sorted(on[0] / off[0] for on, off in pairs)
    step_ms = 1e3 * statistics.median(off[0] for _, off in pairs)
    print(f"| Demo on {options.ranks} ranks | Result |\n|---|---|")
    print(f"| Step without the watchdog | {step_ms:.1f} ms |")
    print(f"| Its CPU time, all ranks together | {share:.2%} of the step ({verdict(share < TARGET_SHARE)}: under 1%) |")
    print(f"| Step time with it / without | {statistics.median(ratios):.3f} [{ratios[0]:.3f}, {ratios[-1]:.3f}] |")


def judge_cost(size: int) -> None:
    """One real leader and a real store; the other ranks' beats are posted from here. All but one are waiting."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    heartbeats = HeartbeatStore(store, "job", 0, size)
    heartbeats.prepare()
    monitor = HeartbeatMonitor(SimpleNamespace(rank=0, size=size, store=heartbeats, neighbours=[]), run=1)  # type: ignore[arg-type]
    cpu_s, looks, summary = 0.0, 20, ""
    for sequence in range(1, looks + 1):
        common = {"sequence": sequence, "step": "step 70", "starting": False, "idle_s": 60.0, "line": "train.py:90"}
        waits = {"operation": "the gradients", "members": f"0-{size - 1}", "turn": ("0", 9), "waited_s": 60.0}
        beats = [Heartbeat(rank=rank, turns={"0": 9, "1": 70}, **common, **waits) for rank in range(size - 1)]
        beats.append(Heartbeat(rank=size - 1, turns={"0": 8, "1": 70}, **common))
        store.multi_set([f"watchdog/job/beat/{beat.rank}" for beat in beats], [beat.encode() for beat in beats])
        store.check(["done"])
        start = time.process_time()
        if scene := monitor.poll(beats[0], TIMING.beat_s, 60):
            found = diagnose(scene, 1800)
        cpu_s += time.process_time() - start
        if scene and found:
            summary = report.summary(found, scene)
    print(f"\n| {size} simulated ranks | Result |\n|---|---|")
    print(f"| The leader's CPU time during a stall | {cpu_s / (looks * TIMING.beat_s):.2%} of one core |")
    print(f"| One beat | {len(beats[0].encode())} bytes |")
    print(f"| The report on the console | {len(summary.splitlines())} lines |")


class Timed(Faulty):
    def provoke(self, loss: torch.Tensor) -> None:
        if self.global_rank == 0:
            Path("began").write_text(str(time.time() + self.pause_s()))
        super().provoke(loss)


def provoke(ranks: int, fault: str) -> None:
    make_trainer(ranks, True, max_steps=2 * FAULTY_STEP).fit(Timed(fault), DataLoader(Samples(fault), batch_size=4))


def time_to_end(ranks: int, folder: Path) -> None:
    print("\n| Fault | Until the last rank has exited |\n|---|---|")
    for fault in FAULTS:
        codes = on_ranks(ranks, folder, provoke, fault)
        seconds = time.time() - float((folder / "began").read_text())
        (folder / "began").unlink()
        met = all(codes) and seconds <= TARGET_END_S
        print(f"| `{fault}` | {seconds:.1f} s ({verdict(met)}: {TARGET_END_S:g} s, no exit code 0) |", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2, help="on this host, at least 2")
    parser.add_argument("--rounds", type=int, default=9, help="pairs of fits")
    parser.add_argument("--steps", type=int, default=60, help="timed steps in a fit")
    parser.add_argument("--sleep", type=float, default=2.0, help="seconds over which a fit's CPU time is taken")
    parser.add_argument("--simulated", type=int, default=1024, help="ranks that the leader is given, at least 2")
    options = parser.parse_args()
    if min(options.ranks, options.simulated) < 2 or min(options.rounds, options.steps, options.sleep) <= 0:
        parser.error("there must be at least 2 ranks, and counts and times must be positive")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        step_cost(options, Path(folder))
        time_to_end(max(options.ranks, 3), Path(folder))  # a group of two must not be the whole world
    judge_cost(options.simulated)  # last, since its store starts a thread


if __name__ == "__main__":
    main()
