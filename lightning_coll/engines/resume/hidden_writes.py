"""Finds the weights that user code changes through ``.data``, which no version counter shows.

Reading every weight in every step would cost too much. So all are read now and then, before and during that code, and
from then on those that it was seen to change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_coll.engines.resume.rollback import has_words, word_sums


class Reading:
    """The sums of some tensors at one moment. Only ``changed`` waits for a device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(filter(has_words, tensors))
        self._first = self._sums()
        self._has_differed = torch.zeros_like(self._first, dtype=torch.bool)

    def _sums(self) -> Tensor:
        sums = word_sums(self._tensors)
        return torch.stack([one.to(sums[0].device) for one in sums]) if sums else torch.zeros(0)

    def _differs(self) -> Tensor:
        now = self._sums()
        if now.shape != self._first.shape:  # one was emptied
            return torch.ones_like(self._has_differed)
        return now.to(self._first.device) != self._first

    def look(self) -> None:
        """Code that perturbs the weights for a second backward pass has put them back by the end of the step."""
        self._has_differed = self._has_differed | self._differs()

    def changed(self) -> dict[int, Tensor]:
        """By id, those that differed at some ``look``."""
        return {id(one): one for one, has in zip(self._tensors, self._has_differed.tolist(), strict=True) if has}

    def covers(self, ids: set[int]) -> bool:
        return ids.issubset(map(id, self._tensors))

    def holds(self) -> bool:
        return not self._differs().any()


class HiddenWrites:
    """It keeps each place in the loop apart, such as the forward pass and each hook."""

    def __init__(self) -> None:
        self._written: dict[str, dict[int, Tensor]] = {}
        self._probes: list[tuple[str, Reading]] = []
        self._place = ""
        self._reading: Reading | None = None

    def settle(self) -> None:
        """Take in what the probes have found. It waits for the device."""
        while self._probes:
            place, reading = self._probes.pop()
            if changed := reading.changed():
                self._written[place] = changed | self._written.get(place, {})

    def enter(self, place: str, tensors: Sequence[Tensor], probe: bool) -> None:
        self._place, self._reading = place, None
        if probe:
            self._reading = Reading(tensors)
            self._probes.append((place, self._reading))
        elif written := self._written.get(place):
            self._reading = Reading([one for one in tensors if id(one) in written])

    def look(self) -> None:
        """During a probe."""
        if self._reading is not None:
            self._reading.look()

    def are_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """Since ``enter``, as far as is known. False too if one is written there, and that was found out only now."""
        self.settle()
        written = self._written.get(self._place, {}).keys() & map(id, tensors)
        return self._reading.covers(written) and self._reading.holds() if self._reading else not written
