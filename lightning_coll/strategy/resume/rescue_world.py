"""What a rescue's save, and the user's hooks in it, see of the other ranks. Each lasts until it is undone."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_coll.comm import abort
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints.sharing import count_launched
from lightning_coll.engines.resume.rescue_plan import Refusal
from lightning_coll.engines.watchdog.timing import TIMING
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches


def use_spare_world(spare: dist.ProcessGroup, undo: ExitStack) -> None:
    """A rank whose save fails closes its connections, which frees the others."""
    undo.callback(abort.run_at_once, [partial(dist.destroy_process_group, spare)], TIMING.parting_s)
    undo.push(lambda failed, *_: abort.close_sockets(TIMING.parting_s, [spare] if failed else []))
    undo.enter_context(groups.replaced_by(spare))


def act_as_rank_zero(trainer: Trainer, patches: Patches) -> None:
    """Hooks and plugins write their part only there. One that needs the other ranks' values cannot have them."""
    strategy = trainer.strategy
    patches.set(strategy.cluster_environment, "global_rank", lambda: 0)  # type: ignore[attr-defined]
    patches.set(rank_zero_only, "rank", 0)
    for owner, name in ((strategy, "reduce"), (strategy, "all_gather"), (groups, "repair")):
        patches.set(owner, name, _refuse_collective)


def keep_hooks_apart(owners: Iterable[Any], patches: Patches) -> None:
    """For ranks whose objects are at different moments: what their hooks would combine does not belong together."""

    def alone(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = count_launched(groups.world)
        result = hook(*args, **kwargs)
        return result if count_launched(groups.world) == before else _refuse_collective()

    for owner in owners:
        for name in ("state_dict", "on_save_checkpoint"):
            if hasattr(owner, name) and not hasattr(owner, "holds_shards"):
                patches.wrap(owner, name, alone)


def leave_logged_values(trainer: Trainer, patches: Patches) -> None:
    """Reading ``callback_metrics`` would reduce those of the failed step."""
    events = LoopEvents(trainer, patches)
    events.read_logged_values.around(Order.CALLBACKS, lambda *_: {"callback": {}, "log": {}, "pbar": {}})


def _refuse_collective(*_: Any, **__: Any) -> NoReturn:
    raise Refusal("a hook of the save calls a collective, and some rank is lost or has not finished the step")
