"""A rank fails in the last batch of a step, while the others wait for its weight."""

import pytest

from tests.data.kit import rank
from tests.resume.faults import Bug, Stateful
from tests.resume.test_lost_rank import assert_exact, fail


class Weighted(Stateful):
    is_faulty = False

    def training_step(self, batch):
        loss = super().training_step(batch)
        if self.seen == 10 and rank() == 1 and self.is_faulty:
            raise Bug("the model's own bug")
        return {"loss": loss, "tokens": (self.seen + rank()) % 3}


class Faulty(Weighted):
    is_faulty = True


@pytest.mark.slow
def test_the_resume_is_exact(backend):
    options = {"strategy": {"grad_sync": "reduce_scatter", "loss_weight_key": "tokens"}, "backend": backend}
    fail(list, model=Faulty, **options)
    assert_exact(4, model=Weighted, **options)
