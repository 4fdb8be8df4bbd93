"""Where the time of a step goes, and which rank holds the others up."""

import json
import socket
from functools import partial
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_coll.callbacks.comm_stats.step_meter import StepMeter
from lightning_coll.callbacks.comm_stats.step_stats import SHORTEST_RUN, WINDOW, Stragglers, Totals, trace_events
from lightning_coll.callbacks.comm_stats.step_timer import Span
from lightning_coll.callbacks.reporting import log_table
from lightning_coll.errors import ConfigError
from lightning_coll.process import readers
from lightning_coll.process.logs import get_logger
from lightning_coll.process.readers import read_argument
from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)

_COLUMNS = {
    "step_time_ms": ("step ms", 1),
    "data_wait_ms": ("data wait ms", 1),
    "exposed_comm_ms": ("exposed comm ms", 1),
    "bytes_sent": ("sent MiB", 2**20),
    "peak_memory_mb": ("peak MiB", 1),
}


class CommStats(Callback):
    """Log step time, data wait, exposed communication, bytes sent and peak memory, and name a persistent straggler.

    The figures go to the Trainer's loggers as ``comm/*``, and into a table at the end of training.

    Args:
        every_n_steps: Optimizer steps in one interval. Each costs one exchange. Default: ``log_every_n_steps``.
        straggler_threshold: A rank is named if it keeps making the steps this much longer; 0.2 is 20%.
        timeline: Write ``timeline.json``, with all ranks, to the run folder. It opens in Perfetto.
        timeline_steps: The timeline holds this many steps from the start of training.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        straggler_threshold: float = 0.2,
        timeline: bool = False,
        timeline_steps: int = 100,
    ) -> None:
        read = partial(read_argument, self)
        self.every_n_steps: int | None = read("every_n_steps", every_n_steps, readers.optional(readers.count))
        self.straggler_threshold: float = read("straggler_threshold", straggler_threshold, readers.positive)
        self.timeline: bool = read("timeline", timeline, readers.flag)
        self.timeline_steps: int = read("timeline_steps", timeline_steps, readers.count)
        self._reporter: _Reporter | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reporter": None}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer.strategy, CollStrategy):
            raise ConfigError(
                f"CommStats cannot see the communication of {type(trainer.strategy).__name__}. "
                "Use strategy='coll', or remove the callback."
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(trainer.strategy, CollStrategy)
        self._reporter = _Reporter(self, trainer, trainer.strategy)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reporter, self._reporter = self._reporter, None
        if reporter is not None:
            reporter.finish()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._reporter = None


class _Reporter:
    """The reports of one ``fit``."""

    def __init__(self, options: CommStats, trainer: Trainer, strategy: CollStrategy) -> None:
        self._trainer, self._context, self._run_folder = trainer, strategy.context, strategy.process.run_folder
        self._interval = options.every_n_steps or trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        self._timeline_steps = options.timeline_steps if options.timeline else 0
        self._hosts = strategy.context.control.gather("CommStats", socket.gethostname())
        self.meter = StepMeter(strategy.context, self._after_step)  # right after an exchange, so the clocks line up
        self._stragglers = Stragglers(options.straggler_threshold)
        self._totals = [Totals() for _ in self._hosts]
        self._timeline: list[Span] = []
        self._unreported_step: int | None = None

    def finish(self) -> None:
        self._report()
        if self._timeline_steps:
            self._write_timeline()
        if self.meter.steps and self._trainer.is_global_zero:
            self._name_stragglers(SHORTEST_RUN)
            rows = [self._row(rank, totals) for rank, totals in enumerate(self._totals)]
            log_table(log, f"Cost of a step, as the mean of {self.meter.steps}", rows)

    def _after_step(self, logger_step: int) -> None:
        self._unreported_step = logger_step
        if (logger_step + 1) % self._interval == 0:
            self._report()

    def _report(self) -> None:
        step, self._unreported_step = self._unreported_step, None
        if step is None:
            return
        own, spans = self.meter.take()
        self._timeline += [span for span in spans if span.step < self._timeline_steps]
        ranks = self._context.control.gather_to_first("CommStats' report", own)
        if not self._trainer.is_global_zero:
            return
        for totals, costs in zip(self._totals, ranks, strict=True):
            totals.add(costs)
        self._stragglers.observe(ranks)
        self._name_stragglers(WINDOW)
        figures = [self._figures(Totals(costs)) for costs in ranks]
        metrics = {
            f"comm/{name}": (max if name == "peak_memory_mb" else fmean)([rank[name] for rank in figures])
            for name in figures[0]
        }
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=step)

    def _name_stragglers(self, least_steps: int) -> None:
        for rank, evidence in self._stragglers.find(least_steps).items():
            log.warning("Rank %d on %s is a straggler: %s", rank, self._hosts[rank], evidence)

    def _figures(self, totals: Totals) -> dict[str, float]:
        figures = totals.per_step()
        if not self.meter.counts_bytes:
            del figures["bytes_sent"]
        return figures

    def _row(self, rank: int, totals: Totals) -> dict[str, object]:
        cells = {_COLUMNS[name][0]: f"{value / _COLUMNS[name][1]:.2f}" for name, value in self._figures(totals).items()}
        return {"rank": rank, "host": self._hosts[rank], **cells, "": "straggler" * (rank in self._stragglers.named)}

    def _write_timeline(self) -> None:
        spans = self._context.control.gather_to_first("CommStats' timeline", self._timeline)
        if not self._trainer.is_global_zero:
            return
        path = self._run_folder() / "timeline.json"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(trace_events(zip(self._hosts, spans, strict=True))))
        except OSError as error:  # the last checkpoint may be yet to come
            log.warning("The timeline could not be written: %s", error)
        else:
            log.info("Timeline of all ranks: %s (open it in Perfetto).", path)
