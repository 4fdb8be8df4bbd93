"""Takes a hook out of the stream of the rank's own batch, and gives it draws that all ranks share."""

from collections import Counter
from collections.abc import Callable

from lightning_coll.engines.data.streams import Key, Seeds, peek_seeds, remember_generators, seed_all, seeded_since

Place = tuple[Seeds, int, int]
"""The seeds, the epoch and the index from which the hooks' streams follow."""


class HookStreams:
    """Each hook's stream depends on the place and on the hook's name, not on what was drawn before it."""

    def __init__(self, place: Callable[[], Place]) -> None:
        self._find_place = place
        self._place: Place | None = None
        self._pinned: Place | None = None
        self._calls: Counter[str] = Counter()
        self._shared = False
        self._hook: str | None = None
        self._way_back: tuple[Callable[[], None], Key] | None = None

    def follow(self, shared: bool) -> None:
        """The generators have just been set. If they are ``shared`` by the ranks, hooks simply go on drawing."""
        self._shared, self._hook, self._way_back, self._pinned = shared, None, None, None

    def forget(self) -> None:
        """Count the hooks' calls from 0 again, even if the place stays the same."""
        self._place = None

    def pin(self) -> None:
        """Until `follow`, the streams come from the generators as the user's code has set them."""
        self._pinned = peek_seeds(), 0, 0

    def enter(self, hook: str, returns: bool) -> None:
        """Call before each owner's ``hook``. If it ``returns``, `leave` goes back to the present stream."""
        if self._shared or hook == self._hook:
            return
        place = self._pinned or self._find_place()
        if place != self._place:
            self._place = place
            self._calls.clear()
        self._hook = hook
        self._calls[hook] += 1
        key = place[0], f"{hook} {self._calls[hook]}", place[1], place[2]
        if returns:
            self._way_back = self._way_back[0] if self._way_back else remember_generators(), key
        seed_all(*key)

    def leave(self, reach: int = 0) -> None:
        """A hook that has seeded a generator means that for what follows. ``reach`` is that of ``seeded_since``."""
        way_back, self._way_back, self._hook = self._way_back, None, None
        if way_back is None:
            return
        if seeded_since(*way_back[1], reach):
            self.pin()
        else:
            way_back[0]()
