"""Above a limit, the checkpoints of lossy modes do not grow with the number of ranks."""

from pathlib import Path

import pytest

from lightning_coll import ranks
from lightning_coll.engines.parallel import rank_copies
from tests.data.kit import logged, with_text
from tests.parallel import core
from tests.parallel.models import Net, assert_close, momentum, weights

MODES = {
    "powersgd": {"compression": "powersgd"},
    "local_sgd": {"grad_sync": "local_sgd", "sync_every": 3, "outer_momentum": 0.5, "outer_delay": 2},
}


def save_and_resume(name):
    """The weights and warnings of a run that saves under two limits, and what a resume makes of the smaller file."""
    world = ranks.get_world_size()
    with core.build(Net(momentum), MODES[name]) as whole, logged() as lines:
        core.take_steps(whole, 7)
        for limit, kind in [(2**30, "exact"), (1000, "small"), (1000, "small")]:
            rank_copies.LIMIT_BYTES = limit
            core.save(whole, f"{name}-{kind}-{world}.ckpt")
        saved = {key: value.clone() for key, value in whole.module_state().items()}
        core.take_steps(whole, 11, first=7)
    with core.build(Net(momentum, seed=1), MODES[name]) as resumed:
        core.load(resumed, f"{name}-small-{world}.ckpt")
        assert_close(weights(resumed.module), saved, 0)
        core.take_steps(resumed, 11, first=7)
    return weights(whole.module), weights(resumed.module), saved, len(with_text(lines, "resume will be inexact"))


@pytest.mark.parametrize("name", MODES)
def test_files_are_equally_large_on_2_and_4_ranks(name, backend):
    for world in (2, 4):
        results = core.on_ranks(save_and_resume, world, name, backend=backend)
        assert [warnings for *_, warnings in results] == [1] + [0] * (world - 1)
        for whole, resumed, saved, _ in results:
            assert_close(resumed, results[0][1], 0)
            error, way = ((resumed["last.weight"] - other["last.weight"]).norm() for other in (whole, saved))
            assert error < way
            if name == "powersgd":  # only the errors' sum matters
                assert_close(resumed, whole)
    size = {(k, world): Path(f"{name}-{k}-{world}.ckpt").stat().st_size for k in ("exact", "small") for world in (2, 4)}
    assert size["small", 2] == size["small", 4] < size["exact", 2] < size["exact", 4]
