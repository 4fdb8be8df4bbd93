"""scvi-tools subclasses the ``lightning.pytorch`` Trainer, and shards its data if the strategy's name has "ddp"."""

import anndata
import lightning.pytorch as pl
import numpy as np
import scvi
import torch

from tests.projects.compare import assert_equal, assert_like_ddp, each_strategy, on_two_ranks, weights

DDP = "ddp_find_unused_parameters_true"


def make_model():
    scvi.settings.seed, scvi.settings.logging_dir = 0, "logs"
    generator = np.random.default_rng(0)
    cells = anndata.AnnData(generator.poisson(3, (128, 20)).astype("float32"))
    cells.obs["batch"] = generator.choice(["a", "b"], 128)
    cells.obs["label"] = generator.choice(["x", "y", "unknown"], 128, p=[0.45, 0.45, 0.1])
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch", labels_key="label")
    return scvi.model.SCVI(cells, n_hidden=16, n_latent=4)


def fit(model, strategy, **options):
    trainer = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "enable_progress_bar": False}
    model.train(max_epochs=3, batch_size=10, train_size=0.75, check_val_every_n_epoch=1, **trainer, **options)
    return weights(model.module)


def seed_from_batch(module, args):
    """The model samples in every step. This makes its draws the same under any strategy."""
    torch.manual_seed(int(args[0]["X"].sum()))


def train_and_infer(strategy):
    model = make_model()
    model.module.register_forward_pre_hook(seed_from_batch)
    result = {"weights": fit(model, strategy), "latent": model.get_latent_representation()}
    result["elbo"] = {name: model.trainer.callback_metrics[name] for name in ("elbo_train", "elbo_validation")}
    model.save(folder := f"saved-{model.trainer.global_rank}")
    result["latent after loading"] = scvi.model.SCVI.load(folder, model.adata).get_latent_representation()
    return result


@each_strategy
def test_trains_infers_saves_and_loads_like_ddp(strategy):
    assert_like_ddp(train_and_infer, strategy, ddp=DDP)


def train_with_labels(strategy):
    model = scvi.model.SCANVI.from_scvi_model(make_model(), unlabeled_category="unknown")
    model.module.register_forward_pre_hook(seed_from_batch)
    # Its default callback replaces a loader in on_train_epoch_start, which ddp ignores in the first epoch.
    return fit(model, strategy, callbacks=[]), model.predict(soft=True).to_numpy()


@each_strategy
def test_trains_and_predicts_labels_like_ddp(strategy):
    assert_like_ddp(train_with_labels, strategy, ddp=DDP)


def train(strategy, ckpt_path=None):
    saver = pl.callbacks.ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=6)
    # Its own callback would be added otherwise. That keeps no file to resume from, and deletes on all ranks at once.
    idle = scvi.train.SaveCheckpoint("unused", save_top_k=0)
    steps = []
    counter = pl.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    result = fit(make_model(), strategy, callbacks=[saver, idle, counter], ckpt_path=ckpt_path)
    assert steps == list(range(6 if ckpt_path else 0, 15))
    return result


@each_strategy
def test_resumes_exactly_with_dropout_and_sampling(strategy):
    whole = on_two_ranks(train, strategy)
    assert_equal(on_two_ranks(train, strategy, "steps/step=6.ckpt"), whole)  # an epoch has 5 steps
