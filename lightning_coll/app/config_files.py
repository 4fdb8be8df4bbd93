"""Lets Hydra read the user's config folder, in whatever encoding its files were saved."""

import functools
import io
import re
import sys
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from lightning_coll.app.mistakes import later_rank
from lightning_coll.errors import ConfigError
from lightning_coll.local.encoding import guess_encoding

_PACKAGE = re.compile(r"(?:[ \t]*(?:#.*|---)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_KEY = re.compile(r"^[ \xa0-]*[\w./@]+:\xa0?", re.MULTILINE)  # pasted from a web page, it has no-break spaces


class TextConfigSource(FileConfigSource):
    """Hydra's own source takes UTF-8 only, and misses a ``# @package`` line behind a byte-order mark or a comment."""

    @staticmethod
    def scheme() -> str:
        return "text"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = _text_of(path)
        stream = io.StringIO(_KEY.sub(lambda key: key[0].replace("\xa0", " "), text))
        stream.name = str(path)  # for the YAML parser's errors
        package = _PACKAGE.match(text)
        return ConfigResult(
            self.provider, self.full_path(), OmegaConf.load(stream), {"package": package and package[1]}
        )


class UserFolder(SearchPathPlugin):
    """Puts the user's folder before ours, so that no file of theirs is hidden by one of the same name."""

    folder: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder is not None:
            search_path.prepend("user", f"text://{self.folder}", SearchPathQuery(provider="main"))


def search_first(folder: Path | None) -> None:
    """Have Hydra look in ``folder`` before it looks at our configs."""
    UserFolder.folder = folder
    Plugins.instance().register(TextConfigSource)
    Plugins.instance().register(UserFolder)


def _text_of(path: Path) -> str:
    encoding = guess_encoding(path.read_bytes())
    if encoding is None:
        raise ConfigError(f"{path} does not look like text. Save it as UTF-8.")
    if not encoding.startswith(("ascii", "utf")) and not later_rank():
        _tell_guess(path, encoding)
    return path.read_text(encoding).removeprefix("\ufeff")


@functools.cache  # Hydra reads each file several times
def _tell_guess(path: Path, encoding: str) -> None:
    print(f"Reading {path} as {encoding}. If that is wrong, save it as UTF-8.", file=sys.stderr)
