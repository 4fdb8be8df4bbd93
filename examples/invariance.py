"""Prints the same digest five times: ``python -m lightning_coll.examples.invariance``."""

import logging
import warnings

import lightning.pytorch as pl

from lightning_coll import CollStrategy
from lightning_coll.examples.gpt import GPT
from lightning_coll.examples.text import TextData


class Digested(GPT):
    def on_fit_end(self) -> None:
        self.print(f"world size {self.trainer.world_size}: {self.trainer.strategy.state_digest()}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for ranks in (1, 2, 3, 4, 5):
        pl.seed_everything(0)
        strategy = CollStrategy(deterministic="invariant", micro_batches_per_step=12, start_method="fork")
        trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=ranks, max_steps=3, barebones=True)
        trainer.fit(Digested(), TextData(batch_size=2).train_dataloader())
