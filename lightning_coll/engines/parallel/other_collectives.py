"""Keeps buckets out of the way of other collectives inside backward, such as SyncBatchNorm's.

A backend pairs collectives by their order. Ranks that use different parameters fill their buckets at different
moments, so a bucket may leave only after the pass's last other collective. How many there are is learnt from earlier
passes, by the backends' own counters, which see every caller.
"""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_coll.engines.parallel.autograd import nodes_of
from lightning_coll.process.garbage import collector_paused

_COLLECTIVE = re.compile(r"all_?(reduce|gather|to)|reduce_?scatter|^_reduce|^dist(ributed)?$|c10d", re.IGNORECASE)


def _launched() -> int:
    """A count of the collectives that this process has started, in all groups."""
    total = 0
    for group in dist.distributed_c10d._world.pg_map:
        try:
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except RuntimeError:  # a backend that does not count
            continue
    return total


class OtherCollectives:
    """One pass is ``begin_forward``, ``begin_backward``, any ``own`` launches, and ``end_backward``."""

    def __init__(self) -> None:
        self.in_last_backward: int | None = None
        self._by_forward: dict[tuple[int, int], int] = {}
        """The most that a pass has started, by its number within the batch and by how many came before it."""
        self._kind = (0, 0)
        self._expected = 0.0
        self._mark, self._own = _launched(), 0

    def count(self) -> int:
        """Rises with each collective that is not ``own``."""
        return _launched() - self._own

    def begin_forward(self) -> None:
        self._kind, self._mark = (0, 0), _launched()

    def begin_backward(self, loss: Tensor | None, holding_is_free: bool) -> None:
        """A pass of a new kind holds its buckets to the end. Where that costs memory, only on a sign of need."""
        now = _launched()
        self._kind, self._mark = (self._kind[0] + 1, now - self._mark), now
        if self._kind in self._by_forward:
            self._expected = self._by_forward[self._kind]
        else:
            holds = holding_is_free or any(self._by_forward.values()) or _may_communicate(loss, self._kind[1] > 0)
            self._expected = math.inf if holds else 0

    def are_over(self) -> bool:
        if self._expected and _launched() - self._mark >= self._expected:
            self._expected = 0
        return not self._expected

    @contextmanager
    def own(self) -> Iterator[None]:
        before = _launched()
        yield
        launched = _launched() - before
        self._mark, self._own = self._mark + launched, self._own + launched

    def end_backward(self) -> None:
        self.in_last_backward = _launched() - self._mark
        self._by_forward[self._kind] = max(self.in_last_backward, self._by_forward.get(self._kind, 0))


@collector_paused()
def _may_communicate(loss: Tensor | None, forward_did: bool) -> bool:
    """Whether the backward code of some node names a collective, or cannot be seen after a forward pass with one."""
    for node in {(type(node), node.name()): node for node in nodes_of(loss)}.values():
        if _names_collective(node) or (forward_did and node.name() == "CheckpointFunctionBackward"):
            return True
    return False


@collector_paused()
def last_own_nodes(loss: Tensor) -> list[Any]:
    """The nodes of ``loss``'s graph after which this rank's gradient meets those of others, through a collective."""
    kinds = defaultdict(list)
    for node in nodes_of(loss):
        kinds[type(node), node.name()].append(node)
    stack = [node for nodes in kinds.values() if _names_collective(nodes[0]) for node in nodes]
    shared = set()
    while stack:
        if (node := stack.pop()) is not None and node not in shared:
            shared.add(node)
            stack += [child for child, _ in node.next_functions]
    own = [node for nodes in kinds.values() for node in nodes if node not in shared] if shared else []
    return [node for node in own if any(child in shared for child, _ in node.next_functions)]


def _names_collective(node: Any) -> bool:
    if node.name() == "_DDPSinkBackward":  # torch's wrapper: it names its own exchange, which comes after the pass
        return False
    function = getattr(node, "_forward_cls", None)
    code = function and getattr(inspect.unwrap(function.backward), "__code__", None)
    return any(map(_COLLECTIVE.search, [node.name(), *(code.co_names if code else ())]))
