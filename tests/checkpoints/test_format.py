"""Files of earlier releases must stay readable. ``python -m tests.checkpoints.test_format`` writes this version's."""

from pathlib import Path

import pytest
import torch

from lightning_coll.engines.checkpoints.format import FORMAT_VERSION
from tests.checkpoints.toy import At, assert_same, fit, read, weights
from tests.harness import run_ranks

FIXTURES = Path(__file__).parent / "fixtures"
STEP = 8
RUN = {"max_steps": 15}


def write_fixture():
    """Two ranks with sharded state, two steps into the second epoch."""
    save = At("on_train_batch_end", STEP, lambda trainer: trainer.save_checkpoint(FIXTURES / f"v{FORMAT_VERSION}.ckpt"))
    fit(save, strategy={"grad_sync": "reduce_scatter"}, **RUN)


def resuming(path):
    undisturbed = weights(fit(**RUN))
    for grad_sync in ("reduce_scatter", "all_reduce"):
        # The seed must come from the file. Its last bits come from another machine, hence the default tolerance.
        resumed = fit(strategy={"grad_sync": grad_sync, "seed": None}, ckpt_path=path, **RUN)
        torch.testing.assert_close(weights(resumed), undisturbed)
    assert_same(weights(fit(strategy="ddp", ckpt_path=path, max_steps=STEP)), read(path)["state_dict"])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_file_of_each_version_resumes_as_the_same_run(version):
    path = FIXTURES / f"v{version}.ckpt"
    assert (read(path)["lightning_coll"]["version"], read(path)["global_step"]) == (version, STEP)
    run_ranks(resuming, 2, path)


if __name__ == "__main__":
    run_ranks(write_fixture, 2)
