"""Our key holds only tensors and exact built-in types, and hands back what it was given."""

import collections
import dataclasses
import datetime
import enum
import io
import os
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_coll.engines.checkpoints.plain import NeedsTrust, from_plain, to_plain
from lightning_coll.errors import CheckpointError
from lightning_coll.strategy.lightning_versions import HAS_WEIGHTS_ONLY
from tests.checkpoints.toy import Toy, fit, read, toy_trainer
from tests.harness import run_ranks


class Split(str, enum.Enum):
    TRAIN = "train"


class Pair(NamedTuple):
    shard: int
    offset: np.int64


@dataclasses.dataclass(frozen=True, slots=True)
class Cursor:
    file: Path


class Name(str):
    pass


class Ordered(collections.OrderedDict):
    pass


class Marked(torch.Tensor):
    pass


class Own:
    def __init__(self):
        self.place = np.float32(2)

    def __repr__(self):
        return f"Own({vars(self)})"


class RestoresItself(Own):
    def __setstate__(self, state):
        vars(self).update(state)


VALUES = [
    *(Split.TRAIN, Pair(1, np.int64(2)), Cursor(Path("a/b")), Name("x"), Own(), Ordered(a=1), {Split.TRAIN: (1, [2])}),
    *(b"", b"\xff", bytearray(b"a"), 2j, {1}, frozenset({(1, 2)}), range(3), {"__kind__": "bytes"}, 2**128),
    *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1], 4)),
    *(collections.Counter("aab"), datetime.datetime(2031, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)),
    *(np.arange(6, dtype=np.uint32).reshape(2, 3), np.array(["a"]), np.array([[1], None], dtype=object), np.bool_(1)),
    *(np.float64(0.1), np.str_("a"), np.dtype("int8"), np.random.RandomState(0).get_state()),
    *(torch.ones(2).as_subclass(Marked), torch.Size([2]), torch.bfloat16, torch.device("cpu")),
]


def assert_plain(value):
    assert type(value) in (type(None), bool, int, float, str, list, tuple, dict, torch.Tensor)
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            assert_plain(item)


def through_a_file(value, trusted=False):
    file = io.BytesIO()
    torch.save(to_plain(value), file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_plain(stored)
    return from_plain(stored, trusted)


@pytest.mark.parametrize("trusted", [False, True])
def test_values_come_back_as_they_were(trusted):
    for value in VALUES:
        back = through_a_file(value, trusted)
        assert (type(back), repr(back)) == (type(value), repr(value))


def test_generators_go_on_where_they_were():
    for generator in (random.Random(1), np.random.default_rng(1), np.random.RandomState(1)):
        assert through_a_file(generator).random() == generator.random()
    generator = torch.Generator().manual_seed(1)
    assert torch.rand(1, generator=through_a_file(generator)) == torch.rand(1, generator=generator)


def test_what_has_no_name_keeps_its_content_and_what_cannot_be_saved_costs_nothing_else():
    class Local(str):
        pass

    looped = Own()
    looped.place = looped
    back = through_a_file({Local("a"): 1, "code": lambda: None, "looped": looped})
    assert (back["a"], back["code"], back["looped"].place) == (1, None, None)


class RunsCode:
    def __reduce__(self):
        return os.makedirs, ("code_ran",)


def test_no_code_runs_unless_the_file_is_trusted():
    for value in (RunsCode(), RestoresItself(), collections.defaultdict(os.getcwd), subprocess.CompletedProcess("", 0)):
        with pytest.raises(NeedsTrust):
            through_a_file(value)
    assert not os.path.exists("code_ran")
    assert through_a_file(RestoresItself(), trusted=True).place == 2


class Stateful(DataLoader):
    state = loaded = None

    def state_dict(self):
        return {"mine": self.state}

    def load_state_dict(self, state):
        self.loaded = state["mine"]


def resuming():
    def loader(state=None):
        made = Stateful(Toy().data, batch_size=4)
        made.state = state
        return made

    for name, state in (("usual", VALUES[:5]), ("unusual", RestoresItself())):
        trainer = toy_trainer(max_steps=2, use_distributed_sampler=False)
        trainer.fit(Toy(), loader(state))
        trainer.save_checkpoint(f"{name}.ckpt")
        assert_plain(read(f"{name}.ckpt")["lightning_coll"])
    resumed = loader()
    toy_trainer(max_steps=3, use_distributed_sampler=False).fit(Toy(), resumed, ckpt_path="usual.ckpt")
    assert repr(resumed.loaded) == repr(VALUES[:5])
    toy_trainer(limit_val_batches=1).validate(Toy(), ckpt_path="unusual.ckpt", verbose=False)
    if HAS_WEIGHTS_ONLY:
        with pytest.raises(CheckpointError, match=r"RestoresItself.*weights_only=False"):
            fit(max_steps=3, ckpt_path="unusual.ckpt")


def test_a_loaders_state_leaves_the_file_loadable_and_reaches_the_loader():
    run_ranks(resuming, 2)
