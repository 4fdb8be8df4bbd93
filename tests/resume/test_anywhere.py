"""Runs with random options, stopped at random points, end as those that never stopped. RESUME_CASES=200 tries more."""

import os
import random
import signal
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from lightning_coll.callbacks import RankZeroCheckpoint
from tests.data.kit import Model, Samples, SaveAt, assert_same, fit, outcome, plain, rank, shuffled, world
from tests.harness import run_ranks
from tests.versions import optional_averaging

SAVING_HOOKS = (
    *("on_train_epoch_start", "on_train_batch_start", "on_before_backward", "on_train_batch_end"),
    *("on_validation_start", "on_validation_end", "on_train_epoch_end"),
)
HOOKS = (
    *SAVING_HOOKS,
    "on_train_start",
    "on_before_optimizer_step",
    "on_validation_batch_start",
    "on_validation_epoch_end",
)
OPTIMIZERS = {
    "SGD": {"lr": 0.02, "momentum": 0.9},
    "AdamW": {"lr": 0.05},
    "Adagrad": {"lr": 0.05},
    "RMSprop": {"lr": 0.01},
    "NAdam": {"lr": 0.02},
}
SCHEDULERS = {
    "step": lambda o: {"scheduler": lr_scheduler.CosineAnnealingLR(o, 20), "interval": "step"},
    "epoch": lambda o: {"scheduler": lr_scheduler.ExponentialLR(o, 0.8)},
    "plateau": lambda o: {"scheduler": lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9), "monitor": "loss"},
}


class Busy(Model):
    """Each hook leaves a trace in the weights, by way of state that no ``state_dict`` holds."""

    farewell = None

    def __init__(self, case):
        super().__init__(lambda: shuffled(case["batches"] * 2 * world() - 1))
        self.case, self.heat, self.squash, self.losses = case, 1.0, torch.nn.Identity(), CatMetric()
        self.noise, self.coin = torch.Generator().manual_seed(rank()), np.random.default_rng(1)
        self.automatic_optimization = not case["by_hand"]
        self.register_buffer("tally", torch.zeros(3, dtype=torch.float64))

    def on_train_epoch_start(self):
        self.heat *= 0.8
        self.net[3].bias.data += torch.rand(1) / 10
        if self.current_epoch == 1:
            self.squash = torch.nn.Softsign()
            self.net[2].eval()

    def noisy_loss(self, batch):
        return self.loss((batch[0], self.squash(batch[1] + torch.rand(3, generator=self.noise)))) * self.heat

    def training_step(self, batch, index):
        loss = self.noisy_loss(batch) * (1 + self.coin.random())
        self.losses.update(loss.detach().float())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if (index + 1) % self.case["by_hand"] == 0 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_batch_end(self, *_):
        self.tally[0] += self.net[3].bias.item() + random.random()

    def val_dataloader(self):
        return DataLoader(Samples(2 * world()), batch_size=1)

    def validation_step(self, batch):
        self.log("val", self.noisy_loss(batch), sync_dist=True, batch_size=1)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.tally[1] += self.trainer.callback_metrics["val"] + random.random()

    def on_train_epoch_end(self):
        self.tally[2] += self.losses.compute().sum() + self.trainer.callback_metrics["loss"] + random.random()
        self.losses.reset()

    def on_train_end(self):
        self.farewell = self.coin.random() + self.current_epoch

    def configure_optimizers(self):
        optimizer = getattr(torch.optim, self.case["optimizer"])(
            self.parameters(), **OPTIMIZERS[self.case["optimizer"]]
        )
        return [optimizer], [SCHEDULERS[name](optimizer) for name in self.case["schedulers"]]


class Counting(pl.Callback):
    def __init__(self):
        self.counts = {"epochs": [], "batches": 0, "validations": 0}

    def on_train_epoch_start(self, trainer, _):
        self.counts["epochs"].append(trainer.current_epoch)

    def on_train_batch_end(self, *_):
        self.counts["batches"] += 1

    def on_validation_end(self, trainer, _):
        self.counts["validations"] += not trainer.sanity_checking

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state_dict):
        self.counts = state_dict


CALLBACKS = {
    "early": lambda: stock.EarlyStopping("val", min_delta=100, patience=2, strict=False),
    "ema": lambda: optional_averaging("EMAWeightAveraging", decay=0.5, use_buffers=False),
    "swa": lambda: stock.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2),
}


