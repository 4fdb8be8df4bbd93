"""Rewrites a command line as people type it into one that Hydra's parsers take."""

import os
import re
from pathlib import Path

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lightning_coll.cli.versions import allow_lazy_help
from lightning_coll.engines.hydra_jobs.one_run import config_flags
from lightning_coll.errors import ConfigError


def normalize(arguments: list[str]) -> tuple[list[str], Path | None]:
    """The arguments with overrides first and paths quoted, and the folder of the user's configs if they name one."""
    allow_lazy_help()
    given, rest = config_flags(arguments)
    folder, name = _config_location(given)
    overrides = [word for word in rest if not word.startswith("-") and ("=" in word or word.startswith("~"))]
    flags = [word for word in rest if word not in overrides]
    if flags and not flags[0].startswith("-"):
        raise ConfigError(f"{flags[0]!r} is not KEY=VALUE. Put a value that has spaces in quotes. See --help.")
    if strange := get_args_parser().parse_known_args(flags)[1]:
        key, _, value = strange[0].lstrip("-").partition("=")
        raise ConfigError(f"{strange[0]} is not a flag. To set a key, write {key}={value or 'VALUE'}. See --help.")
    sweeping = "-m" in flags or "--multirun" in flags
    flags += [f"{flag}={value}" for flag, value in (("--config-dir", folder), ("--config-name", name)) if value]
    return [*(_quoted(override, sweeping) for override in overrides), *flags], folder


def _config_location(given: dict[str, str]) -> tuple[Path | None, str | None]:
    """Both of Hydra's flags for a folder add to our groups, and a config's name may be the path of its file."""
    folders = {given[flag] for flag in ("--config-dir", "--config-path") if flag in given}
    if len(folders) > 1:
        raise ConfigError("Give either --config-dir or --config-path. List further folders in hydra.searchpath.")
    name = given.get("--config-name")
    if not folders and name and (file := Path(name).expanduser()).is_file():
        folders, name = {str(file.parent)}, file.name
    if not folders:
        return None, name
    folder = Path(folders.pop()).expanduser().absolute()
    if not folder.is_dir():
        raise ConfigError(f"The config folder {folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    return folder, name


def _quoted(override: str, sweeping: bool) -> str:
    """Hydra's grammar has no place for accents or ``=`` in a bare value, and finds syntax in commas and brackets."""
    key, _, value = override.partition("=")
    is_path = bool(re.search(r"[,()\[\]{}]", value)) and os.path.exists(os.path.expanduser(value))
    if not value or (_parses(override) and not is_path):
        return override
    values = value.split(",") if sweeping and not is_path else [value]
    return f"{key}={','.join(QuotedString(each, Quote.single).with_quotes() for each in values)}"


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
