"""What we rely on in Lightning's evaluation loops, checked in one process with a stock strategy."""

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import RunningStage

from lightning_coll.engines.evaluation.lockstep import NO_BATCH
from lightning_coll.strategy.internals import evaluation_loops as lightning
from lightning_coll.strategy.patches import Patches
from tests.metrics.scripted import Scripted, numbers, plain_trainer


def test_each_evaluation_loader_is_offered_with_its_stage_and_announced_before_each_pass():
    trainer, patches, stages, passes = plain_trainer(max_epochs=2), Patches(), [], []
    replacement = numbers(1)
    lightning.replace_sharding(trainer, patches, lambda loader, stage: stages.append(stage) or replacement)
    lightning.before_each_pass(trainer, patches, lambda *found: passes.append(found))
    model = Scripted()
    trainer.fit(model, numbers(4), numbers(8))
    trainer.test(model, numbers(8), verbose=False)
    trainer.predict(model, numbers(8))
    assert stages == [RunningStage.VALIDATING, RunningStage.TESTING, RunningStage.PREDICTING]
    assert passes == [([replacement], False)] * 4
    assert model.seen == {0: [[0]] * 4}


class SitsOutTheSecondLoader:
    def __init__(self, fetcher):
        self.fetcher, self.done, self.teardown = fetcher, False, fetcher.teardown

    def __next__(self):
        batch, batch_idx, dataloader_idx = next(self.fetcher)
        return NO_BATCH if dataloader_idx == 1 else batch, batch_idx, dataloader_idx


class Counter(pl.Callback):
    batches = 0

    def on_validation_batch_start(self, *_, dataloader_idx=0):
        self.batches += 1


def test_a_round_without_a_batch_calls_no_hook_but_keeps_the_loaders_apart():
    counter, ends = Counter(), []
    trainer = plain_trainer(callbacks=[counter])
    lightning.run_in_rounds(trainer, Patches(), SitsOutTheSecondLoader, lambda: ends.append(counter.batches))
    model = Scripted(lambda module, batch, _: module.log("size", float(len(batch))))
    results = trainer.validate(model, [numbers(1), numbers(2), numbers(3)], verbose=False)
    assert results == [{"size/dataloader_idx_0": 1}, {}, {"size/dataloader_idx_2": 3}]
    assert ends == [1, 1, 2]
    assert trainer.validate_loop.batch_progress.total.completed == 3


def test_an_empty_loop_runs_only_if_another_rank_has_batches():
    for others, expected in ((False, ([], None)), (True, ([{}], []))):
        trainer = plain_trainer()
        lightning.never_skip_alone(trainer, Patches(), lambda own, others=others: own or others)
        model = Scripted()
        assert (trainer.test(model, numbers(0), verbose=False), trainer.predict(model, numbers(0))) == expected


def test_recording_batch_indices_can_be_undone():
    sampler = numbers(3, 2).batch_sampler
    recording = lightning.record_batch_indices(sampler)
    assert list(recording) == recording.seen_batch_indices == [[0, 1], [2]]
    assert lightning.unwrap_sampler(recording) is lightning.unwrap_sampler(sampler) is sampler
