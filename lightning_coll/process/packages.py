"""Lightning is one source under two sets of names, and so is what we build on it.

Our modules are written against ``lightning``. For ``pytorch_lightning`` and ``lightning_fabric``, the same files are
loaded once more as twins, with their import statements redirected. The engines and all below them are shared, so state
that must be single in a process belongs there. Code that goes by a module's name must ask `source_name` first.
"""

import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

_TWINS = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "lightning_coll.fabric": "lightning_coll.lightning_fabric",
    **{
        f"lightning_coll.{name}": f"lightning_coll.pytorch_lightning.{name}"
        for name in ("strategy", "callbacks", "cli", "examples")
    },
}
_SOURCES = {twin: source for source, twin in _TWINS.items()}
_IMPORT = re.compile(r"^([ \t]*(?:from|import) )([\w.]+)", re.MULTILINE)


def twin_name(name: str) -> str:
    """The dotted ``name`` as a program on ``pytorch_lightning`` or ``lightning_fabric`` spells it."""
    return _renamed(name, _TWINS)


def source_name(name: str) -> str:
    """The dotted ``name`` as a program on ``lightning`` spells it."""
    return _renamed(name, _SOURCES) if "lightning" in name else name


def package_of(thing: object) -> str:
    """The top-level package that defines a class or function. All of Lightning's names give ``"lightning"``."""
    return source_name(str(getattr(thing, "__module__", ""))).partition(".")[0]


def serve_twins() -> None:
    """Make the twins importable."""
    sys.meta_path.insert(0, _TwinFinder())


def _renamed(name: str, names: Mapping[str, str]) -> str:
    for old, new in names.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


class _TwinFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("lightning_coll.") or (source := source_name(name)) == name:
            return None
        # Asking for a deeper module by its source name would import its parent, and with that `lightning`.
        found = importlib.util.find_spec(source) if name in _SOURCES else PathFinder.find_spec(name, path)
        if found is None or found.origin is None:
            return None
        return importlib.util.spec_from_file_location(name, found.origin, loader=_TwinLoader(name, found.origin))


class _TwinLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Lines keep their file and number. The bytecode cache is the source module's, so it is not used."""
        text = _IMPORT.sub(lambda match: match[1] + twin_name(match[2]), self.get_source(fullname) or "")
        return compile(text, self.path, "exec", dont_inherit=True)
