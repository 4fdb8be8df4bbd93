"""With ``micro_batches_per_step``, an epoch that does not fill its last round is the same on every world size."""

from functools import partial

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torchmetrics import MeanMetric

from lightning_coll.callbacks import NonFiniteGuard, ShardedEMA
from tests.data.kit import SaveAt, Validated, fit, parts, shuffled, world
from tests.harness import run_ranks

SHARDED = {"grad_sync": "reduce_scatter"}


class Net(Validated):
    """One layer is used for one sample only. The batch with sample ``spoiled`` gives a NaN."""

    def __init__(self, loader, spoiled):
        super().__init__(loader)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net, self.rare = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1)), nn.Linear(3, 1)
        self.mean, self.spoiled = MeanMetric(), spoiled
        self.double()

    def training_step(self, batch):
        numbers, loss = [number for part in parts(batch) for number in part[0].tolist()], self.loss(batch)
        if 3 in numbers:
            loss = loss + self.rare(parts(batch)[0][1]).square().mean()
        self.mean.update(float(sum(numbers)))
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        self.log("value", float(sum(numbers)), on_step=False, on_epoch=True, sync_dist=True, batch_size=len(numbers))
        return loss * (torch.nan if self.spoiled in numbers else 1)

    def validation_step(self, batch):
        self.log("val", 1.0 + self.global_step, sync_dist=True, batch_size=1)


def both(mode):
    return CombinedLoader({"long": shuffled(21), "short": shuffled(13)}, mode)


def train(loader, path=None, callbacks=(), spoiled=None, strategy=None, **options):
    if spoiled:
        callbacks = [*callbacks, ShardedEMA(decay=0.5, update_every_n_steps=2), NonFiniteGuard(action="skip")]
    model, strategy = Net(loader, spoiled), {"micro_batches_per_step": 4} | (strategy or {})
    trainer = fit(model, path, strategy, callbacks=list(callbacks), precision="64-true", gradient_clip_val=5, **options)
    weights = torch.cat([param.detach().flatten() for param in model.parameters()]).tolist()
    logged = [trainer.callback_metrics[name].item() for name in ("metric", "value")]
    return (trainer.global_step, model.estimate, model.validations), weights, logged


CASES = {
    "a short last batch": partial(train, partial(shuffled, 17)),
    "drop_last": partial(train, partial(shuffled, 19, drop_last=True), max_epochs=1),
    "a fraction": partial(train, partial(shuffled, 21), limit_train_batches=0.7, max_epochs=1),
    "max_size": partial(train, partial(both, "max_size"), max_epochs=1),
    "min_size": partial(train, partial(both, "min_size")),
    "max_size_cycle": partial(train, partial(both, "max_size_cycle")),
    "max_steps": partial(train, partial(shuffled, 21), strategy=SHARDED, max_steps=5, max_epochs=-1),
    "an average and a skipped step": partial(train, partial(shuffled, 17), spoiled=5, strategy=SHARDED),
}


def assert_same_maths(got, expected, name):
    assert got[0] == expected[0], name
    assert got[1] == pytest.approx(expected[1], rel=0, abs=1e-11), name
    assert got[2] == pytest.approx(expected[2], rel=1e-5), name


@pytest.mark.parametrize(
    ("names", "sizes"), [(list(CASES)[:4], [2]), pytest.param(list(CASES), [3, 4], marks=pytest.mark.slow)]
)
def test_steps_weights_and_logged_values_are_those_of_one_rank(names, sizes):
    alone, *others = (run_ranks(lambda: [CASES[name]() for name in names], size)[-1] for size in (1, *sizes))
    for results in others:
        for each in zip(results, alone, names, strict=True):
            assert_same_maths(*each)


@pytest.mark.slow
def test_a_resume_around_the_short_round_has_the_same_maths_on_any_world_size():
    run = CASES["a short last batch"]

    def save():
        saver = SaveAt(f"{world()}", "on_train_batch_end", "on_validation_end", "on_train_epoch_end")
        return run(callbacks=[saver]), list(saver.saved)[3:8]  # from the second step's end into the next epoch

    (expected, from_two), (_, from_three) = run_ranks(save, 2)[0], run_ranks(save, 3)[0]
    for size, paths in (2, from_two[1::2] + from_three[1::2]), (3, from_two):
        for path, got in zip(paths, run_ranks(lambda files: list(map(run, files)), size, paths)[-1], strict=True):
            assert_same_maths(got, expected, f"{path} on {size}")
