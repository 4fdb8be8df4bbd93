"""A user's mistake as a few lines, said once, with the nearest valid name."""

import difflib
import sys
import sysconfig
import textwrap
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException, ValidationError

from lightning_coll.errors import CheckpointError, ConfigError, NonFiniteError
from lightning_coll.process.env_values import conceal
from lightning_coll.process.placement import read_placement

EXIT_CODE = 2
SELF_EXPLAINING = (ConfigError, CheckpointError, NonFiniteError)
_GROUPS = ("recipe", "model", "data", "strategy", "trainer", "callbacks")
_GRACE_S = 15


@contextmanager
def reported(wants_tracebacks: bool) -> Iterator[None]:
    """End the process with the message, and no traceback, of a mistake made in the block."""
    try:
        yield
    except SELF_EXPLAINING as error:
        if wants_tracebacks:
            raise
        where = ""
        if rank := later_rank():
            # Most mistakes are the same on every rank. Then the first one speaks, and its launcher ends this one.
            time.sleep(_GRACE_S)
            where = f" on rank {rank}"
        print(conceal(f"Error{where}: {error}"), file=sys.stderr, flush=True)
        raise SystemExit(1 if isinstance(error, NonFiniteError) else EXIT_CODE) from None


def unknown(what: str, given: str, allowed: Iterable[str], also: Iterable[str] = ()) -> str:
    """Say that ``given`` is no ``what``, what is nearest among ``allowed`` and ``also``, and what is allowed."""
    allowed = list(allowed)
    prefix, _, last = given.rpartition(".")
    names = {name.rpartition(".")[2].lower(): name for name in [*also, *allowed]}
    nearest = [names[name] for name in difflib.get_close_matches(last.lower(), names, 1)]
    hint = "".join(f" Did you mean {name!r}?" for name in nearest)
    listed = ", ".join(name.removeprefix(f"{prefix}.") for name in allowed) or "none"
    return f"Unknown {what} {given!r}.{hint}\n{textwrap.fill(f'Allowed: {listed}.', 160, subsequent_indent='  ')}"


def describe(error: BaseException) -> str:
    """The message, and for an error in the user's own code its kind and its line."""
    message = str(error).strip()
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(Path(frame.filename))]
    if isinstance(error, ConfigError) or not own:
        return message
    place = f"{own[-1].filename}, line {own[-1].lineno}"
    return f"{type(error).__name__}: {message}\n  Raised in {place}. Set HYDRA_FULL_ERROR=1 for the traceback."


def _is_users(file: Path) -> bool:
    libraries = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))
    if {"site-packages", "dist-packages"} & set(file.parts) or file.name.startswith("<"):
        return False
    return not any(file.is_relative_to(library) for library in libraries)


def explain(error: BaseException) -> str:
    """Why Hydra could not compose a config, or OmegaConf could not resolve it."""
    chain = list(_causes(error))
    for cause in reversed(chain):
        if isinstance(cause, ConfigError):
            return str(cause)
        if isinstance(cause, yaml.YAMLError):
            return f"This is not valid YAML: {cause}"
        if isinstance(cause, MissingConfigException):
            return _missing_config(cause)
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            # Hydra names the file in which it met a fault.
            place = "".join(f"{str(each).partition(':')[0]}: " for each in chain[:1] if str(each).startswith("In '"))
            return place + _bad_entry(cause)
    return str(error).strip()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _missing_config(error: MissingConfigException) -> str:
    group, _, name = (error.missing_cfg_file or "").rpartition("/")
    if error.options:
        return unknown(group or "config", name, error.options)
    # Hydra gives no options for an entry of a list.
    ours = [file.stem for file in Path(str(files("lightning_coll.conf")), group).glob("*.yaml")]
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, ours, 1) if near != name)
    reason = str(error).splitlines()[0].rstrip(".")
    return f"{reason}.{hint} A config of your own is a .yaml file in the folder given with --config-dir."


def _bad_entry(error: OmegaConfBaseException) -> str:
    key, parent = str(error.full_key), error.parent_node
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and isinstance(parent, DictConfig):
        prefix = key.removesuffix(str(error.key))
        siblings = [f"{prefix}{name!s}" for name in parent if not str(name).startswith("_") and name != "hydra"]
        message = unknown("key", key, dict.fromkeys([*siblings, *(() if prefix else _GROUPS)]), _keys(parent))
        is_open = prefix and error.object_type in (dict, None)
        return f"{message}\nTo pass a key that the config does not list, write +{key}=VALUE." if is_open else message
    reason = str(error).splitlines()[0]
    return f"{key} has the wrong type: {reason}." if isinstance(error, ValidationError) else f"{key}: {reason}"


def _keys(node: Any) -> Iterator[str]:
    """The keys of the whole config's sections, for one that was given in the wrong section."""
    root = node._get_root()
    for section in _GROUPS:
        with suppress(OmegaConfBaseException):
            if isinstance(root.get(section), DictConfig):
                yield from (f"{section}.{name}" for name in root[section])


def later_rank() -> int:
    """This process's rank, or 0 if it is the first on its host."""
    with suppress(ConfigError):
        placement = read_placement()
        return placement.rank if placement.local_rank else 0
    return 0
