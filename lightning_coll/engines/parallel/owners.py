"""Which rank owns each tensor of an optimizer that needs whole ones."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor


class Owners(dict[Tensor, int]):
    """Each parameter's rank. It keeps that for good, and its optimizer state lies there.

    Matrices and vectors are balanced apart. A vector weighs next to nothing, so one rank would get all of them, yet
    each costs as many calls as a matrix, and under Adafactor about as much state.
    """

    def add(self, homes: Mapping[Tensor, int], world: int) -> None:
        """Give each new parameter, largest first, to the rank with the least so far.

        Among parameters of one size, each goes to its home where it can, and then does not have to travel.
        """
        by_size = defaultdict(list)
        for param in homes:
            by_size[_is_matrix(param), param.nbytes].append(param)
        for is_matrix in (True, False):
            alike = self._loads((param for param in self if _is_matrix(param) == is_matrix), world)
            queue = sorted(zip(alike, self._loads(self, world), range(world), strict=True))
            for size in sorted((size for kind, size in by_size if kind == is_matrix), reverse=True):
                room: Counter[int] = Counter()
                for _ in by_size[is_matrix, size]:
                    load, total, rank = queue[0]
                    heapq.heapreplace(queue, (load + size, total + size, rank))
                    room[rank] += 1
                self._fill(room, {param: homes[param] for param in by_size[is_matrix, size]})

    def _loads(self, params: Iterable[Tensor], world: int) -> list[int]:
        loads = [0] * world
        for param in params:
            loads[self[param]] += param.nbytes
        return loads

    def _fill(self, room: Counter[int], homes: Mapping[Tensor, int]) -> None:
        for param, home in homes.items():
            if room[home]:
                room[home] -= 1
                self[param] = home
        self.update(zip([param for param in homes if param not in self], room.elements(), strict=True))


def _is_matrix(param: Tensor) -> bool:
    return param.dim() > 1
