"""Who writes a rescue checkpoint, what stands in for a lost rank's own state, and what all that costs a step."""

import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.comm.groups import groups
from lightning_coll.engines.resume.rescue_plan import Moment, Offer, Refusal, choose
from lightning_coll.engines.resume.rollback import Irreversible, Notes, Rollback
from lightning_coll.engines.resume.stand_ins import Gone, StandIns, flatten, unflatten
from tests.data.kit import Model, fit, rank, shuffled
from tests.harness import run_ranks


def at(updates, passed=0, **fields):
    return Offer(moment=Moment(updates, passed), step=updates, **fields)


TORN = at(4, problem="stopped inside the update")


@pytest.mark.parametrize(
    ("offers", "expected"),
    [
        ({0: at(4), 1: at(4), 2: at(4)}, (0, 4, True)),
        ({1: at(4), 2: at(4)}, (1, 4, False)),
        ({0: at(4), 1: at(5, -1), 2: at(5)}, (2, 5, False)),
        ({0: at(4, owed=1), 1: TORN, 2: at(4)}, (2, 4, False)),
        ({0: at(4, shards="x"), 1: at(4, 1), 2: at(4)}, (0, 4, True)),
        ({0: at(4, shards="x"), 1: at(5), 2: at(5)}, "different points of a step"),
        ({0: at(4, shards="x"), 1: TORN, 2: at(4)}, "rank 1 stopped inside the update, and holds a shard"),
        ({0: at(4, weights=[1]), 2: at(4, weights=[2])}, "weights of ranks 0 and 2 differ"),
        ({0: at(4), 1: at(5, own={("a",): 1}), 2: at(5, own={("a",): 2})}, (0, 4, False)),
    ],
)
def test_the_latest_exact_moment_is_chosen(offers, expected):
    if isinstance(expected, str):
        with pytest.raises(Refusal, match=expected):
            choose(offers, 3, StandIns())
    else:
        assert choose(offers, 3, StandIns())[0][:3] == expected


def own(of, count, drawn=0):
    return {"count": count, "seed": torch.tensor([of + drawn], dtype=torch.int32), "empty": {}} | {f"only {of}": 1}


def standing_in():
    stand_ins, device = StandIns(), torch.device("cpu")
    stand_ins.compare(dict(flatten(own(rank(), 1))), groups.world.control)
    ranks = stand_ins.complete({rank(): dict(flatten(own(rank(), 7)))}, 2)
    assert [unflatten(leaves, device) for leaves in ranks] == [own(0, 7), own(1, 7)]
    with pytest.raises(Gone, match="seed"):
        stand_ins.complete({rank(): dict(flatten(own(rank(), 7, drawn=2)))}, 2)


class Holder:
    def __init__(self):
        self.nested, self.log, self.array = {"a": [1, {"b": 2}], "c": {3}}, list(range(2000)), np.zeros(3)


def test_attributes_go_back_and_return():
    holder, notes = Holder(), Notes(lambda _: False, frozenset(), torch.nn.Identity())
    rollback = Rollback([holder], notes)
    holder.nested["a"][1]["b"], holder.array[1], holder.new = 5, 1, True
    holder.nested["c"].add(4)
    holder.log.append(0)
    changed = repr(vars(holder))
    with rollback.applied():
        assert repr(vars(holder)) == repr(vars(Holder()))
    assert repr(vars(holder)) == changed
    holder.log[7] = None
    with pytest.raises(Irreversible), rollback.applied():
        pass


class Meter(pl.Callback):
    """Calls and control frames from the start of one steady step to that of the next."""

    calls = 0

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            self.frames = -groups.world.control.frames
            sys.setprofile(lambda *_: setattr(self, "calls", self.calls + 1))
        elif trainer.global_step == 6:
            sys.setprofile(None)
            self.frames += groups.world.control.frames


def costs():
    meters = Meter(), Meter()
    for meter, limit in zip(meters, (None, 300), strict=True):
        saver = RankZeroCheckpoint("run", save_top_k=0, rescue_timeout_s=limit)
        fit(Model(lambda: shuffled(40)), callbacks=[meter, saver], max_epochs=1)
    without, with_rescue = meters
    assert with_rescue.frames == without.frames
    assert 0 < with_rescue.calls - without.calls < 0.02 * without.calls, (with_rescue.calls, without.calls)
    standing_in()


def test_a_steady_step_sends_nothing_more_and_lost_state_is_worked_out():
    run_ranks(costs, 2)
