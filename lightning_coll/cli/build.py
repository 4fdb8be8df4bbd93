"""Builds the objects that a config describes. Whatever goes wrong in that is reported by its key."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from omegaconf import DictConfig

from lightning_coll.cli.mistakes import describe
from lightning_coll.cli.values import read_arguments
from lightning_coll.errors import ConfigError
from lightning_coll.fabric.common.cluster import launched_hardware
from lightning_coll.process.packages import source_name
from lightning_coll.strategy.lightning_versions import without_unknown_defaults

_CPU_RANKS = 2
_AT_LEAST = {"accumulate_grad_batches": 1, "log_every_n_steps": 0, "gradient_clip_val": 0, "num_sanity_val_steps": -1}


def build(key: str, node: Any, kind: type) -> Any:
    """The ``kind`` of object that the config's ``node`` at ``key`` describes."""
    target, arguments = call_of(key, node)
    with _blaming(key):
        built = target(**arguments)
    if not isinstance(built, kind):
        is_twin = source_name(__name__) != __name__
        package = "pytorch_lightning" if is_twin else "lightning.pytorch"
        fix = f"{'leave out' if is_twin else 'add'} lightning_package=pytorch_lightning"
        raise ConfigError(
            f"{key}: {node._target_} must be a {kind.__name__} from the package {package}. "
            f"If it is from Lightning's other package, {fix}."
        )
    return built


def build_callbacks(nodes: Any) -> list[Callback]:
    """One callback for each entry that is not null."""
    if not isinstance(nodes or {}, DictConfig | dict):
        raise ConfigError("callbacks must map a name of your choice to each callback, as in `stop: {_target_: ...}`.")
    return [build(f"callbacks.{name}", node, Callback) for name, node in (nodes or {}).items() if node is not None]


def build_trainer(node: Any, strategy: Any, callbacks: list[Callback], default_steps: int | None) -> Trainer:
    """The Trainer, on every device that it may use."""
    target, arguments = call_of("trainer", node)
    for name in ("strategy", "callbacks"):
        if name in arguments:
            raise ConfigError(f"trainer.{name} is not read. Set {name} at the top of the config.")
    for name, least in _AT_LEAST.items():  # Lightning takes these unchecked
        if (value := arguments.get(name)) is not None and value < least:
            raise ConfigError(f"trainer.{name}={value}: expected at least {least}.")
    has_length = arguments.get("max_steps", -1) != -1 or any(
        arguments.get(name) is not None for name in ("max_epochs", "max_time")
    )
    if default_steps is not None and not has_length:
        arguments["max_steps"] = default_steps
    if arguments.get("enable_checkpointing") is False:
        callbacks = [callback for callback in callbacks if not isinstance(callback, Checkpoint)]
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if not has_bar and arguments.get("enable_progress_bar") is not False and not arguments.get("barebones"):
        callbacks = [*callbacks, TQDMProgressBar()]  # Rich's shows nothing in a batch job's log until the end
    with _blaming("trainer"):
        return target(**arguments | _hardware(arguments), strategy=strategy, callbacks=callbacks)


def _hardware(arguments: dict[str, Any]) -> dict[str, Any]:
    """With ``devices=auto``: the ranks that a launcher has started, else all GPUs, else two CPU ranks."""
    accelerator = arguments.get("accelerator", "auto")
    if isinstance(accelerator, str):
        accelerator = accelerator.lower()
    if accelerator == "auto" and not torch.cuda.is_available():
        accelerator = "cpu"
    chosen = {"accelerator": accelerator}
    if str(arguments.get("devices", "auto")).lower() == "auto":
        on_cpu = accelerator == "cpu"
        chosen["devices"] = _CPU_RANKS if on_cpu else "auto"
        chosen |= launched_hardware(on_cpu, arguments.get("num_nodes", 1))
    return chosen


def call_of(key: str, node: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise ConfigError(f"{key} needs a _target_, the dotted name of its class, next to that class's arguments.")
    with _blaming(key):
        call = instantiate(node, _partial_=True)
    keywords = without_unknown_defaults(call.func, call.keywords)
    return partial(call.func, *call.args), read_arguments(f"{key}.", call.func, keywords)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__ is not None:
            cause = cause.__cause__
        raise ConfigError(f"{key}: {describe(cause)}") from error
