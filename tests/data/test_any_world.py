"""``micro_batches_per_step`` on world sizes that do not divide it."""

import itertools
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

from lightning_coll.errors import ConfigError
from tests.data.kit import Model, SaveAt, Stream, Validated, fit, logged, rank, shuffled, sweep, with_text, world
from tests.harness import run_ranks

M = 5
PLAIN = {"micro_batches_per_step": M}
INVARIANT = PLAIN | {"deterministic": "invariant"}


def digest(path=None, grad_sync="all_reduce", loader=lambda: shuffled(33), strategy=None, **options):
    strategy = INVARIANT | {"grad_sync": grad_sync} | (strategy or {})
    return fit(Model(loader), path, strategy, gradient_clip_val=0.5, **options).strategy.state_digest()


def test_every_world_size_has_the_same_bits_and_resumes_every_other(backend):
    def run(*files):
        whole = digest(callbacks=[SaveAt(f"{world()}")])
        return {whole, *(digest(f"{w}-on_train_batch_end-{n}.ckpt", "reduce_scatter") for w, n in files)}

    (expected,) = run_ranks(run, 1, backend=backend)
    # After a step, within one, at the first epoch's end, and in the second epoch.
    assert run_ranks(run, 3, (1, 4), (3, 2), (1, 14), backend=backend) == [expected] * 3
    assert run_ranks(lambda: {digest("3-on_train_batch_end-7.ckpt")}, 2, backend=backend) == [expected] * 2


@pytest.mark.slow
def test_several_loaders_workers_and_shared_streams_keep_their_bits():
    def both(mode):
        return CombinedLoader({"long": shuffled(33), "short": shuffled(13 if mode == "max_size" else 23)}, mode)

    def run():
        modes = [digest(loader=partial(both, mode)) for mode in ("min_size", "max_size", "max_size_cycle")]
        workers = digest(loader=lambda: shuffled(33, num_workers=1), max_epochs=1)
        return [*modes, workers, digest(strategy={"random_streams": "shared"})]

    assert run_ranks(run, 4)[3] == run_ranks(run, 1)[0]


