import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_coll import ConfigError, callbacks
from lightning_coll.callbacks import CommStats, RankZeroCheckpoint, default_callbacks
from lightning_coll.callbacks.comm_stats.step_stats import WINDOW, Costs, Stragglers
from lightning_coll.callbacks.comm_stats.step_timer import WAIT, StepTimer
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches
from tests.harness import make_trainer, run_ranks
from tests.process.models import MODES, Tiny, succeeded

MODEL_BYTES = 2 * (64 * 64 + 64) * 4
DELAY_MS = 100


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = {}

    def log_metrics(self, metrics, step=None):
        if "comm/step_time_ms" in metrics:
            self.rows[step] = {name.removeprefix("comm/"): value for name, value in metrics.items()}

    def log_hyperparams(self, *_, **__):
        pass


def logged(strategy=None, module=None, stats=None, ckpt_path=None, more=(), **options):
    logger = Memory()
    trainer = make_trainer(strategy, logger=logger, callbacks=[CommStats(**stats or {}), *more], **options)
    trainer.fit(module or Tiny(), ckpt_path=ckpt_path)
    return logger.rows


def test_figures_in_every_mode(backend):
    def run():
        modes = {**MODES, "bf16": {"compression": "bf16"}}
        return {name: logged(mode, max_steps=6, log_every_n_steps=3) for name, mode in modes.items()}

    first, second = run_ranks(run, 2, backend=backend)
    assert not any(second.values())
    # Of two ranks, each sends half of the model in each pass. Invariance has one pass a micro-batch and one to gather.
    models_sent = {"local_sgd": 1 / 3, "bf16": 1 / 2, "invariant": 2}
    for name, rows in first.items():
        assert list(rows) == [2, 5], name
        row = rows[5]
        assert row["bytes_sent"] == pytest.approx(MODEL_BYTES * models_sent.get(name, 1), rel=0.02), name
        assert row["data_wait_ms"] > 0 and row["exposed_comm_ms"] >= 0 and row["peak_memory_mb"] > 0, name
        assert row["step_time_ms"] > row["data_wait_ms"] + row["exposed_comm_ms"], name


class Gan(Tiny):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (self.first, self.last)]


def test_steps_are_those_of_the_loggers():
    def run():
        saver = RankZeroCheckpoint(dirpath="saved", filename="{step}", every_n_train_steps=3, save_top_k=-1)
        every_two = {"stats": {"every_n_steps": 2}}
        return [
            logged(max_steps=5, accumulate_grad_batches=3, **every_two),
            logged(module=Gan(), max_epochs=2, limit_train_batches=2, **every_two),
            logged(max_steps=3, more=[saver], **every_two),
            logged(max_steps=6, ckpt_path="saved/step=3.ckpt", **every_two),
            logged(max_epochs=1, limit_train_batches=0),
            logged({"grad_sync": "torch_ddp"}, max_steps=2, accumulate_grad_batches=3),
            logged({"grad_sync": "torch_ddp", "ddp_comm_hook": allreduce_hook}, max_steps=2),
        ]

    accumulated, gan, stopped, resumed, nothing, wrapped, hooked = run_ranks(run, 2)[0]
    assert [list(rows) for rows in (accumulated, gan, stopped, resumed, nothing)] == [
        [1, 3, 4],
        [1, 3],
        [1, 2],
        [3, 5],
        [],
    ]
    for row in (accumulated[3], accumulated[4], resumed[3], wrapped[1]):
        assert row["bytes_sent"] == pytest.approx(MODEL_BYTES, rel=0.02)
    assert "bytes_sent" not in hooked[1]  # a hook sends what it likes


def dawdle(*_):
    if os.environ["RANK"] == "1":
        time.sleep(DELAY_MS / 1000)


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 240

    def __getitems__(self, indices):
        dawdle()
        return [torch.ones(64) for _ in indices]


