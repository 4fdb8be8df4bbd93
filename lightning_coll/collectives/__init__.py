"""Typed collectives and named groups."""

from lightning_coll.comm.groups import Group, GroupManager, groups

__all__ = ["Group", "GroupManager", "groups"]
