"""Values that one rank logs are published on a rank that has logged nothing."""

import torch
from torchmetrics import SumMetric

from lightning_coll.strategy.lightning_names import Result
from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, floats, numbers


def log_on_rank_1(module, batch, batch_idx):
    module.total.update(batch)
    if module.global_rank == 1:
        module.log("total", module.total)
        module.log("mean", batch.float().mean(), sync_dist=True, on_step=True)
        module.log("quiet", 1.0, sync_dist=True, on_step=True, on_epoch=False, logger=False)


def validate():
    trainer = make_trainer(logger=(logger := Recorder()), use_distributed_sampler=False)
    (results,) = trainer.validate(Scripted(log_on_rank_1, total=SumMetric()), numbers(3, 2), verbose=False)
    return results, logger.column("mean_step"), logger.column("quiet"), floats(trainer.logged_metrics)["mean_step"]


def test_steps_totals_and_objects_reach_a_rank_that_logged_nothing():
    assert run_ranks(validate, 2) == [({"mean_epoch": 1, "total": 6}, [0.5, 2], [], 2)] * 2


def log_in_a_repeat(module, batch, batch_idx):
    module.log("each", 1.0, sync_dist=True, on_step=True, on_epoch=False)
    if (module.global_rank, batch_idx) == (1, 1):
        module.log("late", 2.0, sync_dist=True, on_step=True, on_epoch=False)


def logged_metrics():
    trainer = make_trainer()
    trainer.validate(Scripted(log_in_a_repeat), numbers(3, 1), verbose=False)
    return floats(trainer.logged_metrics)


def test_writing_the_steps_takes_in_no_unreduced_value():
    assert run_ranks(logged_metrics, 2) == [{"each": 1}] * 2


def moves():
    moved, stock = [], Result.to

    def log(module, batch, batch_idx):
        module.log("x", batch.float().mean(), sync_dist=True)
        module.log("moves", float(len(moved)), reduce_fx="max")

    def log_elsewhere(module, batch, batch_idx):
        results = module.trainer.validate_loop._results
        results.log("validation_step", "y", torch.ones((), device="meta" if batch_idx else "cpu"), batch_size=1)
        devices.append(results["validation_step.y"].cumulated_batch_size.device.type)
        if batch_idx:
            results.clear()

    Result.to, devices = lambda logged, *args, **kwargs: moved.append(logged) or stock(logged, *args, **kwargs), []
    (results,) = make_trainer().validate(Scripted(log), numbers(10, 1), verbose=False)
    make_trainer().validate(Scripted(log_elsewhere), numbers(2, 1), verbose=False)
    return results, devices


def test_a_keys_state_is_moved_only_when_its_device_changes():
    assert run_ranks(moves, 1) == [({"x": 4.5, "moves": 2}, ["cpu", "meta"])]