@pytest.mark.parametrize(
    ("mode", "cause"), [("reduce_scatter", "loading data"), ("local_sgd", "computing"), ("torch_ddp", "computing")]
)
def test_a_straggler_is_named_and_its_time_is_in_the_right_column(mode, cause):
    def run():
        logged(MODES[mode], Tiny(dawdle) if cause == "computing" else Tiny(dataset=SlowData()), max_steps=9)

    output, silent = succeeded(run, 2)
    assert re.findall(r"Rank (\d) on \S+ is a straggler: .* goes in ([a-z ]+):", output) == [("1", cause)]
    assert "Cost of a step, as the mean of 9" in output and "Cost" not in silent
    rows = re.findall(r"^  \d +\S+ +([\d.]+) +([\d.]+) +([\d.]+) +[\d.]+ +[\d.]+ *(\w*)$", output, re.M)
    (_, _, fast_wait, fast_mark), (slow_step, slow_data, slow_wait, slow_mark) = rows
    assert (fast_mark, slow_mark) == ("", "straggler")
    assert float(slow_step) >= DELAY_MS and float(fast_wait) > float(slow_wait) + DELAY_MS / 2
    assert (float(slow_data) >= DELAY_MS) == (cause == "loading data")


class FetchesItself(Tiny):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


def test_each_kind_of_time_is_booked_as_what_it_is():
    def kinds(strategy=None, module=None, first=()):
        trainer = make_trainer(strategy, max_steps=2, callbacks=[*first, CommStats(timeline=True)])
        trainer.fit(module or Tiny())
        events = json.loads(Path("timeline.json").read_text())["traceEvents"] if trainer.is_global_zero else []
        return [event for event in events if event["pid"] == 2]

    def run():
        StepTimer.now = lambda self: clock[0]  # only what this test does takes time

        def spend(*_):
            clock[0] += 1

        SlowData.__getitems__ = lambda self, indices: spend() or [torch.ones(64) for _ in indices]
        with_buffers = Tiny()
        with_buffers.drop = torch.nn.BatchNorm1d(64)
        broadcast = dist._broadcast_coalesced
        dist._broadcast_coalesced = lambda *args: spend() or broadcast(*args)
        return [
            kinds(first=[LambdaCallback(on_train_batch_start=spend)]),
            kinds(module=FetchesItself(dataset=SlowData())),
            kinds(MODES["torch_ddp"], with_buffers),
        ]

    clock = [0.0]
    seconds = [
        [sum(event["dur"] for event in events if event.get("cat") == kind) / 1e6 for kind in ("batch", "data", "wait")]
        for events in run_ranks(run, 2)[0]
    ]
    assert seconds == [[2, 0, 0], [2, 2, 0], [2, 0, 2]]


def test_the_events_that_are_timed_come_in_order_and_know_the_loggers_step():
    seen = []

    class Model(BoringModel):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            seen.append("data" if self.training else "validation")
            return batch

        def on_train_batch_end(self, *_):
            seen.append("end")

    def run():
        limits = {"max_epochs": 1, "limit_train_batches": 3, "limit_val_batches": 1, "num_sanity_val_steps": 0}
        trainer = Trainer(accelerator="cpu", accumulate_grad_batches=2, barebones=True, **limits)
        events, order = LoopEvents(trainer, Patches()), Order.CALLBACKS
        for name in ("batch", "fetch_start", "fetch_end", "logging_batch_start", "batch_end"):
            getattr(events, name).before(order, lambda name=name: trainer.training and seen.append(name))
        events.batch.after(order, lambda: seen.append((names.is_accumulating(trainer), names.logger_step(trainer))))
        trainer.fit(Model())
        return seen

    batch = ("batch", "fetch_start", "fetch_end", "data", "logging_batch_start", "end")
    batches = [event for step in ((True, 0), (False, 0), (False, 1)) for event in (*batch, step, "batch_end")]
    assert run_ranks(run, 1) == [[*batches, "validation"]]


def test_validation_is_not_part_of_a_step():
    def run():
        module = Tiny()
        module.val_dataloader = module.test_dataloader
        module.validation_step = lambda *_: module.trainer.strategy.barrier("in validation")
        logged(module=module, stats={"timeline": True}, max_steps=3, val_check_interval=1)

    run_ranks(run, 2)
    assert "step 2" in (text := Path("timeline.json").read_text()) and "validation" not in text


def test_a_run_resumed_after_validation_counts_its_own_steps():
    def fit(**options):
        module = Tiny()
        module.val_dataloader, module.validation_step = module.test_dataloader, lambda *_: None
        return logged(module=module, stats={"every_n_steps": 1}, val_check_interval=2, **options)

    def run():
        fit(max_steps=2, more=[RankZeroCheckpoint(dirpath="saved", filename="{step}", save_on_train_epoch_end=False)])
        fit(max_steps=5, ckpt_path="saved/step=2.ckpt")

    assert re.findall(r"as the mean of (\d+)", succeeded(run, 2)[0]) == ["2", "3"]


