"""``strategy.reduce`` and ``strategy.all_gather``: Lightning's signatures, with the checks that it lacks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_coll import collectives
from lightning_coll.collectives.operand import summarize
from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.calls import turns
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.group import Channels, Group
from lightning_coll.comm.groups import groups
from lightning_coll.errors import GroupError, RankMismatchError
from lightning_coll.process.call_site import user_line
from lightning_coll.ranks import get_global_rank

_OP_NAMES = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


@torch.compiler.disable
def reduce(tensor: Tensor, group: Any, op: Any) -> Tensor:
    """Reduce in place, except that the mean of integers is a new float64 tensor."""
    name = _op_name(op)
    if tensor.is_complex() and name in ("sum", "mean"):
        reduce(torch.view_as_real(tensor), group, name)
        return tensor
    if name == "mean" and not tensor.is_floating_point():
        tensor = tensor.to(torch.float64)
    return collectives.all_reduce(tensor, name, group=resolve_group(group))


@torch.compiler.disable
def all_gather(tensor: Tensor, group: Any, sync_grads: bool) -> Tensor:
    """Stack every member's tensor. With ``sync_grads``, each gets the sum of all members' gradients for its own."""
    group = resolve_group(group)
    call = f"self.all_gather({summarize(tensor)})"
    try:
        group.control.all_max(call)
    except RankMismatchError as error:
        if str(error).count(": self.all_gather(") < group.size:
            raise
        table = "\n".join(line for line in str(error).splitlines() if line.startswith("  "))
        raise RankMismatchError(
            f"self.all_gather needs the same shape and dtype on every rank:\n{table}\n"
            "For different lengths, use lightning_coll.collectives.all_gather_v(tensor).values."
        ) from None
    return _AllGather.apply(tensor if sync_grads else tensor.detach(), group, call)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group, call: str) -> Tensor:
        context.group = group
        context.call = f"the backward pass of {call}"
        context.shown = f"{context.call} at {user_line()}" if tensor.requires_grad else None
        rows = torch.empty(group.size, *tensor.shape, dtype=tensor.dtype, device=group.device)
        rows[group.rank] = tensor
        if rows.numel():
            group.comm.all_gather(rows.view(-1).view(torch.uint8), call).wait()
        return rows.to(tensor.device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        group: Group = context.group
        # Gradient buckets share the group, and are launched unchecked: all ranks must have sent the same ones by now.
        sent = turns().get(getattr(group.process_group, "group_name", ""), 0)
        most, negated_fewest = group.control.all_max(context.call, [sent, -sent], context.shown)
        if most != -negated_fewest:
            raise RankMismatchError(
                f"Rank {get_global_rank()} reached {context.shown} at another point of the backward pass than its "
                "peers. With sync_grads=True, every rank must use the same parameters after the gather."
            )
        rows = gradient.to(group.device, memory_format=torch.contiguous_format, copy=True)
        flat = (torch.view_as_real(rows) if rows.is_complex() else rows).view(-1)
        group.comm.reduce_scatter(flat, context.call).wait()
        return rows[group.rank].to(gradient.device, copy=True), None, None


def _op_name(op: Any) -> Any:
    if op is None:
        return "sum"
    if not isinstance(op, str):
        op = next((name for name in _OP_NAMES if op == getattr(dist.ReduceOp, name.upper())), repr(op))
    return "mean" if op.lower() == "avg" else op.lower()


def resolve_group(group: Any) -> Group:
    """Besides our groups and their names, Lightning's callers pass torch's process groups."""
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise GroupError(f"Rank {get_global_rank()} used a process group that it is not a member of.")
    if not isinstance(group, dist.ProcessGroup):
        return groups.resolve(group)
    world = groups.resolve(None)
    for known in (world, *groups):
        if known.is_member and known.process_group is group:
            return known
    comm = Communicator(group)
    return Group(f"of ranks {list(comm.ranks)}", comm.ranks, Channels(comm, _SlowControl(comm)), world.device)


class _SlowControl(ControlChannel):
    """For a group that the user made with torch. It has no host-side twin, so its messages wait for the device."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.ranks, comm.process_group)

    def all_max(self, call: str, values: Sequence[int] = (), shown: str | None = None) -> list[int]:
        calls = self._gather(call, (call, values))
        if any(other != call for other, _ in calls):
            raise self._mismatch(call, shown)
        return [max(column) for column in zip(*(own for _, own in calls), strict=True)]

    def gather(self, call: str, value: Any) -> list[Any]:
        self.all_max(call)
        return self._gather(call, value)

    def _gather(self, call: str, value: Any, all_max: object = None) -> list[Any]:
        values = [value] * len(self.ranks)
        if self.process_group is not None:
            with self._blocking(call):
                dist.all_gather_object(values, value, group=self.process_group)
        return values
