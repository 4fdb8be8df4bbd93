"""Lets Hydra read the user's config folder, as editors save its files."""

import glob
import io
import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from lightning_coll.errors import ConfigError

_PACKAGE = re.compile(r"(?:[ \t]*(?:#.*|---)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_KEY = re.compile(r"^[ \xa0-]*[\w./@]+:\xa0?", re.MULTILINE)  # pasted from a web page, it has no-break spaces


class TextConfigSource(FileConfigSource):
    """Hydra's own source takes ``.yaml`` only, and misses ``# @package`` behind a byte-order mark or a comment."""

    @staticmethod
    def scheme() -> str:
        return "text"

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path, *others = self._files(config_path)
        if others:
            raise ConfigError(f"Both {path} and {others[0]} could be the config {config_path!r}. Rename one of them.")
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise ConfigError(f"{path} is not UTF-8: {error}. Save it as UTF-8.") from None
        stream = io.StringIO(_KEY.sub(lambda key: key[0].replace("\xa0", " "), text))
        stream.name = str(path)  # for the YAML parser's errors
        package = _PACKAGE.match(text)
        return ConfigResult(
            self.provider, self.full_path(), OmegaConf.load(stream), {"package": package and package[1]}
        )

    def _files(self, config_path: str) -> list[Path]:
        """The file of that name, or else those that have a YAML suffix after it."""
        named = Path(self.path, config_path)
        found = named.parent.glob(f"{glob.escape(named.name)}*")
        files = [file for file in found if file.suffix.lower() in (".yaml", ".yml") and file.is_file()]
        return sorted(file for file in files if named.name in (file.name, file.stem))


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
