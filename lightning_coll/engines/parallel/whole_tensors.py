"""Hands whole tensors to their owners for the length of a step, for optimizers such as Muon and Adafactor.

Gradients are summed and weights gathered in equal shards, as for any optimizer. In between, all-to-alls bring each
gradient from the shards to its owner, and take the new weights back. So no rank's part is padded to another's, and a
rank sends and receives only its shards and its own tensors, however few those are.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.refusal import refusing_collectives
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.routes import Route, plan
from lightning_coll.engines.parallel.shardable import needs_whole_tensors
from lightning_coll.errors import ConfigError
from lightning_coll.process.call_site import user_line
from lightning_coll.ranks import get_global_rank


class Held(NamedTuple):
    """What this rank has of a bucket in a step."""

    shard: Tensor
    """Its shard of the values to update."""
    weights: Tensor | None
    """All of them, unless they are masters."""
    gradients: Sequence[Tensor | None]
    """Each parameter's whole gradient, a placeholder for it, or None if it has none."""
    gradient_shard: Tensor | None
    """None if the gradients are whole, or if there are none."""


class WholeTensors:
    """One step is ``borrow``, the optimizer's step, ``give_back`` and ``restore``.

    Unless ``in_place``, an owner leaves the weights outside its shard as they were, for a gather that sends changes.
    """

    def __init__(
        self, buckets: Sequence[Bucket], owners: Mapping[Tensor, int], comm: Communicator, in_place: bool
    ) -> None:
        self._comm, self._in_place = comm, in_place
        self._others = {p for bucket in buckets for p in bucket.params if owners.get(p, comm.rank) != comm.rank}
        self._routes = plan(buckets, owners, comm.rank, comm.size)
        # The current step
        self._borrowed: list[tuple[Route, list[Tensor], list[Tensor]]] = []
        """The pieces of this rank's shards that await new values, and its own tensors."""
        self._data: list[tuple[Tensor, Tensor]] = []
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._in_step = ExitStack()

    def borrow(self, optimizer: Optimizer, held: Mapping[Bucket, Held]) -> None:
        """Go on from parameters that point at this rank's pieces, to whole ones on their owners alone. Collective."""
        for route in self._routes:
            pieces = [held[bucket].shard[piece] for bucket, piece in route.pieces] or [held[route.buckets[0]].shard[:0]]
            values = self._values(route, held, pieces)
            self._borrowed.append((route, pieces, values))
            for (bucket, i), value, gradient in zip(route.own, values, self._gradients(route, held), strict=True):
                param = bucket.params[i]
                self._data.append((param, param.data))
                param.data = bucket.shaped(i, value)
                param.grad = gradient
        for param in self._others:
            param.grad = None
        # That is not enough: many a Muon makes up a zero gradient for a parameter that has none.
        for group in optimizer.param_groups:
            lists = {key: value for key, value in group.items() if _is_per_parameter(value, group)}
            kept = [n for n, param in enumerate(group["params"]) if param not in self._others]
            self._groups.append((group, lists))
            group.update({key: [items[n] for n in kept] for key, items in lists.items()})
        if not needs_whole_tensors(optimizer):  # torch's own keep quiet
            self._in_step.enter_context(refusing_collectives(partial(_refusal, optimizer)))

    def _values(self, route: Route, held: Mapping[Bucket, Held], pieces: list[Tensor]) -> list[Tensor]:
        if held[route.buckets[0]].weights is None:
            return self._fetch(route, pieces)
        values = []
        for (bucket, i), size in zip(route.own, route.own_sizes, strict=True):
            weights = held[bucket].weights
            assert weights is not None
            values.append(weights.narrow(0, bucket.layout.offsets[i], size))
        return values if self._in_place else [value.clone() for value in values]

    def _gradients(self, route: Route, held: Mapping[Bucket, Held]) -> list[Tensor | None]:
        gradients = [held[bucket].gradients[i] for bucket, i in route.own]
        if all(held[bucket].gradient_shard is None for bucket in route.buckets):
            return gradients
        pieces = [
            bucket.zeros(piece.stop - piece.start) if (shard := held[bucket].gradient_shard) is None else shard[piece]
            for bucket, piece in route.pieces
        ]
        fetched = self._fetch(route, pieces or [route.buckets[0].zeros(0)])
        triples = zip(route.own, gradients, fetched, strict=True)
        return [None if placeholder is None else bucket.shaped(i, flat) for (bucket, i), placeholder, flat in triples]

    def _fetch(self, route: Route, pieces: list[Tensor]) -> list[Tensor]:
        return self._trade(pieces, route.to_owners, route.own_sizes, route.from_shards)

    def _trade(self, flats: list[Tensor], outgoing: list[int], sizes: list[int], incoming: list[int]) -> list[Tensor]:
        """Send ``flats``, joined. Return what comes, cut into ``sizes``."""
        sent = flats[0] if len(flats) == 1 else torch.cat(flats)
        received = sent.new_empty(sum(sizes))
        self._comm.trade(received, sent, incoming, outgoing, "whole tensors and their owners").wait()
        return list(received.split(sizes))

    def give_back(self) -> None:
        """Write the new values into the shards. Collective."""
        self._in_step.close()
        for route, pieces, values in self._borrowed:
            sizes = [piece.numel() for piece in pieces]
            news = self._trade(values or [pieces[0][:0]], route.from_shards, sizes, route.to_owners)
            torch._foreach_copy_(pieces, news)

    def restore(self) -> None:
        """Undo ``borrow``, also after a step that raised."""
        self._in_step.close()
        for group, lists in self._groups:
            group.update(lists)
        for param, data in self._data:
            param.data = data
        self._borrowed, self._data, self._groups = [], [], []


def _is_per_parameter(value: Any, group: Mapping[str, Any]) -> bool:
    """As ``param_names`` is. Up to three numbers are a setting, such as ``betas``, whatever the group's length."""
    if not isinstance(value, list | tuple) or len(value) != len(group["params"]):
        return False
    numbers = (isinstance(x, float | int | None) or (isinstance(x, Tensor) and x.numel() == 1) for x in value)
    return value is group["params"] or len(value) > 3 or not all(numbers)


def _refusal(optimizer: Optimizer) -> ConfigError:
    return ConfigError(
        f"Rank {get_global_rank()}: {type(optimizer).__name__} communicates in its step at {user_line()}, where each "
        "rank has other tensors. Use its single-device version, which is then sharded for you, or take the class out "
        "of whole_tensor_optimizers."
    )
