"""Real signals to real ranks."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from lightning_coll.engines.preemption import signals
from tests.checkpoints.toy import At, Gate, Toy, assert_same, fit, names, read, toy_trainer, weights
from tests.harness import launch, run_ranks
from tests.versions import needs_averaging, optional_averaging

VALIDATING = {"max_epochs": 2, "limit_val_batches": 3, "val_check_interval": 3}


def send(number=signal.SIGTERM):
    return lambda trainer: signal.raise_signal(number)


def stopped(*callbacks, **options):
    trainer = toy_trainer(*callbacks, **options)
    with pytest.raises(SystemExit) as stop:
        trainer.fit(Toy(), ckpt_path="last")
    assert stop.value.code == 143
    return trainer


# The hook and step of the signal, who gets it, and the steps at which the ranks may stop.
POINTS = [
    ("on_train_batch_start", 1, [0], {2}),
    ("on_validation_batch_start", 3, [1], {3}),
    ("setup", 0, [1], {0}),
    ("on_before_optimizer_step", 3, [0, 1], {4, 5}),
    ("on_validation_end", 6, [0], {6, 7}),
    ("on_train_epoch_end", 6, [1], {6, 7}),
    ("on_train_epoch_end", 12, [1], {12}),
]


def anywhere(strategy, points):
    expected = weights(fit(strategy=strategy, **VALIDATING))
    for hook, step, ranks, stops in points:
        folder = f"{hook}{step}"
        trainer = stopped(RankZeroCheckpoint(folder), At(hook, step, send(), ranks), strategy=strategy, **VALIDATING)
        assert trainer.global_step in stops, (hook, trainer.global_step)
        assert read(f"{folder}/last.ckpt")["global_step"] == trainer.global_step if step else names(folder) == []
        resumed = fit(RankZeroCheckpoint(folder), strategy=strategy, ckpt_path="last", **VALIDATING)
        assert resumed.global_step == 12
        assert_same(weights(resumed), expected)


def test_a_signal_at_any_point_saves_and_the_run_goes_on_exactly():
    run_ranks(anywhere, 2, {}, POINTS)


@pytest.mark.parametrize("points", [POINTS[:2], pytest.param(POINTS[2:], marks=pytest.mark.slow)], ids=["some", "rest"])
def test_so_it_does_with_shards_and_weights_that_are_still_being_gathered(points, backend):
    run_ranks(anywhere, 2, {"grad_sync": "reduce_scatter", "overlap_param_gather": True}, points, backend=backend)


def exiting(number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        fit(RankZeroCheckpoint("run"), At("on_train_batch_start", 1, send(number), [2]), max_epochs=-1)
    finally:
        signal.raise_signal(signal.SIGTERM)  # as a launcher does once the first rank has exited


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_one_signalled_rank_makes_all_exit_with_the_signals_status(number, code):
    outcomes = launch(exiting, 3, number)
    assert [outcome.code for outcome in outcomes] == [code] * 3, outcomes[0].output
    assert read("run/last.ckpt")["global_step"] == 2
    assert "Stopped at step 2. Saved " in outcomes[0].output
    assert not any("Traceback" in outcome.output for outcome in outcomes)


def catching_the_exit():
    signals.EXIT_S = 0
    for _ in range(2):
        stopped(At("on_train_batch_start", 1, send()))
    print("went on")
    signal.raise_signal(signal.SIGTERM)


def test_a_script_that_catches_the_exit_can_be_terminated_later():
    (outcome,) = launch(catching_the_exit, 1)
    assert outcome.code == -signal.SIGTERM
    assert "went on" in outcome.output


def after_the_last_agreement():
    toy_trainer(At("on_validation_end", 0, send()), limit_val_batches=1).validate(Toy())


def test_a_signal_after_the_last_agreement_is_not_lost():
    assert [outcome.code for outcome in launch(after_the_last_agreement, 2)] == [143, 143]


def special_moments():
    stopped(RankZeroCheckpoint("window"), At("on_after_backward", 1, send(), [1]), accumulate_grad_batches=2)
    progress = read("window/last.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]
    assert progress["processed"] == 4, "the accumulation window is finished first"

    trainer = stopped(At("on_validation_batch_start", 3, send(), [1]), **VALIDATING)
    assert dist.get_rank() == 0 or trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.ready < 3
    assert trainer.received_sigterm

    stopped(At("on_train_end", 2, send(), [1]), max_steps=2)
    stopped(At("on_sanity_check_start", 0, send(), [0]), num_sanity_val_steps=2, **VALIDATING)
    with pytest.raises(SystemExit, match="143"):
        toy_trainer(At("on_validation_batch_start", 0, send(), [1]), limit_val_batches=3).validate(Toy())

    model, predicted = Toy(), []
    model.predict_step = lambda batch: predicted.append(batch) or batch
    with pytest.raises(SystemExit, match="143"):  # one rank has long run out of batches
        toy_trainer(At("on_predict_batch_end", 0, send(), [1])).predict(model, [0] * (1 + 5 * dist.get_rank()))
    assert 0 < len(predicted) < 6

    weights_only = RankZeroCheckpoint("light", save_weights_only=True)
    stopped(weights_only, At("on_train_batch_start", 1, send()))
    assert "optimizer_states" in read("light/last.ckpt")

    gate = Gate()
    saver = RankZeroCheckpoint("busy", "{step}", every_n_train_steps=2, save_last="link")
    stopped(saver, At("on_train_batch_start", 2, send()), At("on_train_batch_end", 3, gate.open))
    assert {name: read(f"busy/{name}")["global_step"] for name in names("busy")} == {"last.ckpt": 3, "step=2.ckpt": 2}


def test_stops_in_a_window_in_evaluation_at_the_end_and_during_a_write():
    run_ranks(special_moments, 2)


class ByHand(Toy):
    """Steps after every third batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def stepping_by_hand():
    expected = weights(fit(model=ByHand(), max_epochs=2))
    for step in (0, 1):
        trainer = toy_trainer(RankZeroCheckpoint(f"run{step}"), At("on_train_batch_start", step, send(), [1]))
        with pytest.raises(SystemExit, match="143"):
            trainer.fit(ByHand())
        resumed = fit(RankZeroCheckpoint(f"run{step}"), model=ByHand(), ckpt_path="last", max_epochs=2)
        assert resumed.ckpt_path.endswith("last.ckpt")
        assert_same(weights(resumed), expected)


