"""Saves on an exception are whole if all ranks raise. Otherwise they call no collective."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from tests.checkpoints.toy import At, Toy, between_fits, fit, names, read, toy_trainer
from tests.harness import launch, run_ranks

SAVERS = {
    "ModelCheckpoint": lambda: ModelCheckpoint("run", "crash", save_on_exception=True, save_last=True),
    "RankZeroCheckpoint": lambda: RankZeroCheckpoint("run", "crash", save_on_exception=True, save_last="link"),
    "OnExceptionCheckpoint": lambda: OnExceptionCheckpoint("run", "crash"),
}


def crash(trainer):
    raise ValueError("the model's own bug")


def crashing(saver, grad_sync, rank):
    fit(SAVERS[saver](), At("on_train_batch_start", 3, crash, [rank]), strategy={"grad_sync": grad_sync}, max_steps=5)


# In each case the failing rank waits some seconds for the other.
QUICK = [("ModelCheckpoint", 0, "reduce_scatter"), ("RankZeroCheckpoint", 1, "all_reduce")]
CASES = [
    pytest.param(*case, mode, marks=() if (*case, mode) in QUICK else pytest.mark.slow)
    for case in [*((saver, 0) for saver in SAVERS), ("RankZeroCheckpoint", 1)]
    for mode in ("all_reduce", "reduce_scatter")
]


@pytest.mark.parametrize(("saver", "rank", "grad_sync"), CASES)
def test_one_failing_rank_leaves_a_file_and_its_own_error(saver, rank, grad_sync):
    outcomes = launch(crashing, 2, saver, grad_sync, rank)
    assert all(outcome.code for outcome in outcomes)
    assert outcomes[rank].output.rstrip().endswith("ValueError: the model's own bug"), outcomes[rank].output
    checkpoint = read("run/crash.ckpt")
    is_sharded = grad_sync == "reduce_scatter"
    assert checkpoint["global_step"] == 3
    assert checkpoint["lightning_coll"].get("partial", False) == is_sharded
    assert len(checkpoint["optimizer_states"][0]["state"]) == (0 if is_sharded else 4)
    has_last = saver == "RankZeroCheckpoint" or (saver == "ModelCheckpoint" and not is_sharded)
    assert ("last.ckpt" in names("run")) == has_last
    assert not has_last or len(read("run/last.ckpt")["optimizer_states"][0]["state"]) == 4


def recovering(kind):
    def trainer(*more):
        savers = kind("run", every_n_train_steps=2, save_last=True), OnExceptionCheckpoint("run")
        return toy_trainer(*savers, *more, strategy={"grad_sync": "reduce_scatter"}, max_steps=5)

    # The ranks leave at different steps, so their shards do not belong together.
    failed = trainer(At("on_before_optimizer_step", 3, drift_apart))
    with pytest.raises(ValueError, match="own bug"):
        failed.fit(Toy())
    failed.save_checkpoint("run/last.ckpt")
    failed.strategy.barrier()
    assert read("run/partial-last.ckpt")["global_step"] == read("run/on_exception.ckpt")["global_step"] == 3
    starts = At("on_train_start", 2, lambda trainer: None)
    trainer(starts).fit(Toy())
    assert starts.done, "the whole file of step 2 is better than the partial ones of step 3"
    assert read_moments(fit(max_steps=4, ckpt_path="run/partial-last.ckpt"))[0]["step"] == 1


def drift_apart(trainer):
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed += (
        trainer.global_rank
    )
    crash(trainer)


def read_moments(trainer):
    return trainer.optimizers[0].state_dict()["state"]


@pytest.mark.parametrize("kind", [ModelCheckpoint, RankZeroCheckpoint])
def test_a_file_without_its_shards_neither_replaces_nor_outranks_a_whole_one(kind):
    first, second = launch(recovering, 2, kind)
    assert (first.code, second.code) == (0, 0), first.output + second.output
    assert first.output.count("The optimizer starts anew") == 1


def rescuing():
    expected = read_moments(fit(max_steps=3))
    for saver, overlap in zip(SAVERS.values(), (False, False, True), strict=True):
        options = {"grad_sync": "reduce_scatter", "overlap_param_gather": overlap, "bucket_mb": 1e-4}
        trainer = toy_trainer(saver(), At("on_train_batch_start", 3, crash), strategy=options, max_steps=5)
        with pytest.raises(ValueError, match="own bug"):
            trainer.fit(Toy())
        trainer.save_checkpoint("run/rescue.ckpt")
        for name in ("crash", "rescue"):
            torch.testing.assert_close(read(f"run/{name}.ckpt")["optimizer_states"][0]["state"], expected)
        between_fits(trainer, lambda: shutil.rmtree("run"))


@pytest.mark.parametrize("world", [1, 2])
def test_when_all_ranks_raise_the_hooks_and_the_except_block_save_the_whole_optimizer_state(world):
    run_ranks(rescuing, world)


def saving_on_rank_zero_only():
    def save(trainer, name):
        if trainer.is_global_zero:
            trainer.save_checkpoint(f"run/{name}.ckpt")

    trainer = toy_trainer(
        At("on_exception", 3, lambda trainer: save(trainer, "hook")), At("on_train_batch_start", 3, crash)
    )
    with pytest.raises(ValueError, match="own bug"):
        trainer.fit(Toy())
    save(trainer, "caught")


def test_a_rescue_that_only_rank_zero_attempts_is_written():
    run_ranks(saving_on_rank_zero_only, 2)
    assert [read(f"run/{name}.ckpt")["global_step"] for name in ("hook", "caught")] == [3, 3]


def crashing_with_nowhere_to_save():
    fit(OnExceptionCheckpoint("/dev/null/run"), At("on_train_batch_start", 1, crash), max_steps=5)


def test_a_save_that_fails_too_does_not_hide_the_first_error():
    (outcome,) = launch(crashing_with_nowhere_to_save, 1)
    assert "could not write the checkpoint /dev/null/run/on_exception.ckpt" in outcome.output
    assert outcome.output.rstrip().endswith("ValueError: the model's own bug")
