"""Buckets of large tensors are filled by other code than those of small ones."""

import pytest

from lightning_coll.engines.parallel import buckets
from tests.parallel.models import Net, weights
from tests.parallel.parity import assert_parity
from tests.parallel.test_drop_in import Checkpointed, Refrozen
from tests.parallel.test_user_code import MODULES

CASES = {
    "plain": Net,
    "freezing": Refrozen,
    "reentrant": lambda: Checkpointed(reentrant=True),
    **{name: MODULES[name] for name in ("backward", "step", "gan", "by_hand")},
}


@pytest.mark.slow
@pytest.mark.parametrize("bucket_mb", [0.004, 1])
def test_with_every_tensor_counted_as_large(bucket_mb, backend):
    def scenario(fit):
        buckets._SMALL_TENSOR, buckets._LARGE_TENSOR = 1, 100
        results = {}
        for name, build in CASES.items():
            module = build()
            fit(module, batches=5, accumulate_grad_batches=2 if module.automatic_optimization else 1)
            results[name] = weights(module)
        return results

    strategies = [{"grad_sync": mode, "bucket_mb": bucket_mb} for mode in ("all_reduce", "reduce_scatter")]
    assert_parity(scenario, backend=backend, strategies=strategies)
