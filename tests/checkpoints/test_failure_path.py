"""Saves on an exception run on the failing rank alone, so they must call no collective."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from tests.checkpoints.toy import At, Toy, fit, names, read, toy_trainer
from tests.harness import launch

SAVERS = {
    "ModelCheckpoint": lambda: ModelCheckpoint("run", "crash", save_on_exception=True, save_last=True),
    "RankZeroCheckpoint": lambda: RankZeroCheckpoint("run", "crash", save_on_exception=True, save_last="link"),
    "OnExceptionCheckpoint": lambda: OnExceptionCheckpoint("run", "crash"),
}


def crash(trainer):
    raise ValueError("the model's own bug")


def crashing(saver, grad_sync, rank):
    fit(SAVERS[saver](), At("on_train_batch_start", 3, crash, [rank]), strategy={"grad_sync": grad_sync}, max_steps=5)


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize(("saver", "rank"), [*((saver, 0) for saver in SAVERS), ("RankZeroCheckpoint", 1)])
def test_one_failing_rank_leaves_a_file_and_its_own_error(saver, rank, grad_sync):
    outcomes = launch(crashing, 2, saver, grad_sync, rank)
    assert all(outcome.code for outcome in outcomes)
    assert outcomes[rank].output.rstrip().endswith("ValueError: the model's own bug"), outcomes[rank].output
    checkpoint = read("run/crash.ckpt")
    is_sharded = grad_sync == "reduce_scatter"
    assert checkpoint["global_step"] == 3
    assert checkpoint["lightning_coll"].get("partial", False) == is_sharded
    assert len(checkpoint["optimizer_states"][0]["state"]) == (0 if is_sharded else 4)
    assert ("last.ckpt" in names("run")) == (not is_sharded and saver != "OnExceptionCheckpoint")


def recovering(kind):
    def trainer(*more):
        savers = kind("run", every_n_train_steps=2, save_last=True), OnExceptionCheckpoint("run")
        return toy_trainer(*savers, *more, strategy={"grad_sync": "reduce_scatter"}, max_steps=5)

    failed = trainer(At("on_train_batch_start", 3, crash))
    with pytest.raises(ValueError, match="own bug"):
        failed.fit(Toy())
    failed.save_checkpoint("run/last.ckpt")
    failed.strategy.control.vote("rank 0 has saved")
    assert read("run/partial-last.ckpt")["global_step"] == read("run/on_exception.ckpt")["global_step"] == 3
    starts = At("on_train_start", 2, lambda trainer: None)
    trainer(starts).fit(Toy())
    assert starts.done, "the whole file of step 2 is better than the partial ones of step 3"
    assert fit(max_steps=4, ckpt_path="run/partial-last.ckpt").optimizers[0].state_dict()["state"][0]["step"] == 1


@pytest.mark.parametrize("kind", [ModelCheckpoint, RankZeroCheckpoint])
def test_a_file_without_its_shards_neither_replaces_nor_outranks_a_whole_one(kind):
    first, second = launch(recovering, 2, kind)
    assert (first.code, second.code) == (0, 0), first.output + second.output
    assert first.output.count("The optimizer starts anew") == 1


def crashing_with_nowhere_to_save():
    fit(OnExceptionCheckpoint("/dev/null/run"), At("on_train_batch_start", 1, crash), max_steps=5)


def test_a_save_that_fails_too_does_not_hide_the_first_error():
    (outcome,) = launch(crashing_with_nowhere_to_save, 1)
    assert "could not write the checkpoint /dev/null/run/on_exception.ckpt" in outcome.output
    assert outcome.output.rstrip().endswith("ValueError: the model's own bug")
