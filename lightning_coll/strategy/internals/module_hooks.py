"""Runs code around the module's hooks. The profiler is told of each call, so the module itself stays untouched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_coll.strategy.patches import Patches

Action = Callable[[], None]


class _Rule(NamedTuple):
    ending: str
    before: Action | None
    after: Action | None


def around_module_hooks(
    trainer: Trainer, patches: Patches, ending: str, before: Action | None = None, after: Action | None = None
) -> None:
    """Applies to the hooks whose names have this ``ending``. A later call's actions enclose an earlier one's."""
    profiler = trainer.profiler  # type: ignore[attr-defined]
    if not isinstance(profiler.profile, _Profile):
        patches.set(profiler, "profile", _Profile(profiler))
    profiler.profile.add(_Rule(ending, before, after))


class _Profile:
    """Stands in for ``profiler.profile``, which is called some twenty times in each step."""

    def __init__(self, profiler: Any) -> None:
        self._profiler, self._original = profiler, profiler.profile
        self._rules: list[_Rule] = []
        self._by_action: dict[str, list[_Rule]] = {}

    def __reduce__(self) -> tuple:
        return getattr, (self._profiler, "profile")

    def add(self, rule: _Rule) -> None:
        self._rules.append(rule)
        self._by_action.clear()

    def __call__(self, action_name: str) -> Any:
        rules = self._by_action.get(action_name)
        if rules is None:
            is_hook = action_name.startswith("[LightningModule]")
            rules = self._by_action[action_name] = [
                r for r in self._rules if is_hook and action_name.endswith(r.ending)
            ]
        return self._around(action_name, rules) if rules else self._original(action_name)

    @contextmanager
    def _around(self, action_name: str, rules: list[_Rule]) -> Iterator[Any]:
        for rule in reversed(rules):
            if rule.before is not None:
                rule.before()
        with self._original(action_name) as name:
            yield name
        for rule in rules:
            if rule.after is not None:
                rule.after()
