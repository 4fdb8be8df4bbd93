"""A key whose first value comes after the step's last control frame looks as it does under ddp."""

import pytest
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.strategies import DDPStrategy

from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Scripted, floats, numbers

BATCHES = 6


class Bar(ProgressBar):
    """What rank 0 alone sees in its progress bar, and in ``callback_metrics`` as the next batch starts."""

    def __init__(self):
        super().__init__()
        self.shown, self.read = [], []

    def disable(self):
        pass

    def on_train_batch_start(self, trainer, *_):
        if trainer.is_global_zero:
            self.read.append(floats(trainer.callback_metrics))

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.is_global_zero:
            self.shown.append(self.get_metrics(trainer, module))


class Late(Scripted):
    """Logs in ``hook`` from batch ``first`` on, and with ``steady`` in every ``training_step`` too."""

    def __init__(self, hook, first, steady=True, ranks=None):
        super().__init__()
        self.hook, self.first, self.steady, self.ranks = hook, first, steady, ranks

    def log_if_due(self, hook):
        index = self.trainer.fit_loop.batch_idx
        if hook == self.hook and index >= self.first and (self.ranks is None or self.global_rank in self.ranks):
            self.log("late", 6.0 * index + self.global_rank, sync_dist=True, prog_bar=True, on_epoch=True, batch_size=1)

    def training_step(self, batch, index):
        if self.steady:
            self.log("x", float(self.global_rank), sync_dist=True)
        self.log_if_due("training_step")
        return super().training_step(batch, index)

    def on_before_optimizer_step(self, optimizer):
        self.log_if_due("on_before_optimizer_step")

    def on_train_batch_end(self, *_):
        self.log_if_due("on_train_batch_end")


class Logs(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log_if_due("callback")


def seen(module, strategy=None, **options):
    bar = Bar()
    options |= {"callbacks": [Logs(), bar], "enable_progress_bar": True, "use_distributed_sampler": False}
    trainer = make_trainer(strategy, max_epochs=1, **options)
    trainer.fit(module, numbers(BATCHES, 1))
    return bar.shown, bar.read, floats(trainer.callback_metrics), floats(trainer.logged_metrics)


CASES = [
    (("on_before_optimizer_step", 3), {}),
    (("on_before_optimizer_step", 3, False), {}),
    (("on_train_batch_end", 3), {}),
    (("on_train_batch_end", BATCHES - 1), {}),
    (("training_step", 3, False), {"accumulate_grad_batches": 3}),
]


def beside_ddp(mode):
    ours = [seen(Late(*case), {"grad_sync": mode}, **options) for case, options in CASES]
    return ours, [seen(Late(*case), DDPStrategy(), **options) for case, options in CASES]


@pytest.mark.parametrize(
    ("mode", "world"),
    [
        ("all_reduce", 2),
        pytest.param("reduce_scatter", 5, marks=pytest.mark.slow),
        pytest.param("torch_ddp", 3, marks=pytest.mark.slow),
    ],
)
def test_the_first_value_of_a_late_hook_is_reduced(mode, world):
    for ours, stock in run_ranks(beside_ddp, world, mode):
        assert ours == stock


def test_the_progress_bar_lags_rather_than_show_one_ranks_value():
    (shown, *_), _ = run_ranks(lambda: seen(Late("callback", 2)), 2)
    assert [row.get("late_step") for row in shown] == [None, None, None, 12.5, 18.5, 24.5]


def on_some_ranks():
    cases = [("on_before_optimizer_step", 3), ("on_train_batch_end", 3), ("on_train_batch_end", BATCHES - 1)]
    return [seen(Late(*case, ranks={0, 1})) for case in cases]


@pytest.mark.slow
def test_ranks_that_do_not_log_the_late_key_are_not_waited_for():
    found = run_ranks(on_some_ranks, 3, timeout=90)
    for shown, *_ in found[0]:
        assert all(row.get("late_step", 0.5) % 6 == 0.5 for row in shown)
    for by_case in found:
        assert [(final["late_step"], logged["late_step"]) for *_, final, logged in by_case] == [(30.5, 30.5)] * 3
        assert [final["late_epoch"] for *_, final, _ in by_case] == [24.5, 24.5, 30.5]
