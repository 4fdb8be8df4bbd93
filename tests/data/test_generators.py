"""Every kind of generator goes on from each form of its state that a checkpoint holds."""

import random

import numpy as np
import pytest
import torch

from lightning_coll.engines.data.dataset_generators import generator_states, generators_in, set_generator_states
from lightning_coll.engines.data.generators import GLOBAL
from lightning_coll.engines.resume.attributes import find
from lightning_coll.engines.resume.packing import pack, unpack
from lightning_coll.engines.resume.saved_values import ValueReader, write

CPU = torch.device("cpu")


def generators():
    kinds = np.random.MT19937, np.random.Philox, np.random.SFC64, np.random.PCG64DXSM
    modern = [np.random.Generator(kind(0)) for kind in kinds]
    return [*modern, np.random.RandomState(0), random.Random(0), torch.Generator()]


def draw(held):
    return [generator.random() for generator in held[:-1]], torch.rand(1, generator=held[-1]).item()


def test_those_of_a_dataset():
    held = generators()
    slots = generators_in(held, GLOBAL)
    states, expected = generator_states(slots), draw(held)
    set_generator_states(slots, states)
    assert len(slots) == 7 and draw(held) == expected


@pytest.mark.parametrize("made_at_first_use", [False, True])
def test_those_of_a_module(made_at_first_use):
    draw(held := generators())
    saved = pack(ValueReader(find({"module": held}, lambda _: False)).read())
    resumed = [None] * len(held) if made_at_first_use else generators()
    write(unpack(*saved, CPU), find({"module": resumed}, lambda _: False), CPU)
    assert draw(resumed) == draw(held)
