"""Ranks with unequal numbers of batches. The oracle is a plain loop over the same batches, in the same steps."""

import itertools
import threading

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric

from lightning_coll.comm.groups import groups
from lightning_coll.errors import ConfigError
from tests.data.kit import logged, rank, sweep, with_text
from tests.harness import make_trainer, run_ranks


def numbers(counts, of=None):
    of = rank() if of is None else of
    return [100 * of + place + 1 for place in range(counts[of])]


def everyone(counts):
    return [number for of in range(len(counts)) for number in numbers(counts, of)]


class Unsized(IterableDataset):
    def __init__(self, counts):
        self.numbers = numbers(counts)

    def __iter__(self):
        return iter(self.numbers)


class Sized(Unsized):
    def __init__(self, counts, length=None):
        super().__init__(counts)
        self.length = len(self.numbers) if length is None else length

    def __len__(self):
        return self.length


class Refilling(Sized):
    """It gives the same tensor again and again."""

    def __iter__(self):
        batch = torch.zeros(1, dtype=torch.long)
        return map(batch.fill_, self.numbers)


LOADERS = {
    "unsized": lambda counts: DataLoader(Unsized(counts)),
    "sized": lambda counts: DataLoader(Sized(counts)),
    "overstated": lambda counts: DataLoader(Sized(counts, 20)),
    "mean length": lambda counts: DataLoader(Sized(counts, -(-sum(counts) // len(counts)))),
    "sharded": lambda counts: DataLoader(numbers(counts)),
    "mixed": lambda counts: DataLoader((Unsized if rank() else Sized)(counts)),
    "refilling": Refilling,
    "combined": lambda counts: CombinedLoader([DataLoader(Unsized(counts)), DataLoader(range(50))], "min_size"),
    "cycled": lambda counts: [DataLoader(numbers(counts)), DataLoader(range(min(counts[rank()], 1)))],
}


def number_of(batch):
    return int(batch[0])


class Net(pl.LightningModule):
    """``trace`` has the step and number of each batch that counts, and ``stand_ins`` the others' numbers."""

    decay = 0.5

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 3, dtype=torch.float64))
        self.trace, self.stand_ins, self.validated = [], [], []

    def loss(self, number):
        inputs = torch.sin(torch.arange(1.0, 4, dtype=torch.float64) * number)
        return (inputs @ self.weight - number % 5).square()

    def training_step(self, batch):
        number = number_of(batch)
        if self.trainer.strategy.is_stand_in:
            self.stand_ins.append(number)
        else:
            self.trace.append((self.global_step, number))
        self.all_gather(torch.tensor(number))
        return {"loss": self.loss(number), "tokens": tokens(number)}

    def val_dataloader(self):
        return DataLoader(range(6), batch_size=2)

    def validation_step(self, batch):
        self.validated.append(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch)["loss"])
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


def tokens(number):
    return number % 3 + 1


def train(model, loader, strategy=None, **options):
    trainer = make_trainer(strategy, **{"max_epochs": 2, "use_distributed_sampler": False, **options})
    trainer.fit(model, loader)
    return {"trace": model.trace, "stand_ins": model.stand_ins, "validated": model.validated} | {
        "weight": model.weight.detach().cpu()
    }


def steps_of(ranks):
    trace = sorted(entry for one in ranks for entry in one["trace"])
    return [[number for _, number in step] for _, step in itertools.groupby(trace, lambda entry: entry[0])]


