"""Reporting and policy. They are optional: what makes training correct is in the strategy."""

from lightning.pytorch import Callback

from lightning_coll.callbacks.comm_stats.callback import CommStats
from lightning_coll.callbacks.non_finite_guard import NonFiniteGuard
from lightning_coll.callbacks.rank_logging import RankLogging
from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from lightning_coll.callbacks.replica_check import ReplicaCheck
from lightning_coll.callbacks.sharded_ema import ShardedEMA

__all__ = [
    "CommStats",
    "NonFiniteGuard",
    "RankLogging",
    "RankZeroCheckpoint",
    "ReplicaCheck",
    "ShardedEMA",
    "default_callbacks",
]


def default_callbacks() -> list[Callback]:
    """A new list with one of each callback, at its defaults. ``ShardedEMA`` changes the result, so it is left out."""
    return [RankLogging(), ReplicaCheck(), NonFiniteGuard(), CommStats(), RankZeroCheckpoint()]
