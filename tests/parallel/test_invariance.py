"""The same bits on every world size up to the micro-batches of a step."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from lightning_coll import ConfigError
from lightning_coll.engines.data.streams import seed_all
from lightning_coll.examples.digits import Classifier, DigitsData
from lightning_coll.examples.gpt import GPT
from lightning_coll.examples.text import TextData
from tests.harness import make_trainer, run_ranks
from tests.parallel.models import Net, assert_close, batch, weights

M, STEPS, SEED = 12, 4, 7
INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": M, "seed": SEED}
SHARDED = INVARIANT | {"grad_sync": "reduce_scatter", "bucket_mb": 0.01}


def gpt(workers=0):
    torch.manual_seed(0)
    module = GPT(context=8, width=24, layers=1, heads=2, dropout=0.1, warmup_steps=2, prompt="")
    return module, TextData(context=8, batch_size=2, num_workers=workers).train_dataloader()


def digits(workers=0):
    torch.manual_seed(0)
    return Classifier(channels=4), DigitsData(batch_size=3, num_workers=workers).train_dataloader()


def train(recipe, strategy, steps=STEPS, workers=0, resume=None, save=None, **options):
    module, loader = recipe(workers)
    trainer = make_trainer(strategy, max_steps=steps, limit_val_batches=0, **{"gradient_clip_val": 0.5} | options)
    trainer.fit(module, loader, ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return trainer.strategy.state_digest(), weights(module)


def digest(*args, **options):
    return train(*args, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [gpt, digits])
def test_one_digest_on_any_world_size_and_across_resizes(recipe, backend):
    digits()  # import scikit-learn once, before the forks

    def both_modes(workers):
        return {digest(recipe, SHARDED, workers=workers), digest(recipe, INVARIANT)}

    worlds = (1, 2, 3, 5, 6) if backend != "strict" else (1, 5)
    digests = {d for world in worlds for ds in run_ranks(both_modes, world, world % 3, backend=backend) for d in ds}
    assert len(digests) == 1

    run_ranks(lambda: digest(recipe, SHARDED, 1, save="1.ckpt"), 4, backend=backend)
    early = run_ranks(lambda: digest(recipe, INVARIANT, 3, resume="1.ckpt", save="3.ckpt"), 2, backend=backend)
    assert set(run_ranks(lambda: digest(recipe, SHARDED, resume="3.ckpt"), 3, backend=backend)) == digests != set(early)

    varying = SHARDED | {"deterministic": True}
    assert len({run_ranks(digest, world, recipe, varying, backend=backend)[0] for world in (1, 3)}) == 2


@pytest.mark.parametrize("recipe", [gpt, digits])
def test_the_weights_are_those_of_a_plain_loop(recipe):
    module, loader = recipe()
    module.log = lambda *_, **__: None
    configured = module.configure_optimizers()
    optimizer = configured["optimizer"] if recipe is gpt else configured
    order = torch.randperm(len(loader.dataset), generator=torch.Generator().manual_seed(SEED)).split(loader.batch_size)
    for step in range(STEPS):
        optimizer.zero_grad()
        for j in range(step * M, (step + 1) * M):
            seed_all(SEED, "load", 0, j)
            samples = default_collate([loader.dataset[i] for i in order[j].tolist()])
            seed_all(SEED, "step", 0, j)
            (module.training_step(samples) / M).backward()
        optimizer.step()
        if recipe is gpt:
            configured["lr_scheduler"]["scheduler"].step()
    result = run_ranks(lambda: train(recipe, SHARDED, gradient_clip_val=None), 3)[1][1]
    for name, expected in weights(module).items():
        # BatchNorm's statistics are folded in float64, which its own kernel does not do.
        assert_close(result[name], expected, 1e-6 if "running" in name else 0, name)


def awkward(_workers=0):
    """Unused and tied parameters, a fused optimizer, and a BatchNorm that keeps a cumulative average."""
    module = Net(lambda params: torch.optim.AdamW(params, fused=True)).float()
    module.first = nn.Sequential(module.first, nn.BatchNorm1d(37, momentum=None), nn.Dropout())
    return module, DataLoader([batch(i) for i in range(2 * M + 5)], shuffle=True, collate_fn=lambda rows: rows[0])


def test_a_run_that_is_resized_keeps_its_digest():
    (whole,) = run_ranks(lambda: digest(awkward, INVARIANT | {"num_threads": 2}, 2), 1)
    run_ranks(lambda: digest(awkward, SHARDED | {"num_threads": 2}, 1, save="1.ckpt"), 3)
    assert run_ranks(lambda: digest(awkward, INVARIANT | {"num_threads": 2}, 2, resume="1.ckpt"), 2) == [whole] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "threads"), [("32-true", 2), ("bf16-mixed", 1), ("bf16-true", 1)])
def test_awkward_models_precisions_and_threads(precision, threads):
    def both_modes():
        return {digest(awkward, mode | {"num_threads": threads}, precision=precision) for mode in (SHARDED, INVARIANT)}

    assert len({d for world in (1, 4, 5) for d in run_ranks(both_modes, world)[0]}) == 1


def self_taught(_workers=0):
    """Reads its own running statistics in training, as pseudo-labelling and adversarial training do."""
    module, loader = awkward()

    def training_step(batch, *_):
        target = module.eval().loss(batch).detach()
        return module.train().loss(batch) * target

    module.training_step = training_step
    return module, loader


def test_running_statistics_hold_still_within_a_step():
    assert len({run_ranks(digest, world, self_taught, SHARDED, 2)[0] for world in (1, 3)}) == 1


class Reader(pl.Callback):
    def on_after_backward(self, *_):
        pass


def manual(module):
    module.automatic_optimization = False


def reentrant(module):
    def twice(batch):
        hidden = module.first(batch[0].float())
        for _ in range(2):
            hidden = checkpoint(module.last, hidden.repeat(1, 4)[:, :37], use_reentrant=True)
        return hidden.sum()

    module.loss = twice


def unhooked_norm(module, batch):
    return module.first[1].forward(module.first[0](batch[0].float())).square().sum()


REFUSALS = {
    "SyncBatchNorm ('unused')": lambda module: setattr(module, "unused", nn.SyncBatchNorm(3)),
    "manual optimization": manual,
    "LBFGS": lambda module: setattr(module, "make_optimizer", torch.optim.LBFGS),
    "Reader.on_after_backward": lambda module: setattr(module, "configure_callbacks", Reader),
    "last.parametrizations.weight.0._u": lambda module: nn.utils.parametrizations.spectral_norm(module.last),
    "use_reentrant=False": reentrant,
    "max_norm ('unused')": lambda module: setattr(module, "unused", nn.Embedding(3, 3, max_norm=1)),
    "first.1.running_mean": lambda module: setattr(module, "loss", partial(unhooked_norm, module)),
}


def test_what_cannot_be_invariant_is_refused_with_a_way_out():
    def refusals():
        messages = {}
        for expected, spoil in REFUSALS.items():
            module, loader = awkward()
            spoil(module)
            trainer = make_trainer(INVARIANT | {"micro_batches_per_step": 1, "bucket_mb": 1e-4}, max_steps=2)
            with pytest.raises(ConfigError) as caught:
                trainer.fit(module, loader)
            messages[expected] = str(caught.value), trainer.global_step
        return messages

    for expected, (message, steps) in run_ranks(refusals, 1)[0].items():
        assert expected in message
        assert ", or use deterministic=True." in message or "Use automatic optimization" in message
        assert steps == 0
