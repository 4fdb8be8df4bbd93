"""Packets per training step of a tiny model, for CollStrategy with NonFiniteGuard and for stock ddp.

    python benchmarks/packets.py --ranks 12

The ranks run in a network namespace of their own, so that its loopback device carries nothing else. That needs Linux,
``unshare`` and ``ip``, but not root. The count includes heartbeats, which go by the clock: a busy machine raises it.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.multiprocessing
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_coll import CollStrategy
from lightning_coll.callbacks import NonFiniteGuard

CONTENDERS = ("ddp", "all_reduce", "reduce_scatter")
WARM_UP = 5
_ISOLATED = "COLL_PACKETS_ISOLATED"


def packets_so_far() -> int:
    (line,) = [
        line for line in Path("/proc/self/net/dev").read_text().splitlines() if line.split(":")[0].strip() == "lo"
    ]
    return int(line.partition(":")[2].split()[1])


class Tiny(pl.LightningModule):
    def __init__(self, steps: int, logs: bool) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
        self.steps, self.logs, self.counts = steps, logs, []

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.net(batch).square().mean()
        if self.logs:
            self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step in (WARM_UP, WARM_UP + self.steps):
            self.counts.append(packets_so_far())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def be_rank(rank: int, contender: str, options: argparse.Namespace, answers: Any) -> None:
    port = 29500 + CONTENDERS.index(contender)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    ours, steps = contender != "ddp", WARM_UP + options.steps + 2  # no rank ends its run within the measured steps
    module = Tiny(options.steps, options.log)
    pl.Trainer(
        strategy=CollStrategy(grad_sync=contender, pin_cpus=False) if ours else DDPStrategy(),
        callbacks=[NonFiniteGuard()] if ours else [],
        accelerator="cpu",
        devices=options.ranks,
        plugins=[LightningEnvironment()],  # or Lightning would look for SLURM and start MPI
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, DataLoader(torch.ones(8 * options.ranks * steps, 32), batch_size=8))
    if rank == 0:
        answers.put((module.counts[1] - module.counts[0]) / options.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=12)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--log", action="store_true", help="log the loss with sync_dist=True in every step")
    options = parser.parse_args()
    if _ISOLATED not in os.environ:
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        environment = {**os.environ, _ISOLATED: "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        sys.exit(subprocess.run([*command, sys.executable, *sys.argv], env=environment, check=False).returncode)
    importlib.import_module("torch._dynamo")  # once, and not for the optimizer of each rank

    answers, found = torch.multiprocessing.get_context("fork").SimpleQueue(), {}
    for contender in CONTENDERS:
        torch.multiprocessing.start_processes(
            be_rank, (contender, options, answers), options.ranks, start_method="fork"
        )
        found[contender] = answers.get()
    print(f"Packets per step on {options.ranks} ranks")
    for contender, packets in found.items():
        print(f"  {contender:15}{packets:8.0f}{packets / found['ddp']:6.2f} times ddp's")


if __name__ == "__main__":
    main()
