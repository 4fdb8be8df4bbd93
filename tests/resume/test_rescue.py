"""After an exception on every rank, the last finished step is saved exactly, or not at all."""

import threading
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_coll.callbacks import ShardedEMA
from lightning_coll.strategy.resume import safe_points
from tests.data.kit import assert_same, logged, with_text, world
from tests.harness import run_ranks
from tests.resume.faults import Bug, Counting, Fault, Stateful, saved_step, train
from tests.versions import optional_averaging

# The hook, the steps before the fault, and those in the file.
MOMENTS = [
    ("on_train_batch_start", 2, 2),
    ("on_before_backward", 3, 3),
    ("on_before_optimizer_step", 4, 4),
    ("on_train_batch_end", 2, 2),
    ("on_train_batch_end", 3, 3),
    ("on_validation_batch_end", 3, 3),
    ("on_validation_end", 3, 3),
    ("on_train_epoch_end", 3, 3),
    ("on_train_epoch_start", 3, 3),
    ("on_train_end", 6, 6),
]


def check(moments, name="run", **options):
    expected = train(folder=f"{name}/unbroken", **options)
    for number, (hook, step, saved) in enumerate(moments):
        folder = f"{name}/{number}"
        with pytest.raises(Bug):
            train(Fault(hook, step, range(world())), folder=folder, first=number % 2, **options)
        assert saved_step(folder) == saved, hook
        if saved:
            assert_same(train(folder=folder, resume=True, **options), expected, f"{name}, {hook}")


def test_one_rank_goes_back_from_any_hook():
    run_ranks(lambda: check([*MOMENTS, ("on_before_backward", 0, None)]), 1)


@pytest.mark.slow
def test_sharded_ranks_go_back_from_any_hook(backend):
    strategy = {"grad_sync": "reduce_scatter", "overlap_param_gather": True}
    run_ranks(lambda: check(MOMENTS[backend == "strict" :: 3], strategy=strategy), 2, backend=backend, timeout=90)


def other_settings():
    in_validation = [("on_validation_batch_end", 3, 3), ("on_train_batch_end", 2, 2)]
    check(in_validation, "stock", callbacks=lambda: [optional_averaging("EMAWeightAveraging", decay=0.5)])
    check(in_validation, "ours", callbacks=lambda: [ShardedEMA(decay=0.5)])
    check([("on_validation_batch_end", 1, 1), ("on_before_optimizer_step", 1, 1)], "often", val_check_interval=1)
    check([("on_train_epoch_end", 4, 4), ("on_train_end", 4, 4)], "short", max_steps=4)


@pytest.mark.slow
def test_swapped_weights_open_windows_and_short_epochs():
    run_ranks(other_settings, 1)


class OutOfMemory(pl.Callback):
    """After the first epoch's end hooks, the next sums over the weights fail."""

    def on_train_epoch_end(self, *_):
        def fail(_):
            safe_points.word_sums = word_sums
            raise Bug

        word_sums, safe_points.word_sums = safe_points.word_sums, fail


def test_a_failure_while_the_way_back_is_renewed_keeps_the_old_one():
    def run():
        with pytest.raises(Bug):
            train(OutOfMemory())
        assert saved_step() == 3
        assert_same(train(resume=True), train(folder="unbroken"), "resumed")

    run_ranks(run, 1)


class TornUpdate(Stateful):
    def on_train_start(self):
        def fail(*_):
            if self.global_step == 2:
                raise Bug

        self.trainer.optimizers[0].register_step_post_hook(fail)


class EditsWeights(Stateful):
    def on_train_epoch_start(self):
        self.net[0].bias.data += 1


class ReadsBatch(Stateful):
    def on_train_batch_end(self, outputs, batch, index):
        self.seen += len(batch)


class Gambler(pl.Callback):
    """Its hook fails halfway, once. It draws from step ``first`` on."""

    def __init__(self, first, fails=True):
        self.first, self.fails, self.sum = first, fails, 0.0

    def on_train_batch_end(self, trainer, module, *_):
        self.sum += torch.rand(()).item() if trainer.global_step >= self.first else 0
        if self.fails and trainer.global_step == 3:
            raise Bug
        module.ends += self.sum

    def state_dict(self):
        return {"sum": self.sum}

    def load_state_dict(self, state_dict):
        self.sum = state_dict["sum"]


def half_a_hook():
    Counting.on_train_batch_end = pl.Callback.on_train_batch_end  # it draws
    for first in (0, 9):
        calm = partial(train, callbacks=lambda first=first: [Gambler(first, fails=False)])
        with pytest.raises(Bug):
            train(folder=f"{first}", callbacks=lambda first=first: [Gambler(first)])
        assert saved_step(f"{first}") == 3
        assert_same(calm(folder=f"{first}", resume=True), calm(folder="unbroken"), first)
    with logged() as lines, pytest.raises(Bug):
        train(callbacks=lambda: [Gambler(3)])
    assert with_text(lines, "may have drawn")


