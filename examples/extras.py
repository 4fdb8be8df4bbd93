"""Imports of the recipes' optional dependencies."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from lightning_coll import ConfigError


def require(module: str, package: str, extra: str) -> ModuleType:
    """Import ``module``, or say how to install it."""
    if find_spec(module.partition(".")[0]) is None:
        raise ConfigError(
            f"This recipe needs {package}. Install it with `pip install {package}`, "
            f'or in a checkout with `pip install ".[{extra}]"`.'
        )
    return import_module(module)