def judged(extra_s, step_s=0.1, interval=10):
    """The step at which each rank is named, where ``extra_s[rank, step]`` is work beyond the usual."""
    stragglers, found = Stragglers(0.2), {}
    slowest = extra_s.max(0)
    seconds = np.stack(np.broadcast_arrays(step_s + slowest, 0.0, slowest - extra_s), axis=-1)
    for start in range(0, extra_s.shape[1], interval):
        stragglers.observe([Costs(rank[start : start + interval], 0, 0) for rank in seconds])
        for rank in stragglers.find(WINDOW):
            assert rank not in found
            found[rank] = start + interval
    return found


def test_only_a_persistent_and_large_delay_names_a_rank():
    extra = np.zeros((1024, 200))
    extra[7] = 0.03
    assert judged(extra) == {7: 60}
    assert judged(extra, interval=100) == {7: 100}
    assert judged(extra / 2) == {}  # 15% of the step
    assert judged(extra / 10, step_s=0.001) == {}  # three times the step, but only 3 ms
    extra = np.zeros((4, 200))
    extra[0, ::50] = 5  # a checkpoint
    extra[1, 100:115] = 1  # a hiccup
    assert judged(extra) == {}
    extra = np.zeros((4, 200))
    extra[2, 100::4] = 0.2  # one of four loader workers has become slow
    assert judged(extra) == {2: 150}


def test_the_timeline_holds_all_ranks_in_nested_spans():
    def run():
        logged(MODES["reduce_scatter"], stats={"timeline": True, "timeline_steps": 3, "every_n_steps": 2}, max_steps=5)

    run_ranks(run, 3)
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    tracks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [name.split(" (")[0] for name in tracks.values()] == ["rank 0", "rank 1", "rank 2"]
    for pid in tracks:
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == pid]
        steps = [span for span in spans if span["cat"] == "batch"]
        assert [span["name"] for span in steps if span["name"] != "between batches"] == ["step 0", "step 1", "step 2"]
        assert {span["cat"] for span in spans} == {"batch", "data", "wait"}
        for span in spans:
            assert any(step["ts"] <= span["ts"] <= step["ts"] + step["dur"] - span["dur"] for step in steps)


def test_on_cuda_spans_are_events_and_the_host_waits_only_to_collect(monkeypatch):
    clock_ms, waits = iter([0, 10, 35]), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.ms = next(clock_ms)

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, end):
            assert self in waits and end in waits
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    timer = StepTimer(torch.device("cuda", 1))
    timer.add(WAIT, "bucket", timer.now())
    assert not waits
    assert timer.collect() == [(0, WAIT, "bucket", 0.010, 0.025)]


@pytest.mark.parametrize("options", [{"every_n_steps": 0}, {"straggler_threshold": -1}, {"timeline": "a.json"}])
def test_bad_arguments(options):
    with pytest.raises(ConfigError, match=rf"CommStats\({next(iter(options))}=.*expected"):
        CommStats(**options)


def test_another_strategy_is_refused():
    def run():
        with pytest.raises(ConfigError, match="CommStats cannot see the communication of DDPStrategy"):
            logged(DDPStrategy(), max_steps=1)

    run_ranks(run, 1)


def test_default_callbacks_are_one_of_each_and_change_no_bit():
    assert sorted(type(each).__name__ for each in default_callbacks()) == sorted(
        set(callbacks.__all__) - {"default_callbacks", "ShardedEMA"}  # an average changes the final weights
    )

    def run():
        results = []
        for chosen in ([], default_callbacks()):
            module = Tiny(lambda module: None, dropout=0.5)
            module.on_train_batch_end = lambda *_, module=module: module.seen.append(held(module))
            make_trainer({"grad_sync": "reduce_scatter", "seed": 1}, max_steps=3, callbacks=chosen).fit(module)
            results.append((module.first.weight.tolist(), module.seen))
        return results

    def held(module):
        """Whole gradients would be on the parameters, in place of placeholders."""
        return sum(param.grad.numel() for param in module.parameters() if type(param.grad) is torch.Tensor)

    without, with_all = run_ranks(run, 2)[0]
    assert without == with_all and not any(with_all[1])
    assert Path("rank1.log").exists() and list(Path("checkpoints").glob("*.ckpt"))
