"""What keeping the way back costs a small step: one rank's CPU time, in fits with and without the rescue by turns."""

import argparse
import logging
import tempfile
import time
from itertools import pairwise
from statistics import median, quantiles
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_coll import CollStrategy
from lightning_coll.callbacks import RankZeroCheckpoint

_STEPS, _WARM_UP, _WIDTH, _BATCH = 150, 20, 160, 32


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU())))
        self.marks: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        self.marks.append(time.thread_time())
        self.log("loss", loss := (self.net(batch) - batch).square().mean())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Counter(pl.Callback):
    """Saved state that changes after the update."""

    count = 0

    def on_train_batch_end(self, *_: Any) -> None:
        self.count += 1

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}


def step_seconds(rescues: bool, counts: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        saver = RankZeroCheckpoint(folder, save_top_k=0, rescue_timeout_s=300 if rescues else None)
        trainer = pl.Trainer(
            strategy=CollStrategy(seed=0, num_threads=1),
            accelerator="cpu",
            devices=1,
            max_steps=_STEPS,
            callbacks=[Counter(), saver] if counts else [saver],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        rows: Any = torch.randn(_BATCH * _STEPS, _WIDTH)
        trainer.fit(model := Model(), DataLoader(rows, _BATCH))
    return median(end - start for start, end in pairwise(model.marks[_WARM_UP:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24, help="pairs of fits, at least 2 (default: 24)")
    rounds = max(parser.parse_args().rounds, 2)
    logging.disable(logging.WARNING)
    for counts, name in (False, "No stateful hook"), (True, "A stateful on_train_batch_end"):
        pairs = [{on: step_seconds(on, counts) for on in (i % 2 == 0, i % 2 == 1)} for i in range(rounds)]
        step = median(pair[False] for pair in pairs)
        low, middle, high = quantiles((pair[True] - pair[False]) / step for pair in pairs)
        print(f"{name}: {middle:+.1%} of a {1000 * step:.1f} ms step (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    main()
