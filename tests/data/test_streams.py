"""Random numbers depend on the seed and on the place in the run, and on nothing else."""

import os
import random
import re
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import torch

from lightning_coll.engines.data.streams import generators_kept, seed_all
from tests.data.kit import Model, SaveAt, fit, logged, rank, sample, shuffled, with_text
from tests.harness import make_trainer, run_ranks


def draw():
    return torch.rand(1).item(), np.random.rand(), random.random()


class Drawing(Model):
    """Records, by epoch and micro-batch, the loaded values and what the hooks draw."""

    def __init__(self, loader=lambda: shuffled(12)):
        super().__init__(loader)
        self.draws, self.updates = {}, []

    def on_before_batch_transfer(self, batch, _):
        self.early = draw()
        return batch

    def training_step(self, batch):
        self.draws[self.current_epoch, self.trainer.strategy.micro_batch_index] = batch[1].tolist(), self.early, draw()
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        self.updates.append(draw())


def test_draws_are_the_same_on_any_number_of_ranks_and_workers():
    def run(workers):
        model = Drawing(lambda: shuffled(12, num_workers=workers, persistent_workers=workers == 2))
        fit(model, strategy={"micro_batches_per_step": 3})
        return model.draws, model.updates

    ((draws, updates),) = run_ranks(run, 1, 2)
    three = run_ranks(run, 3, 0)
    assert draws == three[0][0] | three[1][0] | three[2][0]
    assert all(updates == own for _, own in three)
    numbers = [number for _, early, step in draws.values() for number in (*early, *step)] + list(np.ravel(updates))
    assert len(set(numbers)) == len(numbers) == 12 * 6 + 4 * 3
    for (epoch, index), (loaded, _, step) in draws.items():
        order = torch.randperm(12, generator=torch.Generator().manual_seed(7 + epoch)).tolist()
        seed_all(7, "load", epoch, index)
        assert loaded == [sample(number)[1].tolist() for number in order[2 * index : 2 * index + 2]]
        seed_all(7, "step", epoch, index)
        assert step == draw()


def test_where_the_seed_comes_from():
    def trace(**options):
        model = Model()
        with logged() as lines:
            make_trainer(options, max_steps=3).fit(model)
        return model.trace, lines

    def run():
        torch.seed()
        drawn, lines = trace()
        said = [int(re.search(r"seed=(\d+)", line)[1]) for line in with_text(lines, "was drawn")]
        (seed,) = said
        assert trace(seed=seed)[0] == drawn != trace()[0]
        five = trace(seed=5)[0]
        torch.manual_seed(5 + rank())
        assert trace()[0] == five
        pl.seed_everything(5)
        assert trace()[0] == five != trace(seed=6)[0]
        del os.environ["PL_GLOBAL_SEED"]
        return seed, [number for _, batch in drawn for number in batch]

    (seed0, first), (seed1, second) = run_ranks(run, 2)
    assert seed0 == seed1 and len(set(first + second)) == 12


def test_a_resumed_run_keeps_its_seed_unless_the_option_says_otherwise():
    def run():
        model, saver = Model(), SaveAt("run")
        fit(model, max_epochs=1, callbacks=[saver])
        path = next(iter(saver.saved))
        pl.seed_everything(1)
        kept, changed = Model(), Model()
        fit(kept, path, max_epochs=1)
        with logged() as lines:
            fit(changed, path, {"seed": 8}, max_epochs=1)
        assert kept.trace == model.trace[1:] != changed.trace
        assert len(with_text(lines, "made with seed 7")) == 1

    run_ranks(run, 1)


def test_ranks_go_on_with_their_own_draws_after_a_manual_step():
    class TwoSteps(Model):
        def training_step(self, batch):
            for _ in range(2):
                self.trace.append(draw())
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

    def run():
        model = TwoSteps(schedule=False)
        model.automatic_optimization = False
        fit(model, max_epochs=1, limit_train_batches=2)
        return model.trace

    first, second = run_ranks(run, 2)
    assert len(set(first + second)) == 8


def test_an_npu_is_seeded_and_restored_as_the_host_is(monkeypatch):
    generator = torch.Generator()
    npu = SimpleNamespace(
        is_initialized=lambda: True,
        manual_seed=generator.manual_seed,
        get_rng_state=generator.get_state,
        set_rng_state=generator.set_state,
    )
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    before = generator.get_state()
    with generators_kept():
        seed_all(1, "batch", 0, 5)
        assert torch.equal(torch.rand(4, generator=generator), torch.rand(4))
    assert torch.equal(generator.get_state(), before)


def test_a_warning_names_the_recurrent_layers_that_seeding_slows():
    def run(on_cudnn):
        model = Model(lambda: shuffled(4))
        model.slow, model.plain = torch.nn.LSTM(1, 1, 2, dropout=0.1), torch.nn.GRU(1, 1, 2)
        torch.backends.cudnn.is_acceptable = lambda _: on_cudnn
        with logged() as lines:
            fit(model)
        return [line.split(" makes")[0] for line in with_text(lines, "cuDNN")]

    assert run_ranks(lambda: [run(False), run(True)], 2) == [[[], ["The dropout inside slow"]], [[], []]]
