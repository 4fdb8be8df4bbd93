"""How long a save of about 200 MB holds training up, beside stock Lightning.

The stall is the time that the slowest rank spends in the checkpoint callback. A background write also takes CPU time
from the steps that follow it, so the whole cost is given too: the time of an interval that begins with a save, less
that of an interval without one. The two kinds alternate.
"""

import argparse
import json
import logging
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"  # ranks are forked from this process, so it must start no thread pool

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_coll import CollStrategy
from lightning_coll.callbacks import RankZeroCheckpoint

TARGET = 0.25
WIDTH = 1024
LAYER_MB = 3 * 4 * WIDTH * WIDTH / 1e6  # the weight and AdamW's two moments
STOCK = "ddp, ModelCheckpoint"
CONTENDERS = {  # grad_sync, or None for stock; whether it writes in the background
    STOCK: (None, False),
    "ddp, AsyncCheckpointIO": (None, True),
    "all_reduce, background=False": ("all_reduce", False),
    "all_reduce": ("all_reduce", True),
    "reduce_scatter": ("reduce_scatter", True),
}


class Model(pl.LightningModule):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class Stopwatch(pl.Callback):
    """Checkpoint callbacks run last, so a save lies between the end of one batch here and the start of the next."""

    def __init__(self, folder: Path, first_save: int) -> None:
        self.folder, self.first_save = folder, first_save
        self.record: dict[str, Any] = {"starts": [], "ends": []}

    def on_train_batch_start(self, *_: Any) -> None:
        self.record["starts"].append(time.monotonic())

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == self.first_save:
            self.record["peak_before"] = peak_mb()
        self.record["ends"].append(time.monotonic())

    def on_train_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.record["peak"] = peak_mb()
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(self.record))


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    grad_sync, background = CONTENDERS[name]
    interval = options.interval
    saves = [2 * interval * (i + 1) for i in range(options.saves)]
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if grad_sync is None:
            strategy = DDPStrategy(start_method="fork", checkpoint_io=AsyncCheckpointIO() if background else None)
            saver = ModelCheckpoint(folder, every_n_train_steps=saves[0])
        else:
            strategy = CollStrategy(start_method="fork", grad_sync=grad_sync, pin_cpus=False)
            saver = RankZeroCheckpoint(folder, every_n_train_steps=saves[0], background=background)
        steps = saves[-1] + interval + 1
        pl.Trainer(
            strategy=strategy,
            callbacks=[Stopwatch(Path(folder), saves[0]), saver],
            plugins=[LightningEnvironment()],  # else this process would start MPI before it forks
            accelerator=options.device,
            devices=options.ranks,
            max_steps=steps,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
        ).fit(Model(max(1, round(options.mb / LAYER_MB))), DataLoader(torch.ones(steps * options.ranks * 8, WIDTH), 8))
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(options.ranks)]
        size = max(path.stat().st_size for path in Path(folder).glob("*.ckpt"))
    # From the last rank's arrival to the last rank's departure: waiting for a slower rank is not the save's doing.
    starts, ends = (
        [max(times) for times in zip(*(rank[key] for rank in ranks), strict=True)] for key in ("starts", "ends")
    )
    stalls = [starts[step] - ends[step - 1] for step in saves]
    costs = [ends[step - 1 + interval] - 2 * ends[step - 1] + ends[step - 1 - interval] for step in saves]
    return {
        "file": size / 1e6,
        "first": stalls[0],
        "median": statistics.median(stalls),
        "cost": statistics.median(costs),
        "memory": ranks[0]["peak"] - ranks[0]["peak_before"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mb", type=float, default=200, help="size of the checkpoint")
    parser.add_argument("--saves", type=int, default=7, help="per contender")
    parser.add_argument("--interval", type=int, default=5, help="steps in an interval; a write should fit in one")
    parser.add_argument("--ranks", type=int, default=2, help="on this host")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where the ranks train")
    parser.add_argument("--folder", type=Path, default=Path(), help="a folder on the disk to measure")
    options = parser.parse_args()
    if min(options.mb, options.saves, options.interval, options.ranks) <= 0:
        parser.error("sizes and counts must be positive")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| Saver | File MB | First stall ms | Median stall ms | Of stock | Whole cost ms | Rank 0's extra peak MB |")
    print("|---" * 7 + "|", flush=True)
    rows = {}
    for name in CONTENDERS:
        row = rows[name] = measure(name, options)
        row["ratio"] = row["median"] / rows[STOCK]["median"]
        times = f"{row['first'] * 1e3:.0f} | {row['median'] * 1e3:.0f} | {row['ratio']:.2f} | {row['cost'] * 1e3:.0f}"
        print(f"| {name} | {row['file']:.0f} | {times} | {row['memory']:.0f} |", flush=True)
    print()
    for name in ("all_reduce", "reduce_scatter"):
        verdict = "met" if rows[name]["ratio"] <= TARGET else "MISSED"
        print(f"{name}: the median stall is {rows[name]['ratio']:.2f} of stock's; the target of {TARGET} is {verdict}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
