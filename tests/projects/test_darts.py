"""darts builds a ``pytorch_lightning`` Trainer for each call, and reads checkpoints with a plugin of its own."""

import numpy as np
import pytorch_lightning as pl
import torch
from darts import TimeSeries
from darts.models import TCNModel
from torchmetrics import MeanAbsoluteError

from tests.projects.compare import (
    assert_equal,
    assert_like_ddp,
    each_batch_size,
    each_strategy,
    on_two_ranks,
    weights,
)


def make_series():
    noise = np.random.default_rng(0).normal(0, 0.1, (4, 18))
    return [TimeSeries.from_values((np.sin(np.arange(18) / (2 + i)) + noise[i]).astype("float32")) for i in range(4)]


def make_model(strategy, name, dropout, batch_size=4, callbacks=()):
    trainer = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "enable_progress_bar": False}
    return TCNModel(
        input_chunk_length=6,
        output_chunk_length=2,
        dropout=dropout,
        weight_norm=True,
        batch_size=batch_size,
        n_epochs=3,
        random_state=0,
        torch_metrics=MeanAbsoluteError(),
        lr_scheduler_cls=torch.optim.lr_scheduler.StepLR,
        lr_scheduler_kwargs={"step_size": 1, "gamma": 0.5},
        model_name=name,
        work_dir=".",
        save_checkpoints=True,
        pl_trainer_kwargs={**trainer, "callbacks": list(callbacks)},
    )


def forecast(model):
    return [series.values() for series in model.predict(n=5, series=make_series())]


def train_and_predict(strategy, batch_size):
    pl.seed_everything(0)
    model = make_model(strategy, "run", dropout=0.0, batch_size=batch_size)
    model.fit(make_series(), val_series=make_series())
    result = {"weights": weights(model.model), "error": model.trainer.callback_metrics["val_MeanAbsoluteError"]}
    result["forecast"] = forecast(model)
    model.save("model.pt")
    torch.distributed.barrier()
    return {**result, "forecast after loading": forecast(TCNModel.load("model.pt"))}


@each_strategy
@each_batch_size
def test_trains_predicts_saves_and_loads_like_ddp(strategy, batch_size, exact):
    assert_like_ddp(train_and_predict, strategy, batch_size, exact=exact)


def train(strategy, name, epochs):
    saver = pl.callbacks.ModelCheckpoint(f"{name}/checkpoints", "{step}", save_top_k=-1, every_n_train_steps=8)
    model = make_model(strategy, name, dropout=0.2, callbacks=[saver] if name == "whole" else [])
    model.fit(make_series(), val_series=make_series(), epochs=epochs)
    return weights(model.model)


def resume(strategy, name, file_name):
    """darts loads a model that holds a callback only on trust, and any other with its list of allowed classes."""
    model = TCNModel.load_from_checkpoint(name, work_dir=".", file_name=file_name, trusted=name == "whole")
    assert model.trainer_params["strategy"] == strategy
    model.fit(make_series(), val_series=make_series(), epochs=3)
    assert model.epochs_trained == 3
    return weights(model.model)


@each_strategy
def test_resumes_exactly_with_dropout(strategy):
    whole = on_two_ranks(train, strategy, "whole", 3)
    assert_equal(whole[1], whole[0])
    on_two_ranks(train, strategy, "stopped", 2)
    assert_equal(on_two_ranks(resume, strategy, "stopped", "last-epoch=1.ckpt"), whole)
    assert_equal(on_two_ranks(resume, strategy, "whole", "step=8.ckpt"), whole)  # an epoch has 6 steps
