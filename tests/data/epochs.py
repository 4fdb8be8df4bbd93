"""Drives an EpochBatchIterator as the fit loop does, without a Trainer."""

import io

import torch

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.data.batch_iterator import EpochBatchIterator
from lightning_coll.engines.data.choose_source import make_source
from lightning_coll.engines.data.order import Plan
from tests.data.kit import plain


def read_epochs(loader, epochs=3, limit=1.0, start=None, shard=True, rank=0, world=1, between=None):
    """The batches of each epoch, and by (epoch, batches done) the places that a checkpoint would hold.

    Other ranks are taken to agree in every collective. A ``start`` is such a key and place; its epoch comes without the
    batches done. ``between(epoch, done)`` stands for the user's hook at the end of each batch.
    """

    def plan(epoch):
        return Plan(seed=7, epoch=epoch, rank=rank, world=world, alike=(True, True, True))

    def save(epoch, taken):
        file = io.BytesIO()
        torch.save((iterator.states(taken), iterator.tracked_states(taken), iterator.planned), file)
        places[epoch, taken or 0] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    source = make_source(loader, plan(0), 0, shard)
    source.by_batch = False
    iterator, batches, places = (
        EpochBatchIterator([source], "min_size", limit, ControlChannel((0,), None), set()),
        [],
        {},
    )
    (first_epoch, done), place = start or ((0, 0), None)
    if place:
        iterator.resume_at(done, *place)
    for epoch in range(first_epoch, epochs):
        source._tell_epoch(epoch)
        iterator.open(plan(epoch), 1, as_planned=True)
        batches.append([])
        while (batch := next(iterator, None)) is not None:
            batches[-1].append(plain(batch[0]))
            if between:
                between(epoch, iterator.read)
            if iterator.read != iterator.length:
                save(epoch, iterator.read)
            iterator.forget_before(iterator.read)
        iterator.end_epoch(whole=True)
        save(epoch + 1, None)
    iterator.close()
    return batches, places


def check_places(make_loader, at=None, reposition=None, **options):
    """Resume a new loader at each place, or at those ``at``. ``reposition(loader, epoch, done)`` is the user's."""
    whole, places = read_epochs(make_loader(), **options)
    for epoch, done in at or [key for key in places if key[0] < len(whole)]:
        loader = make_loader()
        if reposition:
            reposition(loader, epoch, done)
        rest, later = read_epochs(loader, start=((epoch, done), places[epoch, done]), **options)
        assert rest == [whole[epoch][done:], *whole[epoch + 1 :]], (epoch, done)
        if not (at or reposition) and (again := (len(whole) - 1, 1)) in later:  # a checkpoint of the resumed run
            assert read_epochs(make_loader(), start=(again, later[again]), **options)[0] == [whole[-1][1:]], (
                epoch,
                done,
            )
    return whole