class SignalAt(pl.Callback):
    reads_gradients = False  # else its presence changes the order of the sums

    def __init__(self, hook, call, on_rank):
        self.calls = iter(range(call, -1, -1) if rank() == on_rank else ())
        setattr(self, hook, self.count)

    def count(self, *_):
        if next(self.calls, None) == 0:
            os.kill(os.getpid(), signal.SIGTERM)


def draw_case(dice):
    pick = dice.choice
    case = {
        "batches": pick([3, 4]),
        "optimizer": pick([*OPTIMIZERS]),
        "schedulers": dice.sample([*SCHEDULERS], pick([0, 1, 2])),
        "callbacks": pick([[], ["early"], ["ema"], ["early", "ema"], ["swa"]]),
        "options": {
            "strategy": {"grad_sync": pick(["all_reduce", "reduce_scatter", "torch_ddp"])},
            "precision": pick(["32-true", "32-true", "bf16-mixed"]),
            "accumulate_grad_batches": pick([1, 2, 3]),
            "gradient_clip_val": pick([None, 1.0]),
            "num_sanity_val_steps": pick([0, 1]),
            "min_epochs": pick([None, None, 2]),
            **pick(
                [{}, {"val_check_interval": pick([1, 2])}, {"val_check_interval": 5, "check_val_every_n_epoch": None}]
            ),
            **pick([{"max_epochs": 3}, {"max_epochs": -1, "max_steps": pick([3, 4, 5])}]),
        },
    }
    if "swa" in case["callbacks"]:
        case["schedulers"] = case["schedulers"][:1]
        case["options"] |= {"max_epochs": 2, "max_steps": -1}
    return case


def vary(case, dice):
    options, case["by_hand"] = case["options"], 0
    if dice.random() < 0.2:
        options["strategy"] = {"grad_sync": "local_sgd", "sync_every": dice.choice([2, 3])}
    if dice.random() < 0.25 and "swa" not in case["callbacks"]:
        case["by_hand"], case["schedulers"] = options.pop("accumulate_grad_batches"), []
        del options["gradient_clip_val"]
    return case


def train(case, *savers, path=None, first=False):
    counting = Counting()
    callbacks = [counting, *(CALLBACKS[name]() for name in case["callbacks"])]
    callbacks = [*savers, *callbacks] if first else [*callbacks, *savers]
    trainer = fit(Busy(case), path, callbacks=callbacks, **case["options"])
    return {**outcome(trainer), "counts": plain(counting.counts), "farewell": trainer.lightning_module.farewell}


def check_case(number):
    dice = random.Random(number)
    case, folder = vary(draw_case(dice), random.Random(-number - 1000)), Path(str(number))
    when = dice.choice(
        [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}]
    )
    by_hand = SaveAt(f"{folder}/by_hand", dice.choice(SAVING_HOOKS))
    periodic = RankZeroCheckpoint(folder, "{step:02}", save_top_k=-1, **when)
    expected = train(case, by_hand, periodic, first=dice.random() < 0.5)

    # A crash leaves the files that were written before it.
    for files in (list(by_hand.saved), sorted(map(str, folder.glob("step*")))):
        if files:
            path = dice.choice([files[-1], dice.choice(files), dice.choice(files)])
            got = train(case, path=path)
            if got["farewell"] is None:  # a finished run does not end again
                got["farewell"] = expected["farewell"]
            assert_same(got, expected, f"case {number}, {path}, {when}, {case}")

    signals = [(dice.choice(HOOKS), dice.choice([0, 1, 2, 3, 5]), dice.randrange(world())) for _ in range(2)]
    for stop in (*([SignalAt(*where)] for where in signals), []):
        path = "last" if list(folder.glob("stopped/*")) else None
        try:
            got = train(case, *stop, RankZeroCheckpoint(folder / "stopped", save_top_k=0), path=path)
        except SystemExit:
            continue
        return assert_same(got, expected, f"case {number}, signals at {signals}, {case}")


@pytest.mark.parametrize(("ranks", "cases"), [(1, (1, 3, 4, 5, 6)), (2, (37, 44, 211))])
def test_random_options_and_stop_points(ranks, cases):
    if more := os.environ.get("RESUME_CASES"):
        cases = range(int(more))
    run_ranks(lambda: [check_case(number) for number in cases], ranks, timeout=180 + 30 * len(cases))
