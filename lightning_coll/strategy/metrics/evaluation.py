"""Each evaluation sample counts once, though ranks run the equally many batches that they would under ``ddp``."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed import DistError

from lightning_coll.collectives.arrays import before_gather_v
from lightning_coll.engines.metrics import metric_states
from lightning_coll.engines.metrics.outputs import OutputTracker
from lightning_coll.engines.metrics.sharding import BatchStatus
from lightning_coll.errors import CollError
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.metrics.loaders import EvaluationLoaders
from lightning_coll.strategy.metrics.predictions import Predictions

log = get_logger(__name__)

_REPEATS = (
    "Some evaluation samples are repeated to fill the last round. self.log, torchmetrics and all_gather_v leave them "
    "out; other outputs that you collect hold them."
)
_RUN_AGAIN = (
    "Evaluation failed on a batch of one sample ({}: {}). It runs again with that sample twice, at half the weight. "
    "exact_eval=False gives ddp's batches."
)


class Evaluation(Adapter):
    """Keeps repeated samples out of the metrics, and takes every rank to the end of every loader."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.batch = BatchStatus()
        """Of the one that is being evaluated."""
        self.predictions = Predictions(context)
        self._said: set[str] = set()
        self._awaits_fetch: list[ExitStack] = []
        self._reset()

    def _reset(self) -> None:
        self._loaders, self._outputs = EvaluationLoaders(self.context, self._say), OutputTracker([])
        self._counted = self._repeated = False  # whether the current loader has had such a batch

    def before_setup(self) -> None:
        trainer, events = self.trainer, self.context.events
        metric_states.allow_uneven_states()
        self._outputs = OutputTracker([trainer.lightning_module, *trainer.callbacks])  # type: ignore[attr-defined]
        before_gather_v[:] = [self._outputs.without_repeats]  # it stays: outputs can be gathered after the run
        self._loaders.attach()
        events.evaluation_batch.around(Order.METRICS, self._step, with_owner=True)
        events.prediction_batch.around(Order.METRICS, self._step, with_owner=True)
        events.evaluation_fetch_end.after(Order.METRICS, self._after_fetch)
        events.evaluation_end.before(Order.METRICS, self._end_remaining_loaders)
        if trainer.state.fn == TrainerFn.PREDICTING:
            self.predictions.forget()
            events.evaluation_reset.after(Order.METRICS, self._begin_predictions)

    def _begin_predictions(self) -> None:
        loaders = names.combined_loader(self.trainer.predict_loop).flattened
        self.predictions.begin(loaders, list(map(self._loaders.sampler, range(len(loaders)))))

    def on_evaluation_end(self) -> None:
        self._outputs.end_of_pass()

    def teardown(self) -> None:
        self._outputs.end_of_pass()
        self._reset()

    def _say(self, text: str, level: int = logging.WARNING) -> None:
        if self.context.rank == 0 and text not in self._said:
            self._said.add(text)
            log.log(level, text)

    # Batches

    def _step(self, loop: Any, proceed: Callable[..., None], batch: Any, index: int, loader: int, source: Any) -> None:
        """``source`` is the ``dataloader_iter`` of a step that fetches its own batch."""
        sampler, predicting = self._loaders.sampler(loader), loop is self.trainer.predict_loop
        with ExitStack() as stack:
            if source is not None:
                self._awaits_fetch.append(stack)
                stack.callback(self._awaits_fetch.clear)
            elif predicting:
                self._enter_batch(stack, loader, index)
                predictions = loop.predictions if loop.num_dataloaders == 1 else loop.predictions[loader]
                for kept in (predictions, loop.epoch_batch_indices[loader]) if self.batch.is_repeat else ():
                    stack.callback(kept.__delitem__, slice(len(kept), None))
            else:
                _end_loaders_before(loop, loader)
                is_cut_to_one = sampler is not None and sampler.is_cut_to_one(index)
                self._enter_batch(stack, loader, index, is_cut_to_one)
                if is_cut_to_one:
                    return self._run_one_sample(loop, lambda one: proceed(one, index, loader, None), batch, sampler)
            proceed(batch, index, loader, source)
            if predicting and source is not None:
                self.predictions.note_batch(names.fetched_loader(loop), None, None)
            elif predicting and not self.batch.is_repeat:
                self.predictions.note_batch(loader, index, sampler)

    def _after_fetch(self) -> None:
        if self._awaits_fetch:
            loop = names.active_loop(self.trainer)
            source = names.loader_iterator(names.combined_loader(loop))
            # Only while each step has fetched one batch is it known which batch a step works on.
            one_each = names.fetcher(loop).fetched == loop.batch_progress.current.ready - 1
            loader = names.iterator_loader(source) if _loader_count(loop) > 1 else 0
            self._enter_batch(self._awaits_fetch.pop(), loader, names.iterator_batches(source) - 1 if one_each else -1)

    def _enter_batch(self, stack: ExitStack, loader: int, index: int, is_cut_to_one: bool = False) -> None:
        self.batch = BatchStatus(index, self._loaders.is_repeat(loader, index), self._counted, is_cut_to_one)
        stack.callback(setattr, self, "batch", BatchStatus())
        self._outputs.start_of_batch(index)
        self._counted |= not self.batch.is_repeat
        if self.batch.is_repeat:
            self._repeated, sampler = True, self._loaders.sampler(loader)
            stack.enter_context(metric_states.updates_undone(self.context.module))
            if not is_cut_to_one:  # else each attempt is tracked by itself
                stack.enter_context(self._outputs.batch(None if sampler is None else sampler.size_of(index), 0))

    def _run_one_sample(self, loop: Any, run: Callable[[Any], None], batch: Any, sampler: Any) -> None:
        """Code that never met a batch of one under ``ddp`` may fail on it. It then gets the sample twice."""
        module, counts, rewind = self.context.module, not self.batch.is_repeat, _rewinder(loop)
        try:
            with metric_states.updates_undone_on_error(module), self._outputs.batch(1, counts):
                run(batch)
        except (CollError, DistError, StopIteration):
            raise
        except Exception as error:
            self._say(_RUN_AGAIN.format(type(error).__name__, error))
            self.batch = self.batch._replace(is_doubled=True)
            with suppress(Exception):  # the first error says more
                with metric_states.updates_halved(module), self._outputs.batch(2, counts / 2):
                    rewind()
                    run(sampler.load_twice(self.batch.number))
                return
            raise

    # The end of a loader, where ranks meet

    def enter_loader(self) -> None:
        """If it had no batch for this rank: as a step would, but with no hook. This rank may write others' values."""
        loop = names.active_loop(self.trainer)
        if not (self._counted or self._repeated or isinstance(names.fetcher(loop), names.IteratorFetcher)):
            loader = len(names.logged_outputs(loop)) if _loader_count(loop) > 1 else None
            names.logger_connector(self.trainer).on_batch_start(None, loader)
            loop.batch_progress.is_last_batch = names.fetcher(loop).done
            names.has_run.set(loop, names.has_run(loop) or not self.trainer.sanity_checking)

    @property
    def counted_no_batch(self) -> bool:
        """This rank is at the end of an evaluation loader, and has counted none of its batches."""
        return not (self._counted or self.trainer.training) and names.first_loop_iter(self.trainer) is not None

    def leave_loader(self) -> None:
        self._outputs.end_of_loader()
        own = [not (self._counted or self._repeated), self._repeated]
        some_had_none, some_repeated = self.context.control.all_max("the end of the evaluation data", own)
        if some_had_none:
            metric_states.forget_results()
        if some_repeated:
            self._say(_REPEATS, logging.INFO)
        self._counted = self._repeated = False

    def _end_remaining_loaders(self) -> None:
        loop = names.active_loop(self.trainer)
        _end_loaders_before(loop, _loader_count(loop))


def _loader_count(loop: Any) -> int:
    """Loaders that run side by side are one."""
    return loop.num_dataloaders if names.loader_mode(names.combined_loader(loop)) == "sequential" else 1


def _end_loaders_before(loop: Any, loader: int) -> None:
    """Lightning ends one loader when the index changes, and so misses those in which only other ranks have batches."""
    for _ in range(loader - len(names.logged_outputs(loop))):
        names.store_loader_outputs(loop)


def _rewinder(loop: Any) -> Callable[[], None]:
    """A function that takes Lightning's counters and logged totals back to where they are now."""
    trainer, module, results = loop.trainer, loop.trainer.lightning_module, names.results(loop)
    progress, totals = loop.batch_progress.state_dict(), {key: dict(vars(logged)) for key, logged in results.items()}
    is_first, hook = names.first_loop_iter(trainer), names.current_hook(module)

    def rewind() -> None:
        for key, logged in results.items():
            if key in totals:
                vars(logged).update(totals[key])
            elif logged.is_tensor:
                logged.reset()
        loop.batch_progress.load_state_dict(progress)
        names.first_loop_iter.set(trainer, is_first)
        names.current_hook.set(module, hook)

    return rewind
