"""One job of ``lightning-coll``: build everything, fit, validate and report."""

import contextlib
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import get_original_cwd, to_absolute_path
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_coll.cli import mistakes
from lightning_coll.cli.build import build, build_callbacks, build_trainer
from lightning_coll.cli.report import Report
from lightning_coll.cli.sweep import write_result
from lightning_coll.cli.values import read_arguments
from lightning_coll.engines.checkpoints.folders import passing_words
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.process.logs import spare_stream, sparing_full_disk
from lightning_coll.process.placement import read_placement
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.strategy.data.accumulation import set_accumulation


@dataclass
class Settings:
    """The top level of the config. ``conf/lightning_coll.yaml`` explains each key."""

    strategy: Any
    trainer: Any
    callbacks: Any = None
    model: Any = None
    data: Any = None
    seed: int | None = None
    ckpt_path: str | None = None
    monitor: str | None = None
    default_steps: int | None = None
    digest_every_n_steps: int | None = None
    vars: Any = None
    lightning_package: Any = None

    def __post_init__(self) -> None:
        if self.model is None:
            raise ConfigError("No model is chosen. Give recipe=NAME, or model=NAME and data=NAME. See --help.")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise ConfigError(f"seed={self.seed}: expected an integer of at least 0, below 2**32.")
        for name in ("default_steps", "digest_every_n_steps"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ConfigError(f"{name}={value}: expected an integer of at least 1, or null.")
        if self.ckpt_path not in (None, "last") and "://" not in str(self.ckpt_path):
            self.ckpt_path = to_absolute_path(os.path.expanduser(str(self.ckpt_path)))
            # Other hosts need no copy, since rank 0 sends its own.
            if read_placement().rank == 0 and not os.path.isfile(self.ckpt_path):
                raise ConfigError(f"ckpt_path: there is no file {self.ckpt_path}. Give a checkpoint, last or null.")


@contextlib.contextmanager
def in_folder(folder: str) -> Iterator[None]:
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


def run(config: DictConfig) -> float | None:
    """Train, and return the monitored metric of the final weights."""
    for stream in (sys.stdout, sys.stderr):
        spare_stream(stream)
    settings = read_settings(config)
    report = Report(settings.digest_every_n_steps, resumes=settings.ckpt_path == "last")
    with in_folder(get_original_cwd()):  # relative paths mean the same with hydra.job.chdir on
        strategy = build("strategy", settings.strategy, Strategy)
        callbacks = [*build_callbacks(settings.callbacks), report]
        trainer = build_trainer(settings.trainer, strategy, callbacks, settings.default_steps)
        if settings.seed is not None:
            seed_everything(settings.seed, verbose=False)
        data = None if settings.data is None else build("data", settings.data, LightningDataModule)
        model = build("model", settings.model, LightningModule)
    if isinstance(strategy, CollStrategy) and (size := strategy.options.micro_batches_per_step):
        strategy.connect(model)
        set_accumulation(trainer, size)  # fit does it again, but only once the ranks have started
    try:
        return _conclude(trainer, _fit(trainer, model, data, settings.ckpt_path, report), settings.monitor)
    except SystemExit:
        if trainer.is_global_zero and settings.ckpt_path == "last":
            _say_how_to_go_on()
        raise
    except mistakes.SELF_EXPLAINING:
        if isinstance(strategy, CollStrategy):
            strategy.hydra_jobs.end_local_ranks()  # they would only say the same
        raise


def _say_how_to_go_on() -> None:
    """The default run folder is new at each start, so the same command would start afresh."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    is_dated = hydra.mode == RunMode.RUN and passing_words(str(folder), ())
    if is_dated and any(folder.glob("checkpoints/*.ckpt")):
        print(f"To go on, run the same command with {shlex.quote(f'hydra.run.dir={folder}')}", flush=True)


def read_settings(config: DictConfig) -> Settings:
    try:
        OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(mistakes.explain(error)) from error
    if "strategy" not in config or "trainer" not in config:
        raise ConfigError(
            "The config has no strategy or no trainer. Begin it with `defaults: [lightning_coll, _self_]`."
        )
    return Settings(**read_arguments("", Settings, {str(key): value for key, value in config.items()}))


def _fit(
    trainer: Trainer, model: LightningModule, data: Any, ckpt_path: str | None, report: Report
) -> dict[str, float]:
    with _naming_mistakes(trainer, report):
        trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    metrics = dict(trainer.callback_metrics)
    can_validate = is_overridden("validation_step", model) and any(
        owner is not None and is_overridden("val_dataloader", owner) for owner in (model, data)
    )
    if can_validate and trainer.limit_val_batches and report.validated_at != trainer.global_step:
        with _naming_mistakes(trainer, report):
            trainer.validate(model, datamodule=data, verbose=False)
    return {name: float(value) for name, value in (metrics | trainer.callback_metrics).items()}


@contextlib.contextmanager
def _naming_mistakes(trainer: Trainer, report: Report) -> Iterator[None]:
    """Some mistakes in the config show only once the data, the optimizer or the checkpoint is there."""
    try:
        yield
    except CollError:
        raise
    except Exception as error:
        if isinstance(error, MisconfigurationException) or (report.is_setting_up and isinstance(error, ValueError)):
            raise ConfigError(mistakes.describe(error)) from error
        heading, *misfits = str(error).split("\n\t")
        if report.is_setting_up and trainer.ckpt_path and heading.startswith("Error(s) in loading state_dict"):
            raise ConfigError(
                f"The checkpoint {trainer.ckpt_path} does not fit this model.\n  {textwrap.shorten(misfits[0], 300)}\n"
                "Go back to its model config, or start afresh with another run folder or ckpt_path=null."
            ) from error
        raise


def _conclude(trainer: Trainer, metrics: dict[str, float], monitor: str | None) -> float | None:
    is_mistyped = monitor is not None and monitor not in metrics and trainer.limit_val_batches
    monitor = monitor or getattr(trainer.checkpoint_callback, "monitor", None) or "val_loss"
    folder = Path(HydraConfig.get().runtime.output_dir)
    if trainer.local_rank == 0:
        sparing_full_disk(write_result, folder, monitor, metrics)
    if trainer.is_global_zero:
        if metrics:
            print("Final metrics: " + ", ".join(f"{name}={value:.4g}" for name, value in metrics.items()))
        print(f"Outputs: {folder}", flush=True)
    if is_mistyped:
        raise ConfigError(mistakes.unknown("monitor", monitor, metrics))
    return metrics.get(monitor)
