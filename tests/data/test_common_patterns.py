"""Loaders, samplers and hooks that projects bring along from ``ddp``."""

import itertools

import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from lightning_coll.callbacks import RankZeroCheckpoint
from tests.data.kit import (
    Model,
    Samples,
    SaveAt,
    assert_same,
    check_resumes,
    fit,
    outcome,
    rank,
    shuffled,
)
from tests.harness import run_ranks


def numbers(model, epoch=0):
    return [number for when, batch in model.trace if when == epoch for number in batch]


class Looping(BatchSampler):
    """Never ends, and counts on Lightning to stop at its length."""

    def __iter__(self):
        for count, batch in enumerate(itertools.cycle(super().__iter__())):
            assert count < 10_000, "read without end"
            yield batch


class Vast(int):
    """A number of samples that torch's sampler fails on, where it would fill the memory."""

    def __floordiv__(self, other):
        raise AssertionError("drawn as a whole")


def test_samplers_that_all_but_never_end():
    def run():
        looping = Model(lambda: DataLoader(Samples(8), batch_sampler=Looping(SequentialSampler(range(8)), 2, False)))
        fit(looping, max_epochs=1)
        results = [numbers(looping)]
        for replacement in (True, False):
            loader = DataLoader(Samples(6), 2, sampler=RandomSampler(range(6), replacement, Vast(10**10)))
            model = check_resumes("run", lambda loader=loader: Model(lambda: loader), pick=slice(1, 2), max_steps=6)
            results.append(numbers(model))
        return results

    (looped0, drawn0, passes0), (looped1, drawn1, passes1) = run_ranks(run, 2)
    assert (looped0, looped1) == ([0, 1, 4, 5], [2, 3, 6, 7])
    assert drawn0 != drawn1 and set(drawn0 + drawn1) == set(range(6))
    assert sorted(passes0 + passes1) == sorted([*range(6)] * 4) and passes0[:6] != passes0[6:]


class OwnBatching(DataLoader):
    def __iter__(self):
        indices = iter(self.sampler)
        while batch := list(itertools.islice(indices, self.batch_size)):
            yield self.collate_fn([self.dataset[index] for index in batch])


def test_the_loaders_sampler_is_this_ranks():
    class Reading(Model):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.sampler.set_epoch(self.current_epoch)

        def on_train_epoch_end(self):
            sampler = self.trainer.train_dataloader.sampler
            self.announced = len(sampler), list(sampler)

    def run():
        model = Reading(lambda: shuffled(11))
        fit(model)
        assert model.announced == (6, numbers(model, 1))
        model = check_resumes("run", lambda: Model(lambda: OwnBatching(Samples(8), 2)), pick=slice(1), max_epochs=1)
        return numbers(model)

    assert run_ranks(run, 2) == [[0, 1, 4, 5], [2, 3, 6, 7]]


class Resumable(DataLoader):
    """Skips by itself what it gave before."""

    given = skip = 0

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        for batch in itertools.islice(super().__iter__(), self.given, None):
            self.given += 1
            yield batch

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


def test_data_that_finds_its_own_place():
    def run():
        fixed = [(number, torch.arange(3.0) * number) for number in range(6)]
        model = check_resumes("run", lambda: Model(lambda: Resumable(fixed)), pick=slice(0, 3, 2))
        return numbers(model)

    assert run_ranks(run, 2) == [[0, 2, 4], [1, 3, 5]]


def test_a_reloaded_loader_is_made_for_the_epoch_in_which_it_was_first_made():
    class Growing(Model):
        def train_dataloader(self):
            return shuffled(4 + 2 * self.current_epoch)

    def run():
        check_resumes("run", Growing, max_epochs=4, reload_dataloaders_every_n_epochs=2, pick=slice(2, None, 6))

    run_ranks(run, 1)


def test_stochastic_weight_averaging_goes_on():
    def make_model():
        return Model(lambda: shuffled(4), schedule=False)

    def callbacks():
        return [StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3)]

    def run():
        whole, saver = make_model(), SaveAt("run", "on_train_batch_end", "on_train_epoch_end")
        expected = outcome(fit(whole, callbacks=[*callbacks(), saver], max_epochs=4))
        for number, path in list(enumerate(saver.saved))[2:13]:
            got = outcome(fit(make_model(), path, callbacks=callbacks(), max_epochs=4))
            assert got["buffers"] == expected["buffers"], path  # measured on the averaged weights
            if number < 10:  # Lightning then steps once more with the last gradients, which no checkpoint holds
                assert got["parameters"] == expected["parameters"], path

    run_ranks(run, 1)


class WithTeacher(Model):
    """Keeps a moving average of its weights, as self-distillation and diffusion models do."""

    def __init__(self):
        super().__init__(lambda: shuffled(12))
        self.teacher = torch.nn.Parameter(torch.zeros(8, 3), requires_grad=False)

    def on_train_batch_end(self, *_):
        self.teacher.data.lerp_(self.net[0].weight.data, 0.5)
        self.log("rank", float(rank()), sync_dist=True)


def test_a_step_checkpoint_holds_what_the_module_does_at_the_batchs_end():
    def run():
        for kind in (ModelCheckpoint, RankZeroCheckpoint):
            saver = kind(kind.__name__, "{step}-{rank}", every_n_train_steps=1, save_top_k=-1)
            expected = outcome(fit(WithTeacher(), callbacks=[saver], max_epochs=1))
            path = f"{kind.__name__}/step=1-rank=0.5.ckpt"
            assert_same(outcome(fit(WithTeacher(), path, max_epochs=1)), expected, path)

    run_ranks(run, 2)
