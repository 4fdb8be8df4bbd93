"""Builds the user's objects, and a Trainer for them, in one process of a run."""

import inspect
import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from lightning_coll.errors import ConfigError
from lightning_coll.process.packages import package_of
from lightning_coll.verify.launch import Link

STEPS_PER_EPOCH = 4
_LENGTH = {"max_epochs": 12, "max_steps": 1000}
"""For schedules. The runs end long before."""
SET_BY_VERIFY = (
    *(
        "strategy",
        "num_nodes",
        "logger",
        "profiler",
        "default_root_dir",
        "fast_dev_run",
        "overfit_batches",
        "barebones",
    ),
    *("min_epochs", "min_steps", "max_time", "limit_train_batches", "val_check_interval", "check_val_every_n_epoch"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps"),
)


@dataclass(frozen=True)
class Job:
    load: Callable[[], tuple[Callable[[], Any], dict[str, Any]]]
    """Gives ``build`` and the options."""
    devices: int
    folder: Path
    changes: Mapping[str, Any] = field(default_factory=dict)
    """To the options."""
    has_exact_kernels: bool = True
    """False once the module is known to use an operation that has no deterministic form."""


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world: int = 1
    port: int | None = None
    """None for a process that runs stock Lightning."""


class Subject:
    """The user's module and data. ``pl`` is their Lightning package; ``options`` and ``arguments`` are the strategy's
    and the Trainer's."""

    def __init__(self, job: Job, place: Place, link: Link) -> None:
        self.job, self.place, self.link = job, place, link
        _enter(place)
        build, given = job.load()
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        self._take(build())
        link.note_progress()
        is_twin = self.pl.__name__ == "pytorch_lightning"
        self._strategy_class = import_module(f"lightning_coll{'.pytorch_lightning' * is_twin}").CollStrategy
        self._sort({**given, **job.changes})

    def _take(self, built: Any) -> None:
        module, *data = built if isinstance(built, tuple | list) and built else [built]
        homes = [kind.__module__ for kind in type(module).__mro__ if kind.__name__ == "LightningModule"]
        inner = getattr(module, "_orig_mod", None)  # of torch.compile
        homes += [kind.__module__ for kind in type(inner).__mro__ if kind.__name__ == "LightningModule"]
        if not homes or len(data) > 2:
            kinds = ", ".join(type(each).__name__ for each in (module, *data))
            raise ConfigError(
                f"build() returned {kinds}. It must return a LightningModule, then its training loader or data module."
            )
        self.pl: Any = import_module(homes[-1].removesuffix(".core.module"))
        self.given_module, self.module = module, inner if isinstance(inner, self.pl.LightningModule) else module
        self.loader, self.val_loader = [*data, None, None][:2]
        self.datamodule = None
        if any(kind.__name__ == "LightningDataModule" for kind in type(self.loader).__mro__):
            self.loader, self.datamodule = None, self.loader
            if not isinstance(self.datamodule, self.pl.LightningDataModule):
                raise ConfigError(f"The module is from {self.pl.__name__}, so its data module must be as well.")

    def _sort(self, given: dict[str, Any]) -> None:
        of_trainer = set(inspect.signature(self.pl.Trainer).parameters) - {"deterministic"}
        if taken := [name for name in given if name in SET_BY_VERIFY]:
            raise ConfigError(f"verify sets the Trainer's {taken[0]} itself. Remove it.")
        self.arguments = {name: value for name, value in given.items() if name in of_trainer}
        self.options = {name: value for name, value in given.items() if name not in of_trainer}
        arguments, options, devices = self.arguments, self.options, self.job.devices
        if arguments.get("accelerator", "auto") == "auto":
            has_gpus = torch.cuda.device_count() >= devices and options.get("process_group_backend") != "gloo"
            arguments["accelerator"] = "cuda" if has_gpus else "cpu"
        self.on_gpu = arguments["accelerator"] in ("cuda", "gpu")
        if self.on_gpu and options.get("deterministic") is None and self.job.has_exact_kernels:
            options["deterministic"], arguments["benchmark"] = True, None  # or no resume would be exact
        if plugin := options.pop("precision_plugin", None):  # stock Lightning needs it too
            arguments["plugins"] = [plugin, *tree_leaves(arguments.get("plugins") or [])]
        if options.get("master_weights") and arguments.get("precision") is None:
            arguments["precision"] = "bf16-true"
        if arguments.get("max_epochs") is None and arguments.get("max_steps", -1) == -1:
            arguments |= _LENGTH
        options["start_method"] = "popen"  # the ranks are there already
        if options.get("pin_cpus", "auto") == "auto" or self.place.world != devices:
            options["pin_cpus"] = False
        if options.get("num_threads") is None and options.get("deterministic") != "invariant":
            options["num_threads"] = max(1, torch.get_num_threads() // devices)
        if self.place.world != devices:
            options |= {"groups": None, "sites": None}

    @property
    def data_owner(self) -> Any:
        """Whose ``train_dataloader`` gives the data, if ``build`` has returned no loader."""
        has_own = self.datamodule is not None and self.overrides(self.datamodule, "train_dataloader")
        return self.datamodule if has_own else self.module

    def overrides(self, owner: Any, hook: str) -> bool:
        return hasattr(owner, hook) and self.pl.utilities.model_helpers.is_overridden(hook, owner)

    def strategy(self, **changes: Any) -> Any:
        return self._strategy_class(**self.options | changes)

    def epoch_limit(self) -> int:
        """The ``limit_train_batches`` that makes short epochs."""
        if not self.module.automatic_optimization:  # it may step only every few batches
            return 3 * STEPS_PER_EPOCH
        if not (size := self.options.get("micro_batches_per_step")):
            return STEPS_PER_EPOCH * self.arguments.get("accumulate_grad_batches", 1)
        is_invariant = self.options.get("deterministic") == "invariant"
        return STEPS_PER_EPOCH * (size if is_invariant else -(-size // self.place.world))

    def callbacks(self) -> list[Any]:
        """The user's that have a part in training. The module's ``configure_callbacks`` is cut down to such too."""
        configure = self.module.configure_callbacks
        self.module.configure_callbacks = lambda: self._in_training(configure())
        return self._in_training(self.arguments.get("callbacks"))

    def _in_training(self, callbacks: Any) -> list[Any]:
        stock = self.pl.callbacks
        idle = stock.Checkpoint, stock.ProgressBar, stock.ModelSummary, stock.Timer, stock.DeviceStatsMonitor
        given = callbacks if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []

        def takes_part(callback: Any) -> bool:
            if package_of(type(callback)) != "lightning_coll":
                return not isinstance(callback, idle)
            return self.place.port is not None and type(callback).__name__ in ("ShardedEMA", "NonFiniteGuard")

        return list(filter(takes_part, given))

    def make(self, kind: type, base: str, *arguments: Any) -> Any:
        """An object of ``kind`` that also has the class at ``base`` in the user's Lightning package."""
        home, _, name = f"{self.pl.__name__}.{base}".rpartition(".")
        bases = kind, getattr(import_module(home), name)
        return type(kind.__name__, bases, {"__module__": kind.__module__})(*arguments)

    def trainer(self, **changes: Any) -> Any:
        logger = self.make(_Logger, "loggers.logger.DummyLogger")
        logger.save_dir = folder = str(self.link.value.parent)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
        arguments = self.arguments | quiet | {"logger": logger, "default_root_dir": folder, "devices": self.place.world}
        arguments["limit_val_batches"] = 2 if arguments.get("limit_val_batches") != 0 else 0
        saves = any(isinstance(callback, self.pl.callbacks.Checkpoint) for callback in changes["callbacks"])
        if self.place.port is None:  # for code that asks torch.distributed for its rank
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return self.pl.Trainer(**arguments | changes, enable_checkpointing=saves)

    def fit(self, trainer: Any, checkpoint: Path | None = None) -> None:
        trusted = {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
        self.link.has_started = True
        trainer.fit(self.given_module, self.loader, self.val_loader, self.datamodule, checkpoint, **trusted)


class _Logger:
    """Takes whatever the module sends to its logger."""

    save_dir = log_dir = ""


def _enter(place: Place) -> None:
    """As under an outside launcher."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables: dict[str, object] = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "NODE_RANK": 0}
    if place.port is not None:
        variables |= {"RANK": place.rank, "LOCAL_RANK": place.rank, "MASTER_ADDR": "127.0.0.1"}
        variables |= {"WORLD_SIZE": place.world, "LOCAL_WORLD_SIZE": place.world, "MASTER_PORT": place.port}
    os.environ |= {name: str(value) for name, value in variables.items()}
