"""A run that is stopped anywhere and resumed equals the one that went on, bit for bit."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_coll.callbacks import RankZeroCheckpoint
from tests.data.kit import (
    Model,
    SaveAt,
    Validated,
    assert_same,
    check_resumes,
    fit,
    outcome,
    rank,
    shuffled,
    sweep,
)
from tests.harness import run_ranks

EXACT_MODES = {
    "all_reduce": {},
    "reduce_scatter": {"grad_sync": "reduce_scatter"},
    "whole_gradients": {"grad_sync": "reduce_scatter", "shard_gradients": False},
    "overlapped_gather": {"grad_sync": "reduce_scatter", "overlap_param_gather": True},
    "torch_ddp": {"grad_sync": "torch_ddp"},
}
OTHER_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


def five_batches():
    """For each of two ranks, the last one short."""
    return shuffled(17)


@pytest.mark.parametrize("mode", sweep(EXACT_MODES, slow={"whole_gradients", "torch_ddp"}))
def test_from_every_micro_batch(mode):
    def run():
        options = {"strategy": EXACT_MODES[mode], "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        pick = slice(None) if mode in ("all_reduce", "reduce_scatter") else slice(5)  # variants: the first epoch
        model = check_resumes("run", lambda: Validated(five_batches), pick=pick, val_check_interval=3, **options)
        assert len(model.trace) == 10

    run_ranks(run, 2)


def test_on_three_ranks(backend):
    def run():
        options = {"strategy": EXACT_MODES["reduce_scatter"], "accumulate_grad_batches": 2}
        check_resumes("run", lambda: Model(lambda: shuffled(16)), pick=slice(2, 5), **options)

    run_ranks(run, 3, backend=backend)


def test_within_a_window_of_local_sgd():
    def run():
        options = {"strategy": {"grad_sync": "local_sgd", "sync_every": 3}, "accumulate_grad_batches": 2}
        check_resumes("run", Model, pick=slice(2, 3), **options)

    run_ranks(run, 2)


def test_from_every_other_hook():
    def run():
        check_resumes("a", lambda: Validated(lambda: shuffled(6)), OTHER_HOOKS, accumulate_grad_batches=2)
        hooks = ["on_validation_start", "on_validation_end"]
        options = {"accumulate_grad_batches": 3, "val_check_interval": 2, "check_val_every_n_epoch": None}
        check_resumes("b", lambda: Validated(lambda: shuffled(8)), hooks, num_sanity_val_steps=1, **options)

    run_ranks(run, 1)


def test_after_max_steps():
    def run():
        options = {"accumulate_grad_batches": 2, "val_check_interval": 2}
        expected = outcome(fit(Validated(five_batches), max_steps=5, **options))
        path = None
        for steps in range(1, 5):  # each run resumes the one before; step 3 ends the epoch
            saver = pl.callbacks.ModelCheckpoint(".", f"{steps}", save_on_train_epoch_end=True)
            trainer = fit(Validated(five_batches), path, max_steps=steps, callbacks=[saver], **options)
            trainer.save_checkpoint("after.ckpt", weights_only=False)
            path = f"{steps}.ckpt"
        for last in (path, "after.ckpt"):
            assert_same(outcome(fit(Validated(five_batches), last, max_steps=5, **options)), expected, last)

    run_ranks(run, 2)


def test_a_learning_rate_edited_in_the_file_is_obeyed():
    def run():
        fit(Model(schedule=False), max_steps=1).save_checkpoint("run.ckpt", weights_only=False)
        checkpoint = torch.load("run.ckpt")
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.125
        torch.save(checkpoint, "run.ckpt")
        return fit(Model(schedule=False), "run.ckpt", max_steps=2).optimizers[0].param_groups[0]["lr"]

    assert run_ranks(run, 1) == [0.125]


def test_a_checkpoint_of_a_run_with_nothing_left_to_do_keeps_its_place():
    def run():
        saver = SaveAt("run")
        expected = outcome(fit(Model(), callbacks=[saver], accumulate_grad_batches=2))
        idle = fit(Model(), list(saver.saved)[2], max_steps=1, accumulate_grad_batches=2)
        idle.save_checkpoint("again.ckpt", weights_only=False)
        assert_same(outcome(fit(Model(), "again.ckpt", accumulate_grad_batches=2)), expected, "again")

    run_ranks(run, 1)


class StopAt(pl.Callback):
    def __init__(self, hook, call):
        self.left = call
        setattr(self, hook, self.count)

    def count(self, trainer, *_):
        self.left -= 1
        if self.left == 0 and rank() == 1:
            trainer.strategy.context.control.stop_request = 15


def test_after_an_agreed_stop():
    def run():
        options = {"accumulate_grad_batches": 2, "val_check_interval": 3}
        expected = outcome(fit(Validated(five_batches), **options))
        for hook, call in [("on_train_batch_start", 1), ("on_train_batch_start", 5), ("on_validation_batch_start", 3)]:
            folder = f"{hook}{call}"
            with pytest.raises(SystemExit):
                fit(Validated(five_batches), callbacks=[StopAt(hook, call), RankZeroCheckpoint(folder)], **options)
            resumed = Validated(five_batches)
            trainer = fit(resumed, "last", callbacks=[RankZeroCheckpoint(folder)], **options)
            assert len(resumed.trace) < 10
            assert_same(outcome(trainer), expected, folder)

    run_ranks(run, 2)


def test_after_an_exception_within_a_batch():
    class Failing(Model):
        def on_before_backward(self, loss):
            if len(self.trace) == 3:
                raise ZeroDivisionError

    def run():
        with pytest.raises(ZeroDivisionError):
            fit(Failing(), callbacks=[pl.callbacks.OnExceptionCheckpoint(".", "failed")])
        assert_same(outcome(fit(Model(), "failed.ckpt")), outcome(fit(Model())), "failed")

    run_ranks(run, 1)


def test_skipped_samples_are_not_loaded():
    def run():
        saver = SaveAt("run")
        fit(Model(), max_epochs=1, callbacks=[saver])
        loader = shuffled()
        resumed = Validated(lambda: loader)  # it asks for estimated_stepping_batches, which sets the loader up early
        resumed.strict_loading = False
        fit(resumed, list(saver.saved)[1], max_epochs=1)
        assert len(resumed.trace) == 2
        assert loader.dataset.loaded == [number for _, batch in resumed.trace for number in batch]

    run_ranks(run, 2)


def test_a_step_is_not_saved_again_after_the_resume():
    def run():
        def saver(folder):
            return pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)

        fit(Model(), max_steps=1, accumulate_grad_batches=2, callbacks=[saver("first")])
        fit(Model(), "first/step=1.ckpt", max_steps=2, accumulate_grad_batches=2, callbacks=[saver("second")])

    run_ranks(run, 1)
    assert [path.name for path in Path("second").iterdir()] == ["step=2.ckpt"]
