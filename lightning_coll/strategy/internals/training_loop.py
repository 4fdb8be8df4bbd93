"""Where the fit loop gets its batches, and the points in it at which random streams begin."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils._pytree import tree_unflatten

from lightning_coll.engines.data.feed import Feed
from lightning_coll.strategy.internals.module_hooks import around_module_hooks
from lightning_coll.strategy.patches import Patches


class FedLoader(CombinedLoader):
    """Takes its batches from a `Feed`. Lightning iterates it while setting up, which therefore loads nothing."""

    feed: Feed

    def __reduce__(self) -> tuple:
        return CombinedLoader, ([],)  # it is under way, and a copy of the Trainer has no use for it

    def __iter__(self) -> "FedLoader":
        return self

    def __len__(self) -> int:
        if self.feed.length is None:
            raise TypeError("the training data has no length")
        return self.feed.length

    def __next__(self) -> tuple[Any, int, int]:
        return tree_unflatten(next(self.feed), self._spec), self.feed.read - 1, 0

    def _state_dicts(self) -> list[dict[str, Any]]:
        # Only for a resume under another strategy.
        pairs = zip(self.feed.sources, self.feed.states(None), strict=True)
        states: list[Any] = [state and state["loader"] for source, state in pairs if source.saves_itself]
        return [] if None in states else states


def feed_the_loop(
    trainer: Trainer, patches: Patches, before_loaders: Callable[[], int], make_feed: Callable[[str], Feed]
) -> None:
    """Read the training loaders through a feed, which ``make_feed`` builds from their mode once they are processed.

    ``before_loaders`` runs ahead of ``train_dataloader()``, and returns the epoch from which to count to a reload.
    """
    loop = trainer.fit_loop
    born: list[int] = []

    def request(original: Callable[[], Any]) -> FedLoader:
        born.append(before_loaders())
        progress: Any = loop.epoch_progress.current
        now = progress.completed
        if reload_period(trainer):  # after a resume, ``current_epoch`` must be that of the call which this one repeats
            progress.completed = born[-1]
        try:
            given = original()
        finally:
            progress.completed = now
        if isinstance(given, CombinedLoader):
            return FedLoader(given.iterables, given._mode)
        return FedLoader(given, "max_size_cycle")

    def attach() -> None:
        assert isinstance(loop._combined_loader, FedLoader)
        loop._combined_loader.feed = make_feed(loop._combined_loader._mode)

    def setup_data(original: Callable[[], None]) -> None:
        original()
        if born:
            loop._last_train_dl_reload_epoch = born.pop()
        if isinstance(loop._combined_loader, FedLoader):
            for source in loop._combined_loader.feed.sources:
                source.set_epoch(data_epoch(trainer))

    patches.wrap(loop._data_source, "dataloader", request)
    patches.set(loop, "_load_combined_loader_states", attach)
    patches.wrap(loop, "setup_data", setup_data)


def around_epochs(
    trainer: Trainer, patches: Patches, open_feed: Callable[[], Feed], end_feed: Callable[[bool], None]
) -> None:
    """Call ``open_feed`` after an epoch's start hooks, and ``end_feed(whole)`` before its end hooks."""
    loop = trainer.fit_loop

    def start(original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        first = open_feed().read
        iter(fetcher)
        fetcher.fetched += first

    def end(original: Callable[[], None]) -> None:
        end_feed(epoch_is_whole(trainer))
        original()

    patches.wrap(loop.epoch_loop, "on_run_start", start)
    patches.wrap(loop, "on_advance_end", end)


def mark_streams(trainer: Trainer, patches: Patches, begin: Callable[[str], None]) -> None:
    """Call ``begin`` with a name wherever user code is about to run that a resumed run may start with."""
    loop = trainer.fit_loop

    def before(name: str) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any) -> Any:
            begin(name)
            return original(*args)

        return wrapper

    def after_setup_data(original: Callable[[], None]) -> None:
        original()
        begin("epoch start")

    patches.wrap(loop, "setup_data", after_setup_data)
    patches.wrap(loop, "on_advance_end", before("epoch end"))
    patches.wrap(loop.epoch_loop, "_on_after_fetch", before("batch"))
    patches.wrap(loop.epoch_loop.val_loop, "run", before("validation"))
    patches.wrap(trainer.precision_plugin, "_after_closure", before("update"))


def agree_on_timed_validation(trainer: Trainer, patches: Patches) -> None:
    """With a time as ``val_check_interval``, each rank would go by its own clock and validate after another batch."""

    def is_due(original: Callable[[Any], bool], fetcher: Any) -> bool:
        return trainer.strategy.reduce_boolean_decision(original(fetcher), all=False)

    if trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
        patches.wrap(trainer.fit_loop.epoch_loop, "_should_check_val_fx", is_due)


def save_after_the_module(trainer: Trainer, patches: Patches) -> None:
    """Let checkpoint callbacks follow the module's ``on_train_batch_end``, as they follow its ``on_train_epoch_end``.

    That hook is where moving averages of weights are updated, and a resumed run could not make up for it.
    """
    waiting: list[Callable[[], None]] = []

    def put_off(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        waiting.append(partial(original, *args, **kwargs))

    def save() -> None:
        while waiting:
            waiting.pop(0)()

    if is_overridden("on_train_batch_end", trainer.lightning_module):
        for callback in trainer.checkpoint_callbacks:
            patches.wrap(callback, "on_train_batch_end", put_off)
        around_module_hooks(trainer, patches, ".on_train_batch_end", after=save)


def set_epoch_length(trainer: Trainer, length: int | None, unit: int) -> None:
    """Tell the loop this epoch's length. A fraction of it in ``val_check_interval`` is rounded down to ``unit``s."""
    trainer.fit_loop.max_batches = math.inf if length is None else length
    interval = getattr(trainer, "val_check_interval", None)  # absent if it is a time
    if length and isinstance(interval, float):
        trainer.val_check_batch = max(1, int(length // unit * interval)) * unit


def data_epoch(trainer: Trainer) -> int:
    """The epoch that Lightning gives to samplers."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def reload_period(trainer: Trainer) -> int:
    return trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]


def batches_begun(trainer: Trainer) -> int:
    """This rank's batches in the epoch so far, the one in training included."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def epoch_is_whole(trainer: Trainer) -> bool:
    """Whether the epoch's batches ran out, as against ``max_steps`` or ``should_stop`` ending it."""
    loop = trainer.fit_loop
    return loop.epoch_loop._num_ready_batches_reached() or (loop._data_fetcher is not None and loop._data_fetcher.done)
