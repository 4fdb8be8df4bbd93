"""neuralforecast keeps ``pytorch_lightning`` Trainer arguments in its models, and copies and saves them."""

from functools import partialmethod

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from neuralforecast import NeuralForecast
from neuralforecast.models import MLP, NHITS, TSMixer

from lightning_coll.pytorch_lightning import CollStrategy
from tests.projects.compare import (
    assert_equal,
    assert_like_ddp,
    each_batch_size,
    each_strategy,
    on_two_ranks,
    weights,
)

SERIES, LENGTH = 12, 40


def make_frame():
    days, noise = np.arange(LENGTH), np.random.default_rng(0).normal(0, 0.1, (SERIES, LENGTH))
    values = (np.sin(days / np.arange(2, 2 + SERIES)[:, None]) + noise).ravel()
    return pd.DataFrame({"unique_id": np.repeat(range(SERIES), LENGTH), "ds": np.tile(days, SERIES), "y": values})


def make_forecaster(kind, strategy, **options):
    trainer = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "enable_progress_bar": False, "logger": False}
    steps = {"max_steps": 10, "val_check_steps": 4, "early_stop_patience_steps": 5, "num_lr_decays": 2}
    return NeuralForecast([kind(h=4, input_size=8, **trainer, **steps, **options)], freq=1)


def fit(forecaster):
    forecaster.fit(make_frame(), val_size=4)
    model = forecaster.models[0]
    return {"weights": weights(model), "validation": model.valid_trajectories[-1]}


def forecast(forecaster):
    """This rank's share of the series, and then all of them on one device, which is how it predicts with GPUs."""
    model = forecaster.models[0]
    model.set_test_size(4)
    share = model.predict(forecaster.dataset)
    model.trainer_kwargs.update(devices=1, strategy="auto")
    return share, forecaster.predict()["MLP"].to_numpy()


def univariate(strategy, batch_size):
    forecaster = make_forecaster(MLP, strategy, hidden_size=16, batch_size=batch_size, windows_batch_size=None)
    first, predicted = fit(forecaster), forecast(forecaster)
    forecaster.save("saved")
    torch.distributed.barrier()
    return first, predicted, weights(NeuralForecast.load("saved").models[0])


def multivariate(strategy):
    """Its loader shuffles the series with the global generator, whose draws depend on the strategy."""
    TSMixer._fit = partialmethod(TSMixer._fit, shuffle_train=False)
    forecaster = make_forecaster(TSMixer, strategy, n_series=SERIES, ff_dim=8, dropout=0.0, windows_batch_size=None)
    trained = fit(forecaster)
    if torch.distributed.get_rank():  # ddp leaves it the batch statistics of its own last steps
        trained["weights"] = {name: value for name, value in trained["weights"].items() if "running_" not in name}
    return trained, forecaster.predict()["TSMixer"].to_numpy()


@each_strategy
@each_batch_size
def test_trains_predicts_saves_and_loads_like_ddp(strategy, batch_size, exact):
    assert_like_ddp(univariate, strategy, batch_size, exact=exact)


@each_strategy
def test_trains_and_predicts_a_multivariate_model_like_ddp(strategy):
    assert_like_ddp(multivariate, strategy)


def test_takes_a_strategy_object():
    def run(strategy):
        return fit(make_forecaster(MLP, strategy, hidden_size=16, batch_size=1, windows_batch_size=None))

    assert_like_ddp(run, CollStrategy(grad_sync="reduce_scatter"))


def train(strategy, ckpt_path=None):
    # neuralforecast has no argument for it
    pl.Trainer.fit = partialmethod(pl.Trainer.fit, ckpt_path=ckpt_path, weights_only=False)
    saver = pl.callbacks.ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=5)
    options = {"mlp_units": 3 * [[16, 16]], "dropout_prob_theta": 0.2, "batch_size": 2, "windows_batch_size": 8}
    forecaster = make_forecaster(NHITS, strategy, **options, callbacks=[saver], enable_checkpointing=True)
    result = fit(forecaster)
    assert [step for step, _ in forecaster.models[0].train_trajectories] == list(range(5 if ckpt_path else 0, 10))
    return result


@each_strategy
def test_resumes_exactly_with_dropout_and_random_windows(strategy):
    whole = on_two_ranks(train, strategy)
    assert_equal(whole[1], whole[0])
    assert_equal(on_two_ranks(train, strategy, "steps/step=5.ckpt"), whole)  # an epoch has 3 steps
