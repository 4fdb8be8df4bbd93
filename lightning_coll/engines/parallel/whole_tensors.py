"""Hands whole tensors to their owners for the length of a step, for optimizers such as Muon and Adafactor.

Gradients are summed and weights gathered in equal shards, as for any optimizer. In between, one all-to-all per bucket
brings each gradient from the shards to its owner, and another takes the new weights back. So no rank's part is padded
to another's, and a rank sends and receives only its shard and its own tensors, however few those are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.layout import ALIGNMENT
from lightning_coll.engines.parallel.owners import Owners, Route

_Counts = tuple[list[int], list[int]]


class WholeTensors:
    """One step is ``open`` for each bucket, ``narrow_groups``, the optimizer's step, ``give_back`` and ``restore``.

    Unless ``in_place``, an owner leaves the weights outside its shard as they were, for a gather that sends changes.
    """

    def __init__(self, buckets: Sequence[Bucket], owners: Owners, comm: Communicator, in_place: bool) -> None:
        self._comm, self._in_place = comm, in_place
        self._others = {param for param, rank in owners.items() if rank != comm.rank}
        self._routes: dict[Bucket, Route | None] = {}
        self._own: dict[Bucket, list[int]] = {}
        for bucket in buckets:
            by_position = {i: owners[param] for i, param in enumerate(bucket.params) if param in owners}
            self._routes[bucket] = Route.of(bucket.layout, by_position, comm.rank)
            self._own[bucket] = [i for i, rank in by_position.items() if rank == comm.rank]
        # The current step
        self._lent: list[tuple[Bucket, Route, list[Tensor], list[Tensor]]] = []
        """For each bucket, the pieces of this rank's shard that await new values, and its own tensors."""
        self._data: list[tuple[Tensor, Tensor, Tensor]] = []
        """Each own parameter, the memory that it is to update, and what it pointed at before."""
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def open(
        self, bucket: Bucket, weights: Tensor | None, gradients: Sequence[Tensor | None], gradient_shard: Tensor | None
    ) -> None:
        """Go on from parameters that point at this rank's pieces of them. Collective.

        Args:
            bucket: The next one, in the same order on all ranks.
            weights: The bucket's flat weights. None if the pieces are masters, which then have to be fetched too.
            gradients: Each parameter's whole gradient, a stand-in for it, or None if it has none.
            gradient_shard: This rank's shard of the gradients, unless they are whole.
        """
        params, route = bucket.params, self._routes[bucket]
        for param in self._others.intersection(params):
            param.grad = None
        values: dict[int, Tensor] = {}
        fetched: dict[int, Tensor] = {}
        if route is not None:
            pieces = _pieces(bucket, route, bucket.dtype if weights is None else weights.dtype)
            if weights is None:
                values = self._fetch(bucket, route, pieces)
            else:
                values = {i: weights[(span := bucket.layout.span(i)).start : span.stop] for i in route.arrivals}
                values = values if self._in_place else {i: value.clone() for i, value in values.items()}
            self._lent.append((bucket, route, pieces, list(values.values())))
            if gradient_shard is not None:
                fetched = self._fetch(bucket, route, [gradient_shard[piece] for piece in route.pieces.values()])
        for i in self._own[bucket]:
            param, before = params[i], params[i].data
            if i in values:
                param.data = bucket.shaped(i, values[i])
                param.grad = bucket.shaped(i, fetched[i]) if i in fetched and gradients[i] is not None else gradients[i]
            self._data.append((param, param.data, before))

    def _fetch(self, bucket: Bucket, route: Route, pieces: list[Tensor]) -> dict[int, Tensor]:
        received = torch.empty(route.arriving, dtype=bucket.dtype, device=bucket.device)
        self._trade(bucket, received, pieces, (route.from_shards, route.to_owners))
        return {i: received[place] for i, place in route.arrivals.items()}

    def _trade(self, bucket: Bucket, received: Tensor, flats: list[Tensor], counts: _Counts) -> None:
        sent = flats[0] if len(flats) == 1 else torch.cat(flats) if flats else received.new_empty(0)
        self._comm.trade(received, sent, *counts, f"whole tensors of {bucket.label}").wait()

    def narrow_groups(self, optimizer: Optimizer) -> None:
        """Hide the other ranks' parameters: many a Muon makes up a zero gradient for a parameter that has none."""
        for group in optimizer.param_groups:
            lists = {key: group[key] for key in ("params", "param_names") if key in group}
            kept = [n for n, param in enumerate(group["params"]) if param not in self._others]
            self._groups.append((group, lists))
            group.update({key: [items[n] for n in kept] for key, items in lists.items()})

    def give_back(self) -> None:
        """Write the new values into the ranks' pieces. Collective."""
        for param, data, _ in self._data:
            if param.data_ptr() != data.data_ptr():  # by param.data = ...
                data.copy_(param)
        for bucket, route, pieces, values in self._lent:
            received = pieces[0].new_empty(route.leaving)
            self._trade(bucket, received, values, (route.to_owners, route.from_shards))
            torch._foreach_copy_(pieces, received.split([piece.numel() for piece in pieces]))

    def restore(self) -> None:
        """Undo ``open`` and ``narrow_groups``, also after a step that raised."""
        for group, lists in self._groups:
            group.update(lists)
        for param, _, before in self._data:
            param.data = before
        self._lent, self._data, self._groups = [], [], []


def _pieces(bucket: Bucket, route: Route, dtype: torch.dtype) -> list[Tensor]:
    """What the leaving parameters point at, with fillers that keep each tensor aligned at its owner."""
    filler = torch.zeros(ALIGNMENT * len(route.pieces), dtype=dtype, device=bucket.device)
    pieces = []
    for n, (i, place) in enumerate(route.pieces.items()):
        pieces.append(bucket.in_memory_order(i, bucket.params[i].data))
        if gap := place.stop - place.start - len(bucket.owned[i]):
            pieces.append(filler[n * ALIGNMENT : n * ALIGNMENT + gap])
    return pieces or [filler]
