"""What hooks draw is equal on ranks that were seeded alike, and what one fit draws is not drawn by the next."""

import os
from collections import defaultdict

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.data.kit import Model, Samples, SaveAt, check_resumes, rank, shuffled
from tests.data.test_streams import draw
from tests.harness import make_trainer, run_ranks

HOOKS = [
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_end", "on_validation_epoch_end"),
    *("on_validation_end", "on_test_epoch_end"),
]


class Perturbing(torch.optim.SGD):
    """Draws before it calls the closure, as zeroth-order optimizers do."""

    def step(self, closure):
        self.note("optimizer")
        return super().step(closure)


class Noting(Model):
    def __init__(self, manual=False):
        super().__init__(lambda: shuffled(8, 1))
        self.draws, self.automatic_optimization = defaultdict(list), not manual

    def note(self, name):
        self.draws[name].append(draw())

    def val_dataloader(self):
        return DataLoader(Samples(4))

    test_dataloader = val_dataloader

    def training_step(self, batch):
        self.note("step")
        self.validation_step(batch)
        if self.automatic_optimization:
            return self.loss(batch)
        self.manual_backward(self.loss(batch))
        self.note("step")
        self.optimizers().step()

    def validation_step(self, batch):
        for _ in range(1 + rank()):  # as dropout does on batches of unequal lengths
            self.note("own")

    test_step = validation_step

    def on_train_batch_end(self, *_):
        self.note("module")

    def configure_optimizers(self):
        optimizer = Perturbing(self.parameters(), lr=0.01)
        optimizer.note = self.note
        return optimizer


def draws(strategy=None, manual=False, seed=3, hooks=HOOKS, **options):
    pl.seed_everything(seed)
    model, noting = Noting(manual), pl.Callback()
    for hook in hooks:
        setattr(noting, hook, lambda *_, hook=hook: model.note(hook))
    trainer = make_trainer(strategy, max_epochs=2, callbacks=[noting], **options)
    trainer.fit(model)
    trainer.test(model, verbose=False)
    return dict(model.draws)


def test_hooks_draw_alike_on_ranks_that_were_seeded_alike():
    def run():
        plain = draws(accumulate_grad_batches=2)
        assert draws(accumulate_grad_batches=2, hooks=[])["step"] == plain["step"]
        shared = draws({"random_streams": "shared"}, accumulate_grad_batches=2, seed=rank(), hooks=HOOKS[1:-1])
        return plain, draws(manual=True, num_sanity_val_steps=1), shared, draws(seed=rank())

    (*first, apart0), (*second, apart1) = run_ranks(run, 2)
    for mine, theirs, shared_step in zip(first, second, (False, False, True), strict=True):
        assert (mine["step"] == theirs["step"]) == shared_step
        assert shared_step or not set(mine["step"]) & set(theirs["step"])
        for name in mine.keys() - {"step", "own"}:
            trained = slice(-4 if name == "on_validation_batch_end" else 0, None)  # not in the sanity check
            assert mine[name][trained] == theirs[name][trained], name
        everything = [numbers for name in mine.keys() - {"own"} for numbers in mine[name][1:]]
        assert len(set(everything)) == len(everything)
    assert first[0].keys() >= {*HOOKS, "optimizer", "module"}
    for name in ("on_train_batch_start", "on_validation_epoch_end", "on_test_epoch_end"):
        assert not set(apart0[name]) & set(apart1[name]), name


def test_shared_draws_are_invariant():
    def run():
        strategy = {"deterministic": "invariant", "micro_batches_per_step": 2, "random_streams": "shared"}
        return draws(strategy, hooks=set(HOOKS) - {"on_after_backward"})

    (alone,), (first, second) = run_ranks(run, 1), run_ranks(run, 2)
    for name in ("step", "on_train_batch_start", "on_before_backward"):
        assert alone[name][::2] == alone[name][1::2] == first[name] == second[name], name
        assert len(set(first[name])) == 8
    for name in ("on_before_zero_grad", "on_validation_epoch_end", "optimizer"):
        assert alone[name] == first[name] == second[name], name


class Shaken(Model):
    def shake(self, *_):
        self.net[0].weight.data += torch.randn(8, 3) / 100

    on_train_batch_start = on_after_backward = shake


class Seeding(Noting):
    """Seeds by rank once it knows the rank, and validates with the same noise each time."""

    def setup(self, stage):
        pl.seed_everything(10 + rank())

    def val_dataloader(self):
        return DataLoader(range(4))

    def on_validation_start(self):
        np.random.seed(0)

    def validation_step(self, batch):
        if self.trainer.validating:
            self.draws["validation"].append(np.random.rand())


class SeedingValidation(Seeding):
    def setup(self, stage):
        pass


def test_random_changes_of_weights_resume_and_the_users_own_seeding_holds():
    def run():
        results = [check_resumes("run", Shaken, pick=slice(2, 3)).net[0].weight.tolist()]
        for model in (Seeding(), SeedingValidation()):
            pl.seed_everything(0)
            make_trainer(max_epochs=2, accumulate_grad_batches=4).fit(model)
            assert model.draws["validation"] == np.random.RandomState(0).rand(2).tolist() * 2
            results.append(model.draws["module"][0])
        return results

    assert [mine == theirs for mine, theirs in zip(*run_ranks(run, 2), strict=True)] == [True, False, True]


class Member(Noting):
    def __init__(self):
        super().__init__()
        self.note("init")

    def configure_model(self):
        self.note("configure_model")

    def setup(self, stage):
        self.note("setup")


def test_fits_in_one_script_draw_other_numbers_and_each_can_be_repeated():
    def members(count, **strategy):
        models = []
        for number in range(count):
            models.append(model := Member())
            trainer = make_trainer(strategy, max_steps=2, callbacks=[SaveAt(f"member{number}")])
            trainer.fit(model)
            trainer.test(model, verbose=False)
        return [model.draws for model in models]

    def distinct(all_draws, name):
        return len({number for each in all_draws for number in each[name][0]}) // 3

    def run():
        pl.seed_everything(0)
        three = members(3)
        assert [distinct(three, name) for name in ("init", "configure_model", "step", "setup")] == [3, 3, 3, 1]
        pl.seed_everything(0)
        resumed = Member()
        make_trainer(max_steps=2).fit(resumed, ckpt_path="member2-on_train_batch_end-0.ckpt")
        assert resumed.draws["step"] == three[2]["step"][1:]
        pl.seed_everything(0)
        assert members(2) == three[:2]
        given = members(2, seed=5)
        assert (distinct(given, "init"), distinct(given, "step")) == (2, 1)
        del os.environ["PL_GLOBAL_SEED"]
        torch.manual_seed(0)
        assert distinct(members(2), "step") == 2
        return three[2]["init"]

    first, second = run_ranks(run, 2)
    assert first == second


def test_so_do_fits_whose_ranks_are_forked():
    def run():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        pl.seed_everything(0)
        models = [Model(), Model()]
        for model in models:
            make_trainer({"start_method": "fork"}, max_steps=1).fit(model)
        assert not torch.equal(models[0].net[0].weight, models[1].net[0].weight)

    run_ranks(run, 1)
