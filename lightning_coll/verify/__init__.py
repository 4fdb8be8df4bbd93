"""``lightning_coll.verify``: trains a user's module for a few steps in several ways, and compares the runs.

The caller's process only waits. A supervisor (``supervisor.py``) forks the processes of each run (``launch.py``), and
``checks.py`` says which runs there are. Nothing is imported from Lightning before ``build`` has told which package.
"""

from collections.abc import Callable
from typing import Any

from lightning_coll.errors import ConfigError
from lightning_coll.process import readers
from lightning_coll.verify.report import Check, Report

__all__ = ["Check", "Report", "verify"]

_STALL_S = 40.0


def verify(build: Callable[[], Any], devices: int = 2, **options: Any) -> Report:
    """Check that the strategy's promises hold for your module. Print the report, or ask its ``ok`` and ``failed``.

    Args:
        build: Returns a new module and its training loader or data module. Each process of each run calls it.
        devices: The number of ranks. They use GPUs if there is one for each, and else the CPU.
        options: Those of ``CollStrategy``, and of the Trainer, such as ``precision`` and ``callbacks``.
            ``hang_timeout_s`` defaults to 40.

    Raises:
        ConfigError: If the options, or what ``build`` returns, cannot be used.
        CollError: If ``build`` raises, or the module does not train even on one rank.
    """
    from lightning_coll.verify.supervisor import supervise

    if not callable(build) or (hasattr(build, "state_dict") and not isinstance(build, type)):
        raise ConfigError(
            f"verify takes a function that builds the module and its data, not a {type(build).__name__}. "
            "Write verify(lambda: (MyModule(), my_loader()))."
        )
    stall_s = options.pop("hang_timeout_s", None)
    stall_s = _read("hang_timeout_s", stall_s, readers.optional(readers.positive)) or _STALL_S
    return supervise(build, _read("devices", devices, readers.count), options, stall_s)


def _read(name: str, given: object, read: readers.Reader) -> Any:
    try:
        return read(given)
    except readers.Expected as expected:
        raise ConfigError(f"verify({name}={given!r}): expected {expected}") from None
