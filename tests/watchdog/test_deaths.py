"""A rank that is killed, or that raises."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.engines.checkpoints import archive
from tests.watchdog.drill import STRIKE, Ending, fit, line_of, side_by_side, strike


def killing(victim, others_busy):
    def kill(module):
        strike(module, victim, partial(os.kill, os.getpid(), signal.SIGKILL))
        if others_busy:
            time.sleep(1e6)

    return kill


@side_by_side(
    (1, True, False),
    (1, False, False),
    (1, False, True),
    (0, True, False),
    (0, True, True),
    (0, False, True),
    (2, True, True),
)
def test_the_others_name_a_killed_rank_and_exit(victim, others_busy, apart):
    workers = int(others_busy and not apart)
    ending = Ending(3, lambda: fit(killing(victim, others_busy), apart=apart, workers=workers))
    verdict = f"Rank {victim} was killed or crashed, last seen in user code at {STRIKE}."
    assert ending.report().startswith(f"[watchdog] {verdict}")
    assert all(row.rpartition(":")[2].isdigit() for row in ending.report().splitlines() if "step 2" in row)
    assert len(ending.workers) >= 3 * workers
    for rank in range(3):
        assert ending.codes[rank] == (-signal.SIGKILL if rank == victim else 1)
        assert rank == victim or f"Rank {rank} stops. {verdict}" in ending.outputs[rank]


def raising(culprit, others_busy=False, error=None):
    def fail(module):
        if module.global_rank == culprit:
            raise error or ValueError("this batch is malformed")
        if others_busy:
            time.sleep(1e6)

    return fail


@side_by_side((0, False), (2, False), (0, True), (2, True))
def test_an_exception_is_shown_first_and_the_others_name_its_rank(culprit, others_busy):
    ending = Ending(3, lambda: fit(raising(culprit, others_busy), timing={"linger_s": 1.0 if others_busy else 60}))
    verdict = f"Rank {culprit} failed with ValueError at {line_of(raising, 'raise error')}."
    headline, *rest = ending.report().splitlines()
    assert headline == f"[watchdog] {verdict}"
    assert rest[0] == "Traceback (most recent call last):"
    assert rest[3] == "ValueError: this batch is malformed"
    assert ending.codes == [1, 1, 1]
    assert ending.outputs[culprit].count("in training_step") >= 1
    for rank in {0, 1, 2} - {culprit}:
        assert f"Rank {rank} stops. {verdict}" in ending.outputs[rank]
        assert "Connection closed" not in ending.outputs[rank]


@side_by_side((0, "all_reduce"), (1, "all_reduce"), (0, "reduce_scatter"), (1, "reduce_scatter"))
def test_save_on_exception_calls_no_collective_and_leaves_a_checkpoint(culprit, grad_sync):
    saver = ModelCheckpoint("saved", save_on_exception=True)
    ending = Ending(2, lambda: fit(raising(culprit), {"grad_sync": grad_sync}, callbacks=[saver]))
    assert f"Rank {culprit} failed with ValueError" in ending.report()
    (file,) = Path("saved").glob("*.ckpt")
    assert torch.load(file, weights_only=True)["global_step"] == 2


@side_by_side([{"save_on_exception": True}], [{"every_n_train_steps": 2}])
def test_when_all_ranks_raise_none_exits_before_rank_zero_has_written(options):
    def fail(module):
        raise ValueError("on all ranks")

    def run():
        save = archive.save
        archive.save = lambda *args: time.sleep(3.5) or save(*args)
        saver = RankZeroCheckpoint("saved", rescue_timeout_s=None, **options)  # a rescue would make them wait too
        with pytest.raises(ValueError, match="on all ranks"):
            fit(fail, timing={"linger_s": 1.5, "settle_s": 0.1}, callbacks=[saver])
        return len(list(Path("saved").glob("*.ckpt")))

    ending = Ending(2, run)
    ending.assert_healthy()
    assert ending.values == [1, 1]


@side_by_side([SystemExit(0)], [RuntimeError("Connection reset by peer")])
def test_neither_a_clean_exit_nor_the_users_own_network_error_is_mistaken(error):
    ending = Ending(2, lambda: fit(raising(1, error=error)))
    assert f"Rank 1 failed with {type(error).__name__}" in ending.report()
    assert ending.codes == [1, 1]


def test_an_exception_in_the_last_hook_fails_every_rank():
    ending = Ending(2, lambda: fit(callbacks=[LambdaCallback(on_train_end=lambda _, module: raising(1)(module))]))
    assert "Rank 1 failed with ValueError" in ending.report()
    assert ending.codes == [1, 1]


def test_a_folder_that_cannot_be_written_does_not_stop_the_report():
    Path("taken").touch()
    ending = Ending(2, lambda: fit(raising(1), default_root_dir="taken/run"))
    assert ending.codes == [1, 1]
    assert ending.console.count("[watchdog] Rank 1 failed with ValueError") == 1
    assert "Could not write" in ending.console
