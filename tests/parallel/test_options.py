"""Options are read as people type them, or refused by name before any rank starts."""

import lightning.pytorch as pl
import pytest

from lightning_coll import CollStrategy, ConfigError

INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 4}


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("compression", "BF16", "bf16"),
        ("compression", "off", None),
        ("grad_sync", "Reduce-Scatter", "reduce_scatter"),
        ("bucket_mb", "25", 25.0),
        ("seed", "1e3", 1000),
        ("seed", 0, 0),
        ("deterministic", "off", False),
        ("pin_cpus", "no", False),
        ("hang_timeout_s", "none", None),
        ("groups", {"odd": ("1", 3)}, {"odd": [1, 3]}),
    ],
)
def test_values_as_people_type_them(name, typed, value):
    assert getattr(CollStrategy(**{name: typed}).options, name) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad_sync": "allreduce"}, "Did you mean 'all_reduce'"),
        ({"bucket_mb": 0}, r"bucket_mb=0\): expected a number above 0"),
        ({"bucket_mb": float("nan")}, "expected a number"),
        ({"num_threads": 1.5}, "expected an integer"),
        ({"overlap_param_gather": True}, "has no effect with grad_sync='all_reduce'"),
        ({"grad_sync": "reduce_scatter", "compression": "powersgd"}, "needs grad_sync='all_reduce'"),
        ({"outer_delay": 2}, "has no effect with grad_sync='all_reduce'"),
        ({"grad_sync": "local_sgd", "outer_delay": -1}, "expected an integer"),
        ({"grad_sync": "local_sgd", "outer_delay": 17}, "exceeds sync_every=16"),
        ({"ddp_comm_hook": print}, "Use grad_sync='torch_ddp'"),
        ({"grad_sync": "torch_ddp", "ddp_comm_state": []}, "no effect without ddp_comm_hook"),
        ({"groups": {"twice": [1, 1]}}, "each rank once"),
        ({"deterministic": "invariant"}, "needs micro_batches_per_step"),
        (INVARIANT | {"compression": "bf16"}, "cannot hold with compression='bf16'"),
        (INVARIANT | {"grad_sync": "local_sgd"}, "cannot hold with grad_sync='local_sgd'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ConfigError, match=message):
        CollStrategy(**options)


@pytest.mark.parametrize(("name", "mode"), [("coll", "all_reduce"), ("coll_sharded", "reduce_scatter")])
def test_registered_names(name, mode):
    strategy = pl.Trainer(strategy=name, accelerator="cpu", logger=False).strategy
    assert isinstance(strategy, CollStrategy)
    assert strategy.options.grad_sync == mode
