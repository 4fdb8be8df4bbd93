"""One value of ``${now:...}`` for every process of a job."""

from dataclasses import dataclass, field
from datetime import datetime

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

_pinned: "Clock | None" = None


@dataclass
class Clock:
    """A moment, and the patterns that were resolved before the clock stopped at it. Both survive JSON."""

    moment: str = field(default_factory=lambda: datetime.now().isoformat())
    resolved: list[tuple[list[str], str]] = field(default_factory=list)

    @classmethod
    def read(cls, *configs: DictConfig) -> "Clock":
        """The time as ``configs`` have seen it."""
        seen = [(list(key), value) for config in configs for key, value in OmegaConf.get_cache(config)["now"].items()]
        return cls((_pinned or cls()).moment, seen)

    def pin(self, *configs: DictConfig) -> None:
        """Make this the time in ``configs``, and in every config that has not asked yet."""
        global _pinned
        _pinned = self
        moment = datetime.fromisoformat(self.moment)
        OmegaConf.register_new_resolver("now", lambda pattern: moment.strftime(pattern), use_cache=True, replace=True)
        for config in configs:
            OmegaConf.get_cache(config)["now"] = {tuple(key): value for key, value in self.resolved}


def unpin() -> None:
    """Let the clock run again."""
    global _pinned
    _pinned = None
    setup_globals()
