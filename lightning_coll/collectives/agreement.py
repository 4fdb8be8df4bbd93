"""What the members of a group settle before any data moves, so that a mistake raises on all of them."""

from lightning_coll.comm.calls import turns
from lightning_coll.comm.groups import Group
from lightning_coll.errors import GroupError, RankMismatchError


def describe(name: str, group: Group, *details: str) -> str:
    """The text that members compare, and that errors and hang reports show."""
    arguments = ", ".join(details if group.name == "world" else (*details, f"group={group.name!r}"))
    return f"{name}({arguments})" if arguments else name


def not_a_member(root: object, group: Group) -> GroupError:
    return GroupError(f"root={root!r} is not in the group {group.name!r}. Give one of the global ranks {group.ranks}.")


def agree_on_transfer(call: str, group: Group, cannot_write: bool = False) -> None:
    """Raise unless every member is in ``call``, at the same place on the data channel, with room for the result."""
    turn = 0 if group.process_group is None else turns().get(group.process_group.group_name, 0)
    culprit = group.ranks[group.rank] if cannot_write else -1
    latest, negated_earliest, culprit = group.control.vote(call, [turn, -turn, culprit])
    if latest != -negated_earliest:
        counts = dict(zip(group.ranks, group.control.gather(call, turn), strict=True))
        raise RankMismatchError(
            f"{call} would be paired with another transfer: so far the ranks have started {counts}. "
            "Call it outside the backward pass, where gradients may leave at different moments on each rank."
        )
    if culprit >= 0:
        raise ValueError(f"{call} works in place, but rank {culprit} passed read-only or expanded data. Pass a copy.")
