"""``micro_batches_per_step``, with and without invariance."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_coll.errors import ConfigError
from tests.data.kit import Model, Samples, SaveAt, Stream, Validated, fit, logged, outcome, shuffled, with_text, world
from tests.harness import run_ranks

INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 4}


def interleaved(traces):
    return [batch for batches in zip(*traces, strict=True) for batch in batches]


def test_the_global_batch_is_the_same_on_each_world_size():
    def run():
        model = Validated(lambda: DataLoader(Samples(10)))
        trainer = fit(model, strategy={"micro_batches_per_step": 4}, max_epochs=1)
        return model.trace, trainer.accumulate_grad_batches, trainer.global_step, model.estimate

    for size in (1, 2):
        ranks = run_ranks(run, size)
        assert interleaved(trace for trace, *_ in ranks) == [(0, [number]) for number in range(10)]
        assert ranks[0][1:] == (4 // size, 3, 3)


class Timed(Validated):
    def on_validation_start(self):
        self.steps = [*getattr(self, "steps", []), self.global_step]


def test_under_invariance_epochs_and_the_trainers_counts_are_in_whole_steps():
    cases = [
        ({}, 5, [5]),
        ({"limit_train_batches": 12, "val_check_interval": 4}, 3, [1, 2, 3]),
        ({"limit_train_batches": 0.9, "val_check_interval": 0.6}, 4, [2, 4]),
        ({"fast_dev_run": 2}, 2, [2]),
    ]

    def run():
        results = []
        for options, steps, validated in cases:
            model = Timed(lambda: shuffled(47))
            with logged() as lines:
                trainer = fit(model, strategy=INVARIANT, max_epochs=1, **options)
            assert (trainer.global_step, model.estimate, model.steps) == (steps, steps, validated), options
            results.append((model.trace, lines))
        return results

    (one,), two = run_ranks(run, 1), run_ranks(run, 2)
    for (trace, _), (first, _), (second, _) in zip(one, *two, strict=True):
        assert trace == interleaved([first, second])
    lines = two[0][0][1]
    assert len(with_text(lines, "drops 7 of 47 samples")) == len(with_text(lines, "ReduceLROnPlateau acts on")) == 1


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
def test_a_resized_invariant_run_is_the_same_run(grad_sync):
    def run(path):
        model = Model(lambda: {"long": shuffled(27), "short": shuffled(7)})
        options = {"strategy": {**INVARIANT, "grad_sync": grad_sync}, "callbacks": [SaveAt(f"{world()}")]}
        result = outcome(fit(model, path, **options))
        *_, last_batch, _ = counters = result.pop("counters")
        assert (last_batch + 1) * world() == 24
        return result, counters[:2]

    expected = run_ranks(run, 4, None)[0]
    assert run_ranks(run, 1, "4-on_train_batch_end-0.ckpt")[0] == expected
    assert run_ranks(run, 2, "1-on_train_batch_end-13.ckpt")[0] == expected  # in the second epoch, within a window


class EveryOther(Model):
    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        schedulers[0]["frequency"] = 2
        return optimizers, schedulers


def test_what_cannot_hold_is_refused_with_a_way_out():
    def run():
        manual = Model()
        manual.automatic_optimization = False
        sharded = DataLoader(Samples(16), sampler=DistributedSampler(range(16), 2, 0))
        plain = {"micro_batches_per_step": 4}
        cases = [
            (Model(), {"micro_batches_per_step": 1}, {}, "too few for 2 ranks.*at most 1"),
            (Model(), plain, {"accumulate_grad_batches": 3}, "accumulation of 2.*Remove"),
            (Model(), plain, {"callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 2})]}, "Remove one"),
            (manual, plain, {}, "manual optimization"),
            (Model(lambda: DataLoader(Stream(8))), INVARIANT, {}, r"iterable training data \(Stream\).*map-style"),
            (Model(lambda: [torch.ones(1)] * 8), INVARIANT, {}, "iterable training data"),
            (Model(lambda: sharded), INVARIANT, {}, "shards the data itself"),
            (Model(lambda: shuffled(in_order=False)), INVARIANT, {}, "in_order"),
            (Model(lambda: shuffled(7)), INVARIANT, {}, "the epoch has none"),
            (Model(), INVARIANT, {"limit_train_batches": 6}, "Use 8, or 24 for 6 optimizer steps"),
            (Model(), INVARIANT, {"val_check_interval": 2}, "val_check_interval=2"),
            (Model(), INVARIANT, {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1)]}, "WeightAveraging"),
            (EveryOther(), INVARIANT, {}, "frequency=2"),
        ]
        for model, strategy, options, message in cases:
            with pytest.raises(ConfigError, match=message):
                fit(model, strategy=strategy, **options)
            assert not model.trace

    run_ranks(run, 2)
