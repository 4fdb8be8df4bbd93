"""A ``RandomSampler`` with more samples than fit in memory, as in ``num_samples=int(1e10)``."""

from typing import Any

import torch

_BLOCK = 2**16


class LongDraw:
    """``count`` numbers below ``size``, drawn a block at a time as they are asked for. It supports only slices."""

    def __init__(self, size: int, count: int, replacement: bool, key: int, first: int = 0) -> None:
        self._size, self._count, self._replacement, self._key, self._first = size, count, replacement, key, first
        self._block = _BLOCK if replacement else size
        self._held: tuple[int, torch.Tensor] | None = None

    def __len__(self) -> int:
        return max(self._count - self._first, 0)

    def __getitem__(self, part: slice) -> Any:
        """A list, or for a slice without an end another draw."""
        at = self._first + part.start
        if part.stop is None:
            return LongDraw(self._size, self._count, self._replacement, self._key, at)
        end = min(self._first + part.stop, self._count)
        numbers: list[int] = []
        while (missing := end - at - len(numbers)) > 0:
            block, offset = divmod(at + len(numbers), self._block)
            numbers += self._drawn(block)[offset : offset + missing].tolist()
        return numbers

    def _drawn(self, block: int) -> torch.Tensor:
        if self._held is None or self._held[0] != block:
            generator = torch.Generator().manual_seed((self._key + block) % 2**64)
            if self._replacement:
                self._held = block, torch.randint(self._size, (_BLOCK,), generator=generator, device="cpu")
            else:
                self._held = block, torch.randperm(self._size, generator=generator, device="cpu")
        return self._held[1]
