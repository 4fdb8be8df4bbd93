"""Reads the callbacks' arguments as the strategy reads its options."""

from typing import Any

from lightning_coll.errors import ConfigError
from lightning_coll.strategy.readers import Expected, Reader


def read_argument(callback: object, name: str, value: Any, reader: Reader) -> Any:
    """Return ``value`` as ``reader`` takes it, or raise an error that names the callback and the argument."""
    try:
        return reader(value)
    except Expected as expected:
        raise ConfigError(f"{type(callback).__name__}({name}={value!r}): expected {expected}") from None
