"""``self.log(sync_dist=True)`` on real ranks, against values worked out by hand."""

import math

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_coll.comm import calls
from lightning_coll.errors import RankMismatchError
from lightning_coll.strategy.metrics import adapter as metrics
from tests.harness import launch, make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, floats, line_of, numbers


class AfterEachBatch(pl.Callback):
    def __init__(self, probe):
        self.probe, self.found = probe, []

    def on_train_batch_end(self, trainer, *_):
        self.found.append(self.probe(trainer))


def fit(model, batches=3, strategy=None, sizes=(1, 1, 1), **options):
    """Each rank trains on ``batches`` batches of its own size."""
    trainer = make_trainer(strategy, **{"max_epochs": 1, "use_distributed_sampler": False, **options})
    size = sizes[trainer.global_rank]
    trainer.fit(model, numbers(batches * size, size))
    return trainer


def in_any_order(module, batch, batch_idx):
    rank = module.global_rank
    own = rank + 1.0 + batch_idx
    logs = [("a", 1.0, {}), ("b", 100.0, {}), ("weighted", own, {}), ("both", own, {"on_epoch": True})]
    logs += [(op, -own, {"reduce_fx": op, "on_epoch": True}) for op in ("sum", "min", "max")]
    logs += [("tokens", own, {"batch_size": torch.tensor(rank), "on_epoch": True})]
    logs += [("empty", math.nan if rank == 0 else own, {"batch_size": min(rank, 1)})]
    logs += [("nan", math.nan if rank == 1 else own, {"reduce_fx": "max"})]
    logs += [("fine", torch.tensor(1 + 2**-40, dtype=torch.float64), {})]
    if rank > 0:
        logs += [("some", own, {"on_epoch": True}), ("least", own, {"reduce_fx": "min"})]
    for name, value, options in reversed(logs) if rank == 1 else logs:
        module.log(name, value, sync_dist=True, **options)
    module.log("local", own)
    if rank == 0:
        module.log("zero only", own, sync_dist=True, rank_zero_only=True)


def by_name():
    logger, watcher = Recorder(), AfterEachBatch(lambda trainer: floats(trainer.callback_metrics))
    options = {"logger": logger, "log_every_n_steps": 1, "callbacks": [watcher], "max_epochs": 2}
    fit(Scripted(train=in_any_order), batches=2, sizes=(1, 3, 4), **options)
    return watcher.found, logger.rows


def test_values_are_reduced_by_name_over_the_ranks_that_logged_them(backend):
    weighted, some, tokens = (1 + 2 * 3 + 3 * 4) / 8, (2 * 3 + 3 * 4) / 7, (2 + 3 * 2) / 3
    for rank, (seen, rows) in enumerate(run_ranks(by_name, 3, backend=backend)):
        steps, epochs = [rows[i] for i in (0, 1, 3, 4)], [rows[2], rows[5]]
        for shift, row, in_callback in zip((0, 1, 0, 1), steps, seen, strict=True):
            expected = {"a": 1, "b": 100, "weighted": weighted + shift, "both_step": weighted + shift}
            expected |= {"sum_step": -6 - 3 * shift, "min_step": -3 - shift, "max_step": -1 - shift}
            expected |= {"tokens_step": tokens + shift, "empty": 2.5 + shift, "nan": math.nan}
            expected |= {"some_step": some + shift, "least": 2 + shift, "local": rank + 1 + shift}
            for found in (row, in_callback):
                assert {name: found[name] for name in expected} == pytest.approx(expected, nan_ok=True)
                assert found["fine"] == 1 + 2**-40
                assert found.get("zero only") == (1 + shift if rank == 0 else None)
        expected = {
            "both": weighted + 0.5,
            "some": some + 0.5,
            "tokens": tokens + 0.5,
            "sum": -15,
            "min": -4,
            "max": -1,
        }
        for row in epochs:
            assert {name: row[f"{name}_epoch"] for name in expected} == pytest.approx(expected)