def check(ranks, expected, size, label, clip=None, weigh=lambda _: 1, divisor=None, skip=lambda _: False):
    """Each of two epochs has all ``expected`` batches once, in steps of ``size``, and each step is their mean."""
    steps, per_epoch = steps_of(ranks), -(-len(expected) // size)
    assert len(steps) == 2 * per_epoch, label
    model = Net()
    (optimizer,), (scheduler,) = model.configure_optimizers()
    for epoch in (steps[:per_epoch], steps[per_epoch:]):
        assert sorted(itertools.chain(*epoch)) == expected, label
        assert all(len(step) == size for step in epoch[:-1]), label
        for step in epoch:
            optimizer.zero_grad()
            losses = [model.loss(number) * weigh(number) for number in step if not skip(number)]
            (sum(losses) / (divisor or sum(map(weigh, step)))).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        scheduler.step()
    for one in ranks:
        torch.testing.assert_close(one["weight"], model.weight.detach(), rtol=1e-12, atol=1e-12, msg=str(label))
        assert one["validated"] == [per_epoch] * 3 + [2 * per_epoch] * 3, label


SHAPES = [(0, 7, 1), (2, 3, 3), (5, 1, 3)]


@pytest.mark.parametrize("kind", sweep(LOADERS, set(LOADERS) - {"unsized", "sharded", "overstated"}))
def test_every_batch_reaches_the_gradient_once(kind):
    cases = [(SHAPES[0], 1), (SHAPES[1], 2), (SHAPES[2], 2)]

    def run():
        return [train(Net(), LOADERS[kind](counts), accumulate_grad_batches=window) for counts, window in cases]

    for (counts, window), ranks in zip(cases, zip(*run_ranks(run, 3), strict=True), strict=True):
        check(ranks, everyone(counts), 3 * window, (counts, window))


FEATURES = {
    "sharded, clipped": (Net, {"grad_sync": "reduce_scatter"}, {"gradient_clip_val": 1.0}, 6),
    "torch_ddp": (Net, {"grad_sync": "torch_ddp"}, {}, 6),
    "tokens": (Net, {"loss_weight_key": "tokens"}, {}, 6),
    "manual": (Manual, {}, {"accumulate_grad_batches": 1}, 3),
    "manual torch_ddp": (Manual, {"grad_sync": "torch_ddp"}, {"accumulate_grad_batches": 1}, 3),
    "steps of 6": (Net, {"micro_batches_per_step": 6}, {}, 6),
    "steps of 4": (Net, {"micro_batches_per_step": 4}, {}, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unsized", "overstated", "sharded"])
def test_it_works_with_the_other_features(kind):
    counts = (1, 8, 2) if kind == "unsized" else (1, 6, 2) if kind == "overstated" else (0, 6, 4)

    def run():
        return [
            train(module(), LOADERS[kind](counts), strategy, **{"accumulate_grad_batches": 2, **options})
            for module, strategy, options, _ in FEATURES.values()
        ]

    for (name, (_, _, options, size)), ranks in zip(
        FEATURES.items(), zip(*run_ranks(run, 3), strict=True), strict=True
    ):
        weigh = tokens if name == "tokens" else lambda _: 1
        check(ranks, everyone(counts), size, name, options.get("gradient_clip_val"), weigh)


def test_limits_count_rounds_or_a_share_of_each_rank_s_batches(backend):
    def run():
        one_shot = (torch.tensor([number]) for number in numbers((7, 1, 4)))
        return [
            train(Net(), LOADERS["sharded"]((8, 1, 2)), limit_train_batches=3),
            train(Net(), LOADERS["sharded"]((8, 2, 4)), limit_train_batches=0.5),
            train(Net(), one_shot, limit_train_batches=2),
        ]

    counted, share, one_shot = zip(*run_ranks(run, 3, backend=backend), strict=True)
    check(counted, everyone((6, 1, 2)), 3, "a count")
    check(share, everyone((4, 1, 2)), 3, "a share")
    assert sorted(itertools.chain(*steps_of(one_shot))) == everyone((7, 1, 4))  # none is lost between the epochs


def test_even_data_keeps_its_bits_and_its_messages():
    def run():
        results = []
        for kind, option in itertools.product(["unsized", "sharded"], ["use_all", "stop"]):
            frames = []
            counter = pl.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, frames=frames: frames.append(groups.world.control.frames)
            )
            strategy = {"uneven_data": option}
            result = train(Net(), LOADERS[kind]((3, 3)), strategy, accumulate_grad_batches=2, callbacks=[counter])
            results.append((result["weight"].tolist(), [count - frames[0] for count in frames]))
        return results

    for results in run_ranks(run, 2):
        assert results[0] == results[1] and results[2] == results[3]


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.total, self.in_hook, self.steps, self.epochs = SumMetric(), SumMetric(), [], []
        self.register_buffer("seen", torch.zeros(()))

    def on_train_batch_start(self, batch, batch_idx):
        self.log("begun", 1.0, reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)

    def training_step(self, batch):
        self.total(batch.sum())
        self.seen += batch.sum()
        self.log("number", float(batch), on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
        self.log("total", self.total, on_step=False, on_epoch=True)
        return super().training_step(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.in_hook.update(batch.sum())
        self.steps.append(float(self.trainer.callback_metrics["number_step"]))

    def on_train_epoch_end(self):
        logged = [float(self.trainer.callback_metrics[name]) for name in ("number_epoch", "begun", "total")]
        self.epochs.append([*logged, float(self.in_hook.compute())])


@pytest.mark.parametrize(
    "strategy", [{"broadcast_buffers": False}, {"grad_sync": "local_sgd", "broadcast_buffers": False}]
)
def test_a_stand_in_counts_in_no_logged_value_metric_or_buffer(strategy):
    counts = (0, 3, 1)

    def run():
        model = Counting()
        seen = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: vars(model).update(own=float(model.seen)))
        result = train(model, LOADERS["unsized"](counts), strategy, max_epochs=1, callbacks=[seen])
        return result | {"steps": model.steps, "epochs": model.epochs, "seen": model.own}

    ranks, total = run_ranks(run, 3), sum(everyone(counts))
    assert any(one["stand_ins"] for one in ranks)
    for one in ranks:
        assert one["epochs"] == [[total / 4, 4, total, total]]
        assert one["steps"] == pytest.approx([sum(step) / len(step) for step in steps_of(ranks)])
        assert one["seen"] == sum(number for _, number in one["trace"])


@pytest.mark.parametrize("kind", sweep(["unsized", "sharded"], ["sharded"]))
def test_local_sgd_uses_all_data_where_it_lies(kind):
    counts, sites = (5, 0, 2, 1), [[0], [1], [2, 3]]

    def run():
        strategy = {"grad_sync": "local_sgd", "sync_every": 3, "groups": {"pair": [2, 3]}, "sites": ["pair"]}
        return train(Net(), LOADERS[kind](counts), strategy, max_epochs=1, accumulate_grad_batches=2)

    ranks, weights = run_ranks(run, 4), []
    for of, one in enumerate(ranks):
        assert [number for _, number in one["trace"]] == numbers(counts, of)
        assert one["stand_ins"] == (numbers(counts, of)[-1:] or [1]) * (5 - counts[of])
    for site in sites:
        model = Net()
        (optimizer,), _ = model.configure_optimizers()
        for step in steps_of([ranks[of] for of in site]):
            optimizer.zero_grad()
            (sum(map(model.loss, step)) / len(step)).backward()
            optimizer.step()
        weights += [model.weight.detach()] * len(site)
    for one in ranks:
        torch.testing.assert_close(one["weight"], sum(weights) / 4, rtol=1e-12, atol=1e-12)


def refuse():
    raise OSError("its file is on another host")


class Homebound:
    def __reduce__(self):
        return refuse, ()


@pytest.mark.parametrize(("extra", "cause"), [(threading.Lock, "rank 1: TypeError"), (Homebound, "rank 0: OSError")])
def test_a_batch_that_cannot_be_sent_is_an_error_on_every_rank(extra, cause):
    def run():
        def loader():
            return DataLoader(Unsized((1, 3, 2)), collate_fn=lambda items: (torch.tensor(items), extra()))

        stopped = train(Net(), loader(), {"uneven_data": "stop"})
        with pytest.raises(ConfigError) as error:
            train(Net(), loader())
        return len(stopped["trace"]), str(error.value)

    for batches, message in run_ranks(run, 3):
        assert batches == 2 and 'uneven_data="stop"' in message and cause in message


class Fetching(Net):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


def test_a_step_that_fetches_for_itself_gets_all_whole_rounds_and_says_what_is_dropped():
    cases = [("sharded", (6, 2), 0), ("sharded", (1, 6), 1), ("unsized", (6, 1), 1)]

    def run():
        results = []
        for kind, counts, _ in cases:
            with logged() as lines:
                result = train(Fetching(), LOADERS[kind](counts))
            results.append(result | {"said": with_text(lines, "only 1 of the ranks")})
        return results

    for (kind, counts, dropped), ranks in zip(cases, zip(*run_ranks(run, 2), strict=True), strict=True):
        last = max(numbers(counts, counts.index(6)))
        assert len(ranks[0]["said"]) == dropped and not any(one["stand_ins"] for one in ranks)
        if kind == "unsized":  # as under ddp, the step meets the end, and Lightning does not validate
            assert [len(step) for step in steps_of(ranks)] == [2] * 6
            assert sorted(itertools.chain(*steps_of(ranks)[:3])) == [n for n in everyone(counts) if n != last]
        else:
            check(ranks, [n for n in everyone(counts) if n != last or not dropped], 2, (kind, counts))


class Dropping(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 3)


class Peeking(Net):
    """It asks the loader what its batch is."""

    def training_step(self, batch):
        assert self.trainer.train_dataloader.batch == number_of(batch)
        return super().training_step(batch)


class Telling(Sized):
    def __iter__(self):
        for self.batch in self.numbers:  # noqa: B020
            yield [self.batch]


EARLY = {
    "plain": (Net, "overstated", {}, 4),
    "sharded": (Net, "overstated", {"grad_sync": "reduce_scatter"}, 4),
    "torch_ddp": (Net, "overstated", {"grad_sync": "torch_ddp"}, 4),
    "tokens": (Net, "overstated", {"loss_weight_key": "tokens"}, 4),
    "a subclass": (Net, lambda counts: Dropping(numbers((9, 9))), {}, 4),
    "nothing is read ahead": (Peeking, lambda counts: Telling(counts, 9), {}, 4),
    "steps of 7": (Net, "overstated", {"micro_batches_per_step": 7}, 7),
    "steps of 5": (Net, "overstated", {"micro_batches_per_step": 5}, 5),
}


@pytest.mark.parametrize("cases", [["plain", "nothing is read ahead"], pytest.param(EARLY, marks=pytest.mark.slow)])
def test_even_data_that_ends_before_its_length_loses_no_open_window(cases, backend):
    def run():
        results = []
        for module, loader, strategy, size in map(EARLY.get, cases):
            loader = LOADERS.get(loader, loader)((3, 3))
            results.append(train(module(), loader, strategy, accumulate_grad_batches=-(-size // 2)))
        return results

    for name, ranks in zip(cases, zip(*run_ranks(run, 2, backend=backend), strict=True), strict=True):
        size = EARLY[name][-1]
        weights = {"weigh": tokens} if name == "tokens" else {"divisor": size}  # those of ddp, given the true length
        check(ranks, everyone((3, 3)), size, name, **weights)


class Skipping(Net):
    def training_step(self, batch):
        output = super().training_step(batch)
        return output if tokens(number_of(batch)) != 2 else None


@pytest.mark.slow
@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
def test_a_step_that_returns_none_adds_nothing_and_still_counts(grad_sync):
    cases = [("unsized", (7, 0)), ("unsized", (1, 6)), ("sharded", (5, 2)), ("overstated", (4, 2))]

    def run():
        options = {"strategy": {"grad_sync": grad_sync}, "accumulate_grad_batches": 2}
        return [train(Skipping(), LOADERS[kind](counts), **options) for kind, counts in cases]

    for (kind, counts), ranks in zip(cases, zip(*run_ranks(run, 2), strict=True), strict=True):
        check(ranks, everyone(counts), 4, (kind, counts), skip=lambda number: tokens(number) == 2)


def test_an_endless_stream_feeds_a_finite_one_until_max_steps_with_a_warning():
    def run():
        stream = (torch.tensor([number]) for number in (itertools.count(101) if rank() else [1]))
        with logged() as lines:
            result = train(Net(), stream, max_epochs=-1, max_steps=4, val_check_interval=2)
        return result | {"said": with_text(lines, "truncated BPTT")}

    ranks = run_ranks(run, 2)
    assert steps_of(ranks) == [[1, 101], [102, 103], [104, 105], [106, 107]]
    assert ranks[0]["validated"] == [2] * 3 + [4] * 3 and len(ranks[0]["said"]) == 1


def test_a_stand_in_that_a_hook_skips_leaves_the_next_batch_its_weight(monkeypatch):
    monkeypatch.setattr(Net, "decay", 1)  # Lightning 2.5 steps no scheduler after a skipped batch

    class Leaving(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    def run():
        return train(Leaving(), LOADERS["sharded"]((2, 1)), limit_val_batches=0)

    ranks = [one | {"validated": [1] * 3 + [2] * 3} for one in run_ranks(run, 2)]
    check(ranks, [1, 101], 2, "skipped")


@pytest.mark.slow
def test_one_rank_feeds_six_others():
    def run():
        return train(Net(), LOADERS["unsized"]((0, 0, 0, 0, 0, 9, 0)), limit_val_batches=0)

    ranks = [one | {"validated": [2] * 3 + [4] * 3} for one in run_ranks(run, 7)]
    check(ranks, everyone((0, 0, 0, 0, 0, 9, 0)), 7, "seven ranks")
    assert [len(one["stand_ins"]) for one in ranks] == [0, 0, 2, 2, 2, 2, 2]
