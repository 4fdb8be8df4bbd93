"""A rank that does not arrive, or that falls silent."""

import os
import signal
import time
from ctypes import PyDLL
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.watchdog.drill import STRIKE, Ending, fit, line_of, side_by_side, strike

IMPATIENT = {"hang_timeout_s": 3}


def stuck(module):
    if module.global_rank == 1:
        time.sleep(1e6)


def a_rank_in_user_code_is_reported_and_later_ends_the_job():
    ending = Ending(3, lambda: fit(stuck, {"hang_timeout_s": 4}, timing={"report_s": 2}))
    line = line_of(stuck, "sleep")
    headline, first_row, second_row, advice = ending.report().splitlines()
    assert headline.endswith(f"s. Rank 1 did not arrive: it is in user code at {line}.")
    assert first_row.split() == ["rank", "1", "step", "2", "in", "user", "code", line]
    assert second_row.split()[:7] == ["ranks", "0,", "2", "step", "2", "waits", "in"]
    assert "long_work" in advice
    assert ending.codes == [1, 1, 1]
    earlier = [file.read_text() for file in ending.files if line in file.read_text() and "stall" in file.name]
    assert len(earlier) == 1
    assert "Still waiting: the job ends after 4 s" in " ".join(earlier[0].split())


def a_job_goes_on_after_a_report():
    def until_reported(module):
        while module.global_rank == 1 and not any("Places" in file.read_text() for file in Path().glob("watchdog-*")):
            time.sleep(0.05)

    ending = Ending(2, lambda: fit(until_reported, timing={"report_s": 1.5}).global_step)
    assert ending.values == [5, 5]
    assert "Rank 1 did not arrive" in ending.console


def long_work_ends_when_its_time_and_the_timeout_are_used_up():
    def overrun(module):
        if module.global_rank == 1:
            with module.trainer.strategy.long_work(3):
                time.sleep(4)
                Path("outlasted_the_timeout").touch()
                time.sleep(1e6)

    ending = Ending(2, lambda: fit(overrun, IMPATIENT))
    assert f"Rank 1 did not arrive: it is in user code at {line_of(overrun, '1e6')}" in ending.report()
    assert Path("outlasted_the_timeout").exists()


class Stuck(torch.utils.data.Dataset):
    served = 0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.served += 1
        if self.served > 6 and os.environ["LOCAL_RANK"] == "1":
            time.sleep(1e6)
        return torch.ones(4)


@side_by_side([0], [1])
def test_a_rank_in_its_loader(workers):
    ending = Ending(2, lambda: fit(None, IMPATIENT, dataset=Stuck(), workers=workers))
    assert "Rank 1 did not arrive: it is in its data loader" in ending.report()
    assert len(ending.workers) >= 2 * workers
    line = line_of(Stuck, "sleep")
    if workers:  # the worker prints its own stack
        assert f"line {line.partition(':')[2]} in __getitem__" in ending.outputs[1]
    else:
        assert line in ending.report()


def a_rank_in_raw_torch_distributed():
    def raw(module):
        group = dist.new_group(backend="gloo")
        if module.global_rank == 1:
            dist.barrier(group)

    ending = Ending(2, lambda: fit(raw, IMPATIENT))
    report = ending.report()
    assert f"Rank 1 did not arrive: it is in torch.distributed.barrier at {line_of(raw, 'dist.barrier')}." in report
    assert "Every rank must call it" in report
    assert "gloo:barrier" in ending.file.partition("Flight recorder")[2]


def a_rank_that_never_starts_the_next_run():
    def fit_then_test():
        trainer = fit(None, {"hang_timeout_s": 2})
        if trainer.global_rank == 0:
            time.sleep(1e6)
        trainer.test(trainer.lightning_module, trainer.train_dataloader)

    assert "Rank 0 did not arrive: outside this run of the Trainer." in Ending(2, fit_then_test).report()


@side_by_side(
    [a_rank_in_user_code_is_reported_and_later_ends_the_job],
    [a_job_goes_on_after_a_report],
    [long_work_ends_when_its_time_and_the_timeout_are_used_up],
    [a_rank_in_raw_torch_distributed],
    [a_rank_that_never_starts_the_next_run],
)
def test_a_rank_that_does_not_arrive(check):
    check()


def freeze():
    return partial(os.kill, os.getpid(), signal.SIGSTOP)


def hold_gil():
    return partial(list, iter(PyDLL(None).pause, None))


@side_by_side((freeze, 0), (freeze, 1), (hold_gil, 0), (hold_gil, 1))
def test_a_frozen_rank_is_silent(fault, rank):
    ending = Ending(3, lambda: fit(lambda module: strike(module, rank, fault()), IMPATIENT))
    assert f"Rank {rank} is silent, last seen in user code at {STRIKE}." in ending.report()
    assert ending.codes == [-signal.SIGKILL if r == rank else 1 for r in range(3)]
    assert (f"line {STRIKE.partition(':')[2]} in strike" in ending.outputs[rank]) == (fault is hold_gil)