def test_a_hook_that_fails_halfway_is_undone_with_its_draws():
    run_ranks(half_a_hook, 1)


class Teacher(Stateful):
    """As MoCo does, it moves some weights in its forward pass."""

    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Parameter(torch.zeros(3), requires_grad=False)

    def training_step(self, batch):
        self.teacher.data = 0.9 * self.teacher.data + 0.1
        return super().training_step(batch) * self.teacher.sum()


class Perturbed(Stateful):
    """As adversarial training does, it takes the gradient at other weights, and then puts the old ones back."""

    def training_step(self, batch):
        self.kept = self.net[3].bias.data.clone()
        self.net[3].bias.data += 1
        return super().training_step(batch)

    def on_after_backward(self):
        self.net[3].bias.data.copy_(self.kept)


class Decay(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.net[3].bias.data *= 0.9
        if trainer.global_step == 3:
            raise Bug


def hidden_writes():
    for step in (1, 2):  # only the first of them reads all the weights
        for model in (Teacher, Perturbed):
            with logged() as lines, pytest.raises(Bug):
                train(Fault("on_before_backward", step), model=model)
            assert with_text(lines, "for want of a copy of the weights")
    with pytest.raises(Bug):
        train(callbacks=lambda: [Decay()])
    assert saved_step() is None
    check([("on_train_batch_start", 2, 2)], "before", model=Teacher)
    check([("on_before_optimizer_step", 2, 2)], "after", model=Perturbed)


def test_weights_that_were_changed_through_data_are_not_saved():
    run_ranks(hidden_writes, 1)


class LargeTable(pl.Callback):
    def __init__(self, make):
        self.table = make()

    def on_train_batch_start(self, *_):
        self.table[5] += 1

    def state_dict(self):
        return {"table": self.table}


def refusals():
    def table(make):
        return {"callbacks": lambda: [LargeTable(make)]}

    late = Fault("on_before_backward", 2)
    for faults, options, cause in [
        ([], {"model": TornUpdate}, "inside the update"),
        ([Fault("on_train_batch_end", 2)], {"model": ReadsBatch}, "the batch, which module"),
        ([late], table(lambda: torch.zeros(10**5)), "large tensors"),
        ([late], table(lambda: dict.fromkeys(range(2000), 0)), "a dict of 2000 items"),
    ]:
        with logged() as lines, pytest.raises(Bug):
            train(*faults, **options)
        assert saved_step() is None
        assert cause in with_text(lines, "No rescue checkpoint is written")[0]

    class Late(EditsWeights):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            if self.current_epoch:
                raise Bug

    with pytest.raises(Bug):
        train(model=Late)
    with pytest.raises(Bug):
        train(late, saver={"rescue_timeout_s": None})
    assert saved_step() is None


def test_what_cannot_be_undone_is_not_written():
    run_ranks(refusals, 1)


class Diverging(Stateful):
    def training_step(self, batch):
        return super().training_step(batch) * (torch.nan if self.global_step == 4 else 1)


def good_files():
    saver = {"every_n_train_steps": 2, "save_top_k": 1, "save_last": "link"}
    for folder, model, last in (("linked", Stateful, 5), ("nan", Diverging, 4)):
        with pytest.raises(Bug):
            train(Fault("on_before_backward", 5), folder=folder, model=model, saver=saver)
        steps = {file.name: torch.load(file, weights_only=True)["global_step"] for file in Path(folder).iterdir()}
        assert steps == {"epoch=1-step=4.ckpt": 4, "last.ckpt": last}


def test_it_neither_writes_through_a_link_nor_saves_nan():
    run_ranks(good_files, 1)


def hanging():
    release, threads = threading.Event(), []

    class Hangs(Stateful):
        def on_save_checkpoint(self, checkpoint):
            threads.append(threading.current_thread())
            release.wait()

    with logged() as lines, pytest.raises(Bug):
        train(Fault("on_before_backward", 2), model=Hangs, saver={"rescue_timeout_s": 0.5})
    assert with_text(lines, "not finished within rescue_timeout_s=0.5")
    release.set()
    threads[0].join()
    assert saved_step() is None, "a save that wakes up late finds other state"


def test_a_hook_that_hangs_meets_the_deadline():
    run_ranks(hanging, 1)


def with_other_savers():
    options = {"saver": {"save_on_exception": True, "save_top_k": 1, "save_last": True}}
    expected, models = train(folder="unbroken"), []
    with pytest.raises(Bug):
        train(Fault("on_before_optimizer_step", 4), model=lambda: models.append(Stateful()) or models[0], **options)
    assert models[0].seen == 10, "exception hooks and handlers see the objects as the failure left them"
    assert_same(partial(train, resume=True, **options)(), expected, "resumed")


def test_save_on_exception_neither_replaces_nor_outranks_it():
    run_ranks(with_other_savers, 1)
