"""``fabric.save`` and ``fabric.load``. The files are those of Fabric's ``ddp``, plus one key beside an optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints import sharing, storage
from lightning_coll.engines.checkpoints.format import FORMAT_VERSION, STATE_KEY
from lightning_coll.engines.checkpoints.snapshot import Snapshots, pack
from lightning_coll.engines.parallel.free_loop import FreeLoop
from lightning_coll.engines.parallel.sharded_state import sharded_guards
from lightning_coll.fabric import lightning_names as names
from lightning_coll.fabric.common.checkpoint_plugin import CheckpointPlugin, write_errors
from lightning_coll.process.garbage import collector_paused


@collector_paused()
def save(
    ddp: names.DDPBase, loop: FreeLoop | None, path: Any, state: dict[str, Any], storage_options: Any, filters: Any
) -> None:
    plugin, ours = CheckpointPlugin(lambda: ddp.checkpoint_io), {}
    if loop is not None and loop.core is not None:
        loop.finish_weights()
        # A file of weights alone gets no key of ours, since it may be read as a plain state dict.
        if optimizers := {key: loop.core.optimizer_state(each) for key, each in state.items() if loop.knows(each)}:
            state = {**state, **optimizers}
            ours = {STATE_KEY: {"version": FORMAT_VERSION, **loop.core.state_dict(list(optimizers.values()))}}
        for nested in filter(loop.knows, tree_leaves(state)):  # Fabric pickles it as it is, on rank 0 alone
            for guard in sharded_guards(nested):
                guard.whole()
    checkpoint = ddp.state_dicts(state, filters or {}) | ours
    if loop is not None and loop.core is not None and loop.core.masters:
        loop.core.masters.put_in(checkpoint)

    def write() -> None:
        if not plugin.is_stock():
            return plugin.save(checkpoint, path, storage_options)
        with write_errors(path):  # a weight may be a view of a whole bucket, which torch would save with it
            snapshot = Snapshots().take(checkpoint, None)
        plugin.save(snapshot, storage.absolute(str(path)), storage_options)

    sharing.on_rank_zero(_control(), ddp.is_global_zero, "fabric.save", write)


def load(
    ddp: names.DDPBase, loop: FreeLoop | None, path: Any, state: Any, strict: bool, weights_only: bool | None
) -> dict[str, Any]:
    """Returns what ``state`` has not asked for."""
    torch.cuda.empty_cache()
    plugin = CheckpointPlugin(lambda: ddp.checkpoint_io)
    if loop is not None:
        loop.finish_weights()
    if isinstance(state, nn.Module | Optimizer):  # load_raw, which one rank alone may call
        _load_into(ddp, state, plugin.load(path, weights_only), strict)
        return {}
    checkpoint = _read(lambda: plugin.load(path, weights_only), str(path), may_share=plugin.is_stock("load_checkpoint"))
    ours = checkpoint.pop(STATE_KEY, {})
    if not state:
        return checkpoint
    names.check_keys(state.keys(), checkpoint.keys(), strict=strict)
    optimizers = {}
    for key in [key for key in state if key in checkpoint]:
        if loop is not None and loop.knows(state[key]):
            optimizers[state[key]] = checkpoint.pop(key)
        elif isinstance(state[key], names.Stateful):
            _load_into(ddp, state[key], checkpoint.pop(key), strict)
        else:
            state[key] = checkpoint.pop(key)
    if optimizers:
        assert loop is not None and loop.core is not None
        loop.make_gradients_whole()
        loop.core.load_state_dict(ours, (), {})
        for optimizer, saved in optimizers.items():
            loop.core.load_optimizer(optimizer, saved)
    return checkpoint


def _load_into(ddp: names.DDPBase, target: Any, saved: Mapping[str, Any], strict: bool) -> None:
    if isinstance(target, nn.Module):
        ddp.load_module_state_dict(target, saved, strict)  # type: ignore[arg-type]
    else:
        target.load_state_dict(saved)


@collector_paused()
def _read(read: Callable[[], dict[str, Any]], path: str, may_share: bool) -> dict[str, Any]:
    """Rank 0 reads for all, unless the ranks name different files."""
    control = _control()
    if len(control.ranks) == 1 or not may_share or len(set(control.gather("fabric.load", path))) > 1:
        return read()
    found: list[Any] = []

    def read_and_pack() -> None:
        checkpoint = read()
        found.extend([checkpoint, pack(checkpoint)])

    sharing.on_rank_zero(control, groups.world.rank == 0, "fabric.load", read_and_pack)
    received = sharing.broadcast_packed(groups.world, "fabric.load", found[1] if found else None)
    return found[0] if found else received


def _control() -> ControlChannel:
    """The parent of forked ranks has no process group."""
    return groups.resolve(None).control if dist.is_initialized() else ControlChannel((0,), None)
