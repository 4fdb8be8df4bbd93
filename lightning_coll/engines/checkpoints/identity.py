"""What tells one run from another. Checkpoints carry it, as digests: a setting may be a secret."""

import argparse
import dataclasses
import functools
import hashlib
import inspect
import os
import re
import socket
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset, Subset

_MOST_SETTINGS = 200
_MOST_DEPTH = 8
_MOST_ITEMS = 1000
_FREE = re.compile(
    r"(max_|min_|num_|n_|total_)?(train_)?epochs|(max|min|total|(max_|num_|n_|total_)?train(ing)?)_steps|max_time"
    r"|(num_|n_)?(devices|gpus|nodes|workers)|world_size|(local_|node_|global_)rank|master_(addr|port)"
    r"|host_?name|(slurm_)?job_id|ckpt_path|resume|_instantiator"
    r"|(\w+_)?(password|secret|api_key)|(hf_|hub_|auth_|access_)?token"
)
"""Names of settings that say how long and where a run trains, or with which credentials. A restart may change them."""
_TEMPORARY = r"(?<=/)tmp[a-z0-9_]{8}"
"""A name that ``tempfile`` has drawn."""
_HOLDS_SETTINGS = re.compile(r".*(Config|Conf|Cfg|CFG|Args|Arguments|Params|Settings|Options)")
"""Names of classes whose attributes are settings. Those of other objects may be anything, and change at each start."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One experiment, over all its restarts."""

    id: str
    classes: list[str]
    """The model's class, then its bases. Empty if unknown."""
    settings: dict[str, str]
    """Digests by name. A name begins with its group, such as ``"model."``, and a group may be unknown as a whole."""

    def could_be(self, other: "Run") -> bool:
        """Whether one's model is of the other's class, or of a subclass."""
        if not self.classes or not other.classes:
            return True
        return self.classes[0] in other.classes or other.classes[0] in self.classes

    def differences(self, other: "Run", groups: Collection[str]) -> list[str]:
        """The names of the settings in ``groups`` that differ."""
        shared = [group for group in groups if group in self.settings and group in other.settings]
        names = [name for name in {**self.settings, **other.settings} if name.partition(".")[0] in shared]
        found = [name for name in names if self.settings.get(name) != other.settings.get(name)]
        if self.classes and other.classes and self.classes[0] != other.classes[0]:
            found.insert(0, "the model's class")
        return found

    def is_requeue_of(self, other: "Run") -> bool:
        """Whether an earlier start of this very job made ``other``, with the same command and the same layers."""
        same = all(self.settings.get(name) == other.settings.get(name) for name in ("job", "model.layers"))
        return same and self.differences(other, ("command", "restarts")) == ["restarts"]


def describe(classes: Sequence[type], groups: Mapping[str, Any], passing: Collection[str] = ()) -> Run:
    """A new run. ``passing`` are words that belong to this start alone, such as its time, and count in no setting."""
    words = "|".join([*map(re.escape, sorted(passing, key=len, reverse=True)), _TEMPORARY])
    mask = functools.partial(re.compile(rf"(?<![^\W_])({words})(?![^\W_])").sub, "*")
    settings = {}
    for group, value in groups.items():
        plain = _plain(value, mask, 0)
        entries = _flatten(group, plain) if isinstance(plain, dict) and plain else {}
        is_listed = 0 < len(entries) <= _MOST_SETTINGS and sum(map(len, map(ascii, entries))) < 8000
        settings[group] = "" if is_listed or plain == {} else digest(plain)
        settings |= {name: digest(item) for name, item in entries.items() if is_listed}
    names = [kind.__qualname__ for kind in classes]
    return Run(digest([names, settings], 16), names, settings)


def command_words(words: Sequence[str]) -> list[str]:
    """A command line without the options that a restart may change, as ``--name value`` or as ``name=value``."""
    kept, is_value = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        is_free = bool((equals or word.startswith("--")) and _is_free(name.lstrip("-+")))
        if not is_free and (not is_value or equals or word.startswith("--")):
            kept.append(word)
        is_value = is_free and not equals
    return kept


def digest(value: Any, length: int = 6) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:length]


# What a start is described by


