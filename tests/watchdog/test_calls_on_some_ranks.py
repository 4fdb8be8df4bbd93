"""A call that only some ranks make, or make differently, ends the job with the timeout at its default of 30 minutes."""

import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_coll import collectives
from lightning_coll.comm.groups import groups
from tests.watchdog.drill import Ending, fit, line_of, side_by_side


def save(module):
    if module.trainer.is_global_zero:
        module.trainer.save_checkpoint("rank_zero.ckpt")


def barrier(module):
    if module.trainer.is_global_zero:
        module.trainer.strategy.barrier()


def gather(module):
    if module.trainer.is_global_zero:
        module.all_gather(torch.ones(2))


def assert_named(ending, line):
    """Ranks that meet in different calls raise; those that wait on different channels are ended by the watchdog."""
    assert all(ending.codes)
    assert len(ending.files + ending.mismatches) == 1
    texts = [ending.report()] if ending.files else [ending.mismatches[0].read_text(), *ending.outputs]
    for text in texts:
        assert line in text
        assert "Every rank must call it" in text


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter", "torch_ddp"])
@pytest.mark.parametrize("fault", [save, barrier, gather])
def test_a_call_on_rank_zero_only(fault, grad_sync):
    assert_named(Ending(2, lambda: fit(fault, {"grad_sync": grad_sync})), line_of(fault, fault.__name__))


def test_a_synced_log_on_rank_zero_only_completes_with_its_value():
    def log(module):
        if module.trainer.is_global_zero:
            module.log("only_here", 7.0, sync_dist=True, prog_bar=True)

    ending = Ending(2, lambda: fit(log).progress_bar_metrics.get("only_here"))
    ending.assert_healthy()
    assert ending.values[0] == 7.0


def test_waits_on_different_groups_are_a_deadlock(backend):
    def in_pair(module):
        if module.global_rank == 2:
            collectives.barrier(group="pair")

    ending = Ending(3, lambda: fit(in_pair, {"groups": {"pair": [1, 2]}}), backend)
    headline, first_row, second_row, *_ = ending.report().splitlines()
    line = line_of(in_pair, "collectives.barrier")
    assert headline.startswith("[watchdog] Deadlock: rank 2 waits in barrier")
    assert f"at {line}, and rank 1 in " in headline
    assert first_row.split()[:4] == ["rank", "2", "step", "2"]
    assert first_row.endswith(line)
    assert second_row.split()[:2] == ["ranks", "0-1"]
    assert_named(ending, line)
    assert ending.codes == [1, 1, 1]
    assert ", in in_pair\n" in ending.file.partition("===== rank 2 =====")[2]
    assert ", in fit\n" in ending.file.partition("===== rank")[2].partition("===== rank")[2]


def test_a_slow_member_of_another_group_is_no_deadlock():
    def chain(module):
        if module.global_rank == 2:
            time.sleep(2)
        if groups["pair"].is_member:
            collectives.barrier(group="pair")

    Ending(3, lambda: fit(chain, {"groups": {"pair": [1, 2]}}) and None).assert_healthy()


def test_a_call_in_the_last_hook():
    class Late(pl.Callback):
        def on_train_end(self, trainer, module):
            if trainer.is_global_zero:
                trainer.strategy.barrier()

    assert_named(Ending(2, lambda: fit(callbacks=[Late()])), line_of(Late, ".barrier"))


@side_by_side((0, False), (1, False), (0, True), (1, True))
def test_a_run_that_the_others_do_not_stay_for(caller, apart):
    def run():
        trainer = fit(apart=apart)
        if trainer.global_rank == caller:
            trainer.test(trainer.lightning_module, trainer.train_dataloader)

    ending = Ending(2, run)
    assert ending.codes[caller] == 1
    report = ending.files[0].read_text()
    assert f"at {line_of(run, '.test(')}, but rank {1 - caller} exited without calling it." in report
    assert "Every rank must call it" in ending.outputs[caller]


def test_a_save_on_rank_zero_after_the_fit_names_its_line():
    def run():
        trainer = fit()
        if trainer.is_global_zero:
            trainer.save_checkpoint("last.ckpt")

    ending = Ending(2, run)
    assert ending.codes[0] == 1
    assert f" at {line_of(run, '.save_checkpoint')}. If that rank" in ending.outputs[0]
    assert "every rank must call it" in ending.outputs[0]


def differently(module):
    rank = module.global_rank
    shape, dtype, op = (4 + rank,), (torch.float32, torch.int32)[rank], ("sum", "max")[rank]
    match Path("case").read_text():
        case "shape":
            collectives.all_reduce(torch.ones(shape))
        case "dtype":
            collectives.all_reduce(torch.ones(4, dtype=dtype))
        case "op":
            collectives.all_reduce(torch.ones(4), op=op)
        case "collective":
            (collectives.all_reduce, collectives.all_gather)[rank](torch.ones(4))
    Path("went_on").touch()


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("shape", "4", "5"),
        ("dtype", "float32", "int32"),
        ("op", "sum", "max"),
        ("collective", "all_reduce", "all_gather"),
    ],
)
def test_different_collectives_raise_on_every_rank_with_each_call(case, first, second):
    Path("case").write_text(case)
    ending = Ending(2, lambda: fit(differently))
    assert ending.codes == [1, 1]
    assert not Path("went_on").exists()
    assert not ending.files
    for output in ending.outputs:
        rows = [row.partition(" at ")[0] for row in output.splitlines() if row.startswith(("  rank 0:", "  rank 1:"))]
        assert first in rows[-2]
        assert second in rows[-1]