class Sporadic(Scripted):
    """Only rank 1 logs, late, and once in each hook."""

    def on_before_backward(self, loss):
        if self.global_rank == 1 and self.trainer.fit_loop.epoch_loop.batch_idx == 4:
            self.log("in step", 5.0, sync_dist=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 7:
            self.log("after step", 7.0, sync_dist=True)

    def on_train_epoch_start(self):
        if self.global_rank == 1:
            self.log("at start", 1.0, sync_dist=True)

    def on_train_epoch_end(self):
        if self.global_rank == 1:
            self.log("at end", 9.0 - self.current_epoch, sync_dist=True)


def on_one_rank(folder):
    found = []
    for mode in ("all_reduce", "reduce_scatter", "local_sgd", "torch_ddp"):
        logger, saver = Recorder(), ModelCheckpoint(folder / mode, monitor="at end")
        options = {"logger": logger, "log_every_n_steps": 1, "accumulate_grad_batches": 2, "max_epochs": 2}
        trainer = fit(Sporadic(), 8, {"grad_sync": mode}, callbacks=[saver, EarlyStopping("at end")], **options)
        first = {name: next(row["step"] for row in logger.rows if name in row) for name in ("in step", "after step")}
        found.append((floats(trainer.callback_metrics), first, float(saver.best_model_score)))
    return found


def test_a_key_logged_on_one_rank_reaches_every_logger_and_monitor(tmp_path):
    values = {"in step": 5, "after step": 7, "at start": 1, "at end": 8}
    for found in run_ranks(on_one_rank, 2, tmp_path):
        assert found == [(values, {"in step": 2, "after step": 3}, 8)] * 4


def first_noticed():
    watcher = AfterEachBatch(lambda trainer: floats(trainer.callback_metrics).get("in step"))
    fit(Sporadic(), 6, callbacks=[watcher])
    return watcher.found


def test_a_first_value_on_one_rank_is_noticed_in_the_same_step():
    assert run_ranks(first_noticed, 2) == [[None] * 4 + [5, 5]] * 2


class ReadsAtOnce(Scripted):
    def on_validation_epoch_end(self):
        self.log("own", float(self.global_rank), sync_dist=True)
        self.read = floats(self.trainer.callback_metrics)
        self.log("late", self.global_rank + 10.0, sync_dist=True)
        if self.global_rank == 0:
            self.read_alone = float(self.trainer.callback_metrics["late"])

    def on_train_epoch_end(self):
        self.all_gather(torch.ones(()))


class LogsBeforeTheBar(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log("callback", float(module.global_rank), sync_dist=True, prog_bar=True)


def log_sample(module, batch, batch_idx):
    module.log("sample", batch.float().mean(), sync_dist=True, on_epoch=True, prog_bar=True)


def reads():
    model = ReadsAtOnce(log_sample)
    make_trainer().validate(model, numbers(5), verbose=False)
    trainer = fit(ReadsAtOnce(train=log_sample), callbacks=[LogsBeforeTheBar()], enable_progress_bar=True)
    return model.read, getattr(model, "read_alone", None), trainer.progress_bar_metrics


def test_hooks_and_the_progress_bar_read_reduced_values(backend):
    for rank, (read, read_alone, bar) in enumerate(run_ranks(reads, 2, backend=backend)):
        assert read == {"sample": 2.0, "own": 0.5}
        assert read_alone == (10.5 if rank == 0 else None)
        assert bar == {"sample_step": 2.0, "sample_epoch": 1.0, "callback": 0.5}


def reads_in_step(module, batch, batch_idx):
    module.log("loss", float(module.global_rank), sync_dist=True)
    if module.global_rank == 0:
        module.trainer.callback_metrics["loss"]


class LogsAfterEachBatch(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("late", 1.0, sync_dist=True)


def all_read_in_step(module, batch, batch_idx):
    for name in ("first", "second"):
        module.log(name, float(module.global_rank + batch_idx), sync_dist=True)
        assert module.trainer.callback_metrics[name] == 0.5 + batch_idx


def read_too_early():
    metrics.READ_PATIENCE_S = float("inf")  # no answer may come from a deadline
    fit(Scripted(train=all_read_in_step))
    fit(Scripted(), callbacks=[LogsAfterEachBatch()], enable_progress_bar=True)  # the bar's reads are harmless
    return floats(fit(Scripted(train=reads_in_step)).callback_metrics)


def test_reading_within_the_step_reduces_if_all_ranks_read_and_otherwise_warns_once():
    first, second = launch(read_too_early, 2)
    assert first.value == second.value == {"loss": 0.5}, first.output
    assert f"{line_of(reads_in_step, 'callback_metrics')} reads the logged values before" in first.output
    assert (first.output + second.output).count("reads the logged values before") == 1


class HostWaits(TorchDispatchMode):
    """Counts what would make the host wait if the tensors were on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return function(*args, **(kwargs or {}))


def costs():
    found = {}
    for keys in (0, 1, 20):

        def log_many(module, batch, batch_idx, keys=keys):
            for key in range(keys):
                op = ("mean", "sum", "min", "max")[key % 4]
                module.log(f"k{key}", batch.float().mean(), sync_dist=True, reduce_fx=op, on_epoch=True)

        def probe(trainer):
            control = trainer.strategy.context.control
            turns = calls.turns()
            return turns[dist.group.WORLD.group_name], turns[control.process_group.group_name], waits.count

        watcher = AfterEachBatch(probe)
        with HostWaits() as waits:
            fit(Scripted(train=log_many), 6, callbacks=[watcher])
        found[keys] = [now - before for before, now in zip(*watcher.found[-2:], strict=True)]
    return found


def test_all_values_of_a_step_cost_one_exchange_and_no_wait_for_the_device(backend):
    for found in run_ranks(costs, 2, backend=backend):
        collectives, frames, waits = found[0]
        assert frames == 1
        assert found[1] == found[20]
        assert found[20] == [collectives + 1, frames, waits]


def two_ways(module, batch, batch_idx):
    module.log("x", 1.0, sync_dist=True, reduce_fx=["mean", "sum"][module.global_rank])


class ReadsAlone(Scripted):
    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            self.log("x", 1.0, sync_dist=True)
            print(self.trainer.callback_metrics)
        self.trainer.strategy.barrier()


def mistakes():
    messages = []
    for model in (Scripted(two_ways), ReadsAlone()):
        with pytest.raises(RankMismatchError) as caught:
            make_trainer().validate(model, numbers(4))
        messages.append(str(caught.value))
    return messages


def test_what_cannot_be_completed_names_the_line():
    line, hook = line_of(two_ways, "module.log"), ReadsAlone.on_validation_epoch_end
    for different, alone in run_ranks(mistakes, 2):
        assert f"rank 0: self.log('x') at {line}, as a mean\n  rank 1: self.log('x') at {line}, as a sum" in different
        reading, logging = line_of(hook, "print"), line_of(hook, "self.log")
        assert f"rank 0: reading the logged values at {reading}, to reduce self.log('x') at {logging}" in alone
        assert f"rank 1: barrier at {line_of(hook, 'barrier')}" in alone
        assert "Every rank must call it" in alone


def in_a_subgroup():
    trainer = make_trainer({"groups": {"pair": [0, 1]}}, use_distributed_sampler=False)

    def log_in_pair(module, batch, batch_idx):
        if module.global_rank < 2:
            module.log("pair", batch.float().mean(), sync_dist=True, sync_dist_group="pair")

    own = DataLoader([[1] * 5, [10] * 4, [100]][trainer.global_rank], batch_size=5)
    dealt = make_trainer({"groups": {"pair": [0, 1]}}).validate(Scripted(log_in_pair), numbers(4), verbose=False)
    assert trainer.global_rank == 2 or dealt == [{"pair": pytest.approx((0 + 1 + 3) / 3)}]
    return trainer.validate(Scripted(log_in_pair), own, verbose=False)


def test_a_subgroup_has_exact_means_too():
    assert run_ranks(in_a_subgroup, 3) == [[{"pair": 5.0}], [{"pair": 5.0}], [{}]]