def job_ids() -> list[str]:
    return [value for name in ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID") if (value := os.environ.get(name))]


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def machine_words() -> set[str]:
    """The host's names and the job's ids, less short numbers and plain words, which a setting may hold by chance."""
    hosts = {name for name in (socket.gethostname(), socket.gethostname().partition(".")[0]) if not name.isalpha()}
    return {word for word in (*hosts, *job_ids()) if len(word) > 4}


def launch_settings() -> dict[str, Any]:
    # The job's ids themselves are among the passing words.
    return {"command": _command(), "job": digest(job_ids()), "restarts": os.environ.get("SLURM_RESTART_COUNT", "0")}


def kept_arguments(owner: object) -> dict[str, Any]:
    """Not every class saves its hyperparameters, but most keep them, as in ``self.lr = lr``."""
    makers = filter(inspect.isfunction, (vars(kind).get("__init__") for kind in type(owner).__mro__))
    names = {name for maker in makers for name in inspect.signature(maker).parameters}
    return {name: value for name, value in vars(owner).items() if name in names}


def model_settings(module: nn.Module) -> dict[str, Any]:
    kinds = [(type(layer).__name__, _options(layer)) for layer in module.modules() if layer is not module]
    shapes = [tuple(weight.shape) for weight in module.parameters() if not is_lazy(weight)]
    return {**kept_arguments(module), "layers": digest([kinds, shapes])}


def loader_settings(source: Any) -> dict[str, Any]:
    if not isinstance(source, DataLoader):
        return {}
    dataset: Any = source.dataset
    found: dict[str, Any] = {"class": type(dataset), "subset": dataset.indices if isinstance(dataset, Subset) else None}
    if not isinstance(dataset, IterableDataset):  # whose length may depend on the number of ranks
        with suppress(TypeError, NotImplementedError):
            found["size"] = len(dataset)
    return found


def _options(layer: nn.Module) -> list[Any]:
    """Those that no weight's shape shows. A list of our own, since torch's change with its releases."""
    values = map(vars(layer).get, ("p", "dropout", "num_heads", "stride", "dilation", "label_smoothing"))
    return [value for value in values if value is not None and isinstance(value, int | float | tuple)]


def _command() -> dict[str, Any]:
    if "ipykernel" in sys.modules:  # its arguments name the connection
        return {}
    hydra = sys.modules.get("hydra.core.hydra_config")
    if hydra is not None and hydra.HydraConfig.initialized():  # the jobs of a sweep share one command line
        config = hydra.HydraConfig.get()
        return {
            "script": config.job.name,
            "arguments": command_words([config.job.config_name or "", *config.overrides.task]),
        }
    script, *arguments = sys.argv or [""]
    return {
        "script": os.path.basename(script),
        "arguments": command_words(arguments),
        "array_task": os.environ.get("SLURM_ARRAY_TASK_ID"),
    }


# From settings to digests


def _is_free(name: str) -> bool:
    return bool(_FREE.fullmatch(name.rpartition(".")[2].replace("-", "_").lower()))


def _flatten(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        return {name: value}
    return {path: leaf for key, item in value.items() for path, leaf in _flatten(f"{name}.{key}", item).items()}


def _plain(value: Any, mask: Callable[[str], str], depth: int) -> Any:
    """What is the same of ``value`` in every process, and after a checkpoint has held it."""
    inner = functools.partial(_plain, mask=mask, depth=depth + 1)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        return inner(value.item())
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str | os.PathLike):
        return mask(str(value))
    if depth < _MOST_DEPTH and not isinstance(value, type):
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            value = vars(value)
        elif dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        elif isinstance(value, functools.partial):
            value = {"function": value.func, "arguments": value.args, **value.keywords}
        is_config = type(value).__module__.startswith("omegaconf")  # other containers may load what is asked for
        if not is_config and not isinstance(value, dict | tuple) and _holds_settings(value):
            value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        if (isinstance(value, dict) or (is_config and isinstance(value, Mapping))) and len(value) <= _MOST_ITEMS:
            return {str(key): inner(_item(value, key)) for key in sorted(value, key=str) if not _is_free(str(key))}
        if isinstance(value, list | tuple | range) or (is_config and isinstance(value, Sequence)):
            return [inner(_item(value, index)) for index in range(0, len(value), len(value) // _MOST_ITEMS + 1)]
        if isinstance(value, set | frozenset) and len(value) <= _MOST_ITEMS:
            return sorted(map(inner, value), key=ascii)
    return (value if isinstance(value, type) or inspect.isroutine(value) else type(value)).__qualname__


def _holds_settings(value: Any) -> bool:
    return hasattr(value, "__dict__") and any(_HOLDS_SETTINGS.fullmatch(kind.__name__) for kind in type(value).__mro__)


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except Exception:  # a config's missing value or broken reference, which the run may never read
        return None