class Counted(Validated):
    def __init__(self, loader):
        super().__init__(loader)
        self.validated, self.indices, self.samples = [], {}, SumMetric()

    def training_step(self, batch):
        numbers = batch[0].tolist()
        assert (
            self.indices.setdefault((self.current_epoch, self.trainer.strategy.micro_batch_index), numbers) == numbers
        )
        self.samples.update(len(numbers))
        self.log("sum", float(sum(numbers)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return self.loss(batch)

    def on_validation_start(self):
        self.validated.append(self.global_step)


def test_the_trainers_counts_logged_values_and_metrics_are_those_of_one_rank():
    cases = [
        ({"max_epochs": 1}, 4, [4]),
        ({"max_epochs": 1, "limit_train_batches": 10, "val_check_interval": 5}, 2, [1, 2]),
        ({"max_epochs": 1, "limit_train_batches": 0.8, "val_check_interval": 0.7}, 3, [2]),
        ({"val_check_interval": 15, "check_val_every_n_epoch": None}, 8, [3, 6]),
        ({"fast_dev_run": 2}, 2, [2]),
    ]

    def run():
        results = []
        for options, steps, validated in cases:
            model = Counted(lambda: shuffled(47))
            with logged() as lines:
                trainer = fit(model, strategy=INVARIANT, **options)
            assert (trainer.global_step, model.estimate, model.validated) == (steps, steps, validated), options
            (own,) = (getattr(model.samples, name) for name in model.samples._defaults)  # its name differs by release
            results.append((model.indices, trainer.callback_metrics["sum"].item(), own.item()))
        return results, with_text(lines, "idle")

    ((alone, no_lines),), ranks = run_ranks(run, 1), run_ranks(run, 3)
    for (indices, total, samples), *others in zip(alone, *(results for results, _ in ranks), strict=True):
        assert {index: numbers for other in others for index, numbers in other[0].items()} == indices
        assert [other[1] for other in others] == [total] * 3
        assert sum(other[2] for other in others) == samples
    line = "micro_batches_per_step=5 takes 2 rounds on 3 ranks. In the last, 1 of them is idle: 17% of all work."
    assert [no_lines, *(lines for _, lines in ranks)] == [[], [line], [], []]


class Stepping(Model):
    """What it does around an update belongs to the step, whichever ranks are idle."""

    def __init__(self):
        super().__init__(lambda: shuffled(33))
        self.updates = SumMetric(sync_on_compute=False)

    def on_before_optimizer_step(self, optimizer):
        self.updates.update(1)
        self.log("before", float(self.global_step))

    def on_train_batch_end(self, *_):
        self.log("after", float(self.global_step))


def test_an_idle_rank_still_logs_what_belongs_to_the_step():
    def run():
        model, written, logger = Stepping(), [], pl.loggers.CSVLogger(".")
        logger.log_metrics = lambda metrics, step: written.append((metrics["before"], metrics["after"]))
        fit(model, strategy=INVARIANT, max_epochs=1, logger=logger, log_every_n_steps=1)
        return written, model.updates.compute().item()

    ranks = run_ranks(run, 3)
    assert ranks[0][0] == [(0, 1), (1, 2), (2, 3)]
    assert [count for _, count in ranks] == [3] * 3


def rows(count):
    return torch.sin(torch.arange(count * 3.0, dtype=torch.float64)).view(count, 3)


class Smooth(pl.LightningModule):
    """Has no randomness. It spoils each batch, so that one which is trained twice shows."""

    def __init__(self, loader=None):
        super().__init__()
        self.weight, self.loader, self.trace = nn.Parameter(rows(3)), loader, []

    def train_dataloader(self):
        return self.loader()

    def training_step(self, batch):
        assert batch.isfinite().all()
        loss = (torch.tanh(batch.clone() @ self.weight) - 1).square().mean()
        batch.fill_(torch.nan)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


def plain_loop(*epochs, is_uneven=False):
    model = Smooth()
    optimizer = model.configure_optimizers()
    for batches in epochs:
        for start in range(0, len(batches), M):
            optimizer.zero_grad()
            for batch in (step := batches[start : start + M]):
                (model.training_step(batch.clone()) / (len(step) if is_uneven else M)).backward()
            optimizer.step()
    return model.weight.detach()


def own_batches(count):
    return (batch.clone() for batch in rows(2 * count).split(2)[rank() :: world()])


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return own_batches(self.count)


class OneBuffer(Unsized):
    def __len__(self):
        return self.count // world()

    def __iter__(self):
        return map(rows(2).copy_, own_batches(self.count))


def sampled(count):
    return DataLoader(rows(count), sampler=DistributedSampler(range(count), world(), rank(), shuffle=False))


DATA = {
    "dealt, with a short last batch": (lambda: DataLoader(rows(21), 2), rows(21).split(2)),
    "dealt, with drop_last": (lambda: DataLoader(rows(29), 2, drop_last=True), rows(28).split(2)),
    "fewer batches than ranks": (lambda: DataLoader(rows(4), 2), rows(4).split(2)),
    "sharded by its sampler": (partial(sampled, 12), rows(12).split(1)),
    "a stream": (partial(Unsized, 12), rows(24).split(2)),
    "a loader that reuses its memory": (partial(OneBuffer, 12), rows(24).split(2)),
    "an uneven stream": (partial(Unsized, 16), rows(32).split(2)),
    "uneven lists": (lambda: DataLoader(list(own_batches(11)), None, collate_fn=torch.clone), rows(22).split(2)),
}


def weight_after(loader, path=None, grad_sync="all_reduce", **options):
    model = Smooth(loader)
    fit(model, path, PLAIN | {"grad_sync": grad_sync}, precision="64-true", **options)
    return model.weight.detach()


@pytest.mark.parametrize(
    "grad_sync", sweep(["all_reduce", "reduce_scatter", "torch_ddp"], slow=["reduce_scatter", "torch_ddp"])
)
def test_without_invariance_the_maths_is_that_of_one_process_and_no_batch_is_lost(grad_sync):
    def run():
        for name, (loader, batches) in DATA.items():
            options = {"use_distributed_sampler": name != "uneven lists", "grad_sync": grad_sync}
            expected, saver = plain_loop(batches, batches, is_uneven="uneven" in name), SaveAt(name)
            close = partial(torch.testing.assert_close, expected=expected, rtol=0, atol=1e-12, msg=name)
            close(weight_after(loader, callbacks=[saver] * (grad_sync == "reduce_scatter"), **options))
            for path in list(saver.saved)[1:6:2]:
                close(weight_after(loader, path, **options))

    run_ranks(run, 3)


@pytest.mark.slow
def test_without_invariance_a_resized_run_has_the_same_maths():
    loader, batches = DATA["dealt, with a short last batch"]
    run_ranks(lambda: weight_after(loader, callbacks=[SaveAt("3")]), 3)
    for size, number in (2, 1), (4, 3), (1, 2), (2, 4):
        weight = run_ranks(weight_after, size, loader, f"3-on_train_batch_end-{number}.ckpt")[0]
        torch.testing.assert_close(weight, plain_loop(batches, batches), rtol=0, atol=1e-12)


def test_a_stream_that_goes_on_in_the_next_epoch_loses_nothing_at_the_limit():
    def run():
        seen, model = [], Smooth(lambda: (torch.full((1, 3), 1.0 + number) for number in itertools.count()))
        model.on_before_batch_transfer = lambda batch, _: seen.append(int(batch[0, 0])) or batch
        fit(model, strategy=PLAIN, precision="64-true", limit_train_batches=2, max_epochs=3)
        return sorted(set(seen))

    assert run_ranks(run, 3) == [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [1, 2, 3]]


def test_under_local_sgd_each_rank_trains_all_its_own_batches():
    def run():
        model = Model(lambda: DataLoader(Stream(2, 7, 3)))
        model.training_step = lambda batch: note(batch[0]) or model.net[0](batch[1]).sum()
        seen = []

        def note(number):
            seen.extend([int(number) % 100] * (not model.trainer.strategy.is_stand_in))

        fit(model, strategy=PLAIN | {"grad_sync": "local_sgd", "sync_every": 2}, max_epochs=1)
        return seen

    assert run_ranks(run, 3) == [[*range(count)] for count in (2, 7, 3)]


def test_a_dataloader_iter_is_refused():
    class Pulling(Model):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    def run():
        with pytest.raises(ConfigError, match=r"dataloader_iter.*world size that divides 5"):
            fit(Pulling(), strategy=PLAIN)

    run_ranks(run, 2)
