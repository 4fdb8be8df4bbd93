"""Values that one rank logs are published on a rank that has logged nothing."""

from torchmetrics import SumMetric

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
