"""Turns a config into a call of ``verify``."""

import os
import sys
from functools import partial
from typing import Any

from hydra.utils import get_original_cwd
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from omegaconf import DictConfig, OmegaConf

from lightning_coll import verify
from lightning_coll.cli import mistakes
from lightning_coll.cli.build import build, build_callbacks, call_of
from lightning_coll.cli.run import read_settings
from lightning_coll.engines.options import Options
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.process.env_values import conceal
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.verify.job import SET_BY_VERIFY

_RANKS = 2


def verify_config(config: DictConfig) -> None:
    """Print the report, and exit with 1 unless it is ok."""
    settings = read_settings(config)
    os.chdir(get_original_cwd())
    if not isinstance(build("strategy", settings.strategy, object), CollStrategy):
        raise ConfigError(f"strategy: only CollStrategy can be verified, not {settings.strategy._target_}.")
    options = call_of("strategy", settings.strategy)[1]
    if options.get("hang_timeout_s") == Options.hang_timeout_s:  # made for a real run
        del options["hang_timeout_s"]
    arguments = _trainer_arguments(settings.trainer)
    devices = _count(arguments.pop("devices", "auto"))
    if (deterministic := arguments.pop("deterministic", None)) and options.get("deterministic") is None:
        options["deterministic"] = deterministic
    if arguments.get("max_steps", -1) == -1 and arguments.get("max_epochs") is None and settings.default_steps:
        arguments["max_steps"] = settings.default_steps
    nodes = {key: _resolved(node) for key, node in (("data", settings.data), ("model", settings.model))}
    callbacks = build_callbacks(settings.callbacks)
    try:
        report = verify(partial(_build, settings.seed, **nodes), devices, **options | arguments, callbacks=callbacks)
    except ConfigError:
        raise
    except CollError as error:
        print(conceal(f"Error: {error}"), file=sys.stderr)
        raise SystemExit(mistakes.EXIT_CODE) from None
    print(conceal(str(report)), flush=True)
    if not report.ok:
        raise SystemExit(1)


def _trainer_arguments(node: Any) -> dict[str, Any]:
    if isinstance(node, DictConfig):  # a logger is not even built, since it may open a run on a server
        node = OmegaConf.create({key: value for key, value in _resolved(node).items() if key not in SET_BY_VERIFY})
    return call_of("trainer", node)[1]


def _resolved(node: Any) -> Any:
    """It then needs neither its parents nor Hydra, in whatever process."""
    return OmegaConf.create(OmegaConf.to_container(node, resolve=True)) if OmegaConf.is_config(node) else node


def _count(devices: Any) -> Any:
    if isinstance(devices, list | tuple):
        return len(devices)
    return _RANKS if str(devices).lower() in ("auto", "-1") else devices


def _build(seed: int | None, model: Any, data: Any) -> tuple[Any, Any]:
    if seed is not None:
        seed_everything(seed, verbose=False)
    datamodule = None if data is None else build("data", data, LightningDataModule)
    return build("model", model, LightningModule), datamodule