def test_a_stop_under_manual_optimization_loses_no_gradient():
    run_ranks(stepping_by_hand, 2)


def averaging():
    def callbacks(folder):
        return RankZeroCheckpoint(folder), optional_averaging("EMAWeightAveraging", decay=0.9)

    expected = weights(fit(*callbacks("straight"), **VALIDATING))
    assert stopped(*callbacks("run"), At("on_validation_batch_start", 3, send(), [1]), **VALIDATING).global_step == 3
    assert_same(weights(fit(*callbacks("run"), ckpt_path="last", **VALIDATING)), expected)


@needs_averaging
def test_weights_that_validation_swapped_in_are_not_saved_as_the_training_weights():
    run_ranks(averaging, 2)


def with_workers():
    signal_the_job = At("on_train_batch_start", 1, lambda trainer: os.killpg(0, signal.SIGTERM))
    fit(RankZeroCheckpoint("run"), signal_the_job, model=Toy(workers=1), accumulate_grad_batches=4, max_epochs=-1)


def test_loader_workers_outlive_a_signal_to_the_whole_process_group():
    outcomes = launch(with_workers, 2)  # each rank leads a group of its own
    assert [outcome.code for outcome in outcomes] == [143, 143], outcomes[0].output
    assert read("run/last.ckpt")["global_step"] == 2


def impatient():
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press_twice(trainer):
        for _ in range(600):
            signal.raise_signal(signal.SIGINT)
            time.sleep(2 * signals.ECHO_S)

    fit(RankZeroCheckpoint("run"), At("on_train_batch_start", 1, press_twice), max_epochs=-1)


def test_a_second_ctrl_c_stops_at_once():
    (outcome,) = launch(impatient, 1)
    assert (outcome.code, names("run")) == (130, [])
    assert "Press Ctrl-C again" in outcome.output


def handlers():
    calls, broadcasts, broadcast = [], [], dist.broadcast
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, own := lambda *_: calls.append("own"))

    def count_broadcasts(trainer):
        dist.broadcast = lambda *args, **kwargs: broadcasts.append(args[0].shape) or broadcast(*args, **kwargs)

    stopped(At("on_train_batch_start", 2, count_broadcasts), At("on_train_batch_start", 4, send()))
    assert calls == ["own"]
    assert broadcasts == [], "Lightning's broadcast before each batch makes the host wait for the GPU"
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (own, signal.default_int_handler)
    assert fit(max_steps=2).global_step == 2, "the request must not outlive its run"


def test_handlers_are_chained_and_restored_and_no_batch_broadcasts_a_flag():
    run_ranks(handlers, 2)


def under_slurm(kind, ckpt_path, step):
    rank = os.environ.pop("RANK")
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_PROCID=rank, SLURM_LOCALID=rank)
    os.environ.update(SLURM_NODEID="0", SLURM_JOB_ID="41", SLURM_JOB_NAME="train", SLURM_STEP_NUM_TASKS="2")
    warning = At("on_train_batch_start", step, send(signal.SIGUSR1), [1])
    first = At("on_train_start", step - 1, lambda trainer: print("began at", trainer.global_step))
    fit(kind("run"), warning, first, plugins=[SLURMEnvironment()], ckpt_path=ckpt_path, max_epochs=-1)


@pytest.mark.parametrize(
    ("kind", "ckpt_path", "path"),
    [(RankZeroCheckpoint, "last", "run/last.ckpt"), (ModelCheckpoint, None, "hpc_ckpt_2.ckpt")],
)
def test_slurms_signal_saves_and_requeues_and_the_job_resumes(kind, ckpt_path, path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    Path("scontrol").chmod(0o755)
    os.environ["PATH"] = f"{os.getcwd()}{os.pathsep}{os.environ['PATH']}"
    for step in (1, 3):
        outcomes = launch(under_slurm, 2, kind, ckpt_path, step)
        assert [outcome.code for outcome in outcomes] == [143, 143], outcomes[0].output
        assert f"began at {step - 1}" in outcomes[0].output
    assert Path("requests").read_text() == "requeue 41\n" * 2
    assert read(path)["global_step"] == 4
    assert Path("hpc_ckpt_1.ckpt").exists() == (ckpt_path is None)


def test_a_signal_to_a_child_that_has_just_been_forked_is_not_the_ranks():
    codes = []

    def terminate_children(trainer):
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3])
            child.start()
            child.terminate()
            child.join()
            codes.append(child.exitcode)

    def run():
        return fit(At("on_train_batch_start", 1, terminate_children), max_steps=4).global_step, codes

    assert run_ranks(run, 1) == [(4, [-signal.SIGTERM] * 5)]
