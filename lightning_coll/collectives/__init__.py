"""Collectives on tensors, NumPy arrays and objects, with the same results on NCCL and gloo.

They work under ``CollStrategy``, in a plain script after ``init``, and in a lone process, as rank 0 of 1. Each call
first checks that all members are in the same call, and otherwise raises ``RankMismatchError`` on all of them.
"""

from lightning_coll.collectives.arrays import Gathered, all_gather, all_gather_v, all_reduce, broadcast, reduce_scatter
from lightning_coll.collectives.handle import Handle
from lightning_coll.collectives.job import finalize, get_processor_name, init, is_distributed, is_federated, rank_print
from lightning_coll.collectives.objects import all_gather_object, barrier, broadcast_object
from lightning_coll.comm.groups import Group, GroupManager, groups

__all__ = [
    "Gathered",
    "Group",
    "GroupManager",
    "Handle",
    "all_gather",
    "all_gather_object",
    "all_gather_v",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object",
    "finalize",
    "get_processor_name",
    "groups",
    "init",
    "is_distributed",
    "is_federated",
    "rank_print",
    "reduce_scatter",
]
