"""The position in the run: saved with each checkpoint and restored exactly."""

import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_coll.engines.data.feed import Feed, States
from lightning_coll.engines.data.loader_sources import restorable_sampler
from lightning_coll.engines.data.position import WITHIN, Position, carry_over, shares_of
from lightning_coll.engines.data.switches import read_switches, set_switches
from lightning_coll.engines.data.window_buffers import WindowBuffers, put_back
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.epoch_callbacks import bring_up_to
from lightning_coll.strategy.internals import loop_position as lightning
from lightning_coll.strategy.internals.epoch_totals import EpochTotals, Totals
from lightning_coll.strategy.internals.training_loop import reload_period, save_after_the_module
from lightning_coll.strategy.parts.part import STATE_KEY, Part
from lightning_coll.strategy.schedule import if_changed, schedule_of, write_schedule

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)

_NAME = "resume"


class Resume(Part):
    """Saves the last point without pending gradients. A run that resumes trains any batches after it again."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self.position: Position | None = None
        self._loaded: dict[str, Any] | None = None
        """The saved record, from loading until the first epoch starts."""
        self._buffers: WindowBuffers | None = None
        self._totals: EpochTotals | None = None
        self._held_totals: Totals | None = None
        """The totals at ``position``, once the live ones have moved on."""
        self._held_schedule: dict[str, Any] | None = None
        self._first_switches: dict[str, bool] = {}
        self._in_window = False
        self._window_step = -1
        self._step_hook: RemovableHandle | None = None

    @override
    def after_process_group(self) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return
        self._loaded = self._buffers = self._held_totals = self._held_schedule = None
        self._in_window = False
        self._totals = EpochTotals(self.trainer, self.strategy.patches)
        lightning.LoopFollower(self.trainer, self.strategy.patches, self)
        save_after_the_module(self.trainer, self.strategy.patches)
        if not self.trainer.lightning_module.automatic_optimization:  # global_step misses steps on bare optimizers
            self._step_hook = register_optimizer_step_post_hook(lambda *_: setattr(self, "_window_step", -1))

    @override
    def after_setup(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._first_switches = read_switches(self.trainer.lightning_module)

    @override
    def teardown(self) -> None:
        if self._step_hook is not None:
            self._step_hook.remove()
        if not self._in_window:
            self._buffers = None
        self._step_hook = self._totals = None

    # Following the loop

    def on_window_start(self) -> None:
        assert self.position is not None
        if self._buffers is None or self.position.done == 0:
            self._buffers = WindowBuffers(self.trainer.lightning_module)
        self._buffers.take()
        self._held_totals = self._totals.read() if self._totals else None
        self._in_window, self._window_step = True, self.trainer.global_step

    def on_window_end(self) -> None:
        assert self.position is not None
        self._in_window, self._held_totals = False, None
        if self.position.stage == WITHIN and not self.position.last:
            self._feed.forget_before(self.position.taken)

    def on_batches_end(self, whole: bool) -> None:
        assert self._totals is not None
        self._totals.flush()
        self._held_totals = self._totals_at_position()  # the end hooks clear them, also if the epoch is cut short
        if not whole:  # they may also step schedulers, which the resumed run does again at the epoch's real end
            self._held_schedule = schedule_of(self.trainer)

    def _totals_at_position(self) -> Totals:
        if self._held_totals is None and self._totals is not None:
            return self._totals.read()
        return self._held_totals or {}

    def stepped_by_hand(self) -> bool:
        return self._window_step != self.trainer.global_step

    @property
    def _feed(self) -> Feed:
        feed = self.strategy.training_data.feed
        assert feed is not None
        return feed

    # Saving

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.position is not None and "lr_schedulers" in checkpoint:  # else it holds weights only
            record = self._loaded or self._record(self.position)
            checkpoint[STATE_KEY][_NAME] = {**record, "position": asdict(self.position)}

    def _record(self, at: Position) -> dict[str, Any]:
        strategy, data = self.strategy, self.strategy.training_data
        within, alone = at.stage == WITHIN, strategy.failing or not dist.is_initialized()
        buffers = self._buffers.changed() if self._buffers and self._in_window else {}
        own = {
            "loaders": data.feed.states(at.taken if within and not at.last else None) if data.feed else [],
            "totals": move_data_to_device(self._totals_at_position(), "cpu") if within else {},
        }
        if self.options.grad_sync == "local_sgd":  # in the other modes, rank 0's buffers are everyone's
            own["buffers"] = buffers
        metrics = lightning.metrics_so_far(self.trainer, alone)
        return {
            "seed": data.seed,
            "world": strategy.world_size,
            "loaders_epoch": data.loaders_epoch,
            "shares": shares_of(data.feed.sources) if data.feed is not None else None,
            "ranks": [own] if alone else strategy.control.gather("save_checkpoint (positions in the data)", own),
            "buffers": buffers,
            "switches": self._changed_switches(),
            "schedule": if_changed(self.trainer, self._held_schedule),
            "metrics": {
                str(name): value.detach().to("cpu", copy=True)
                for name, value in metrics.items()
                if type(value) is Tensor
            },
        }

    def _changed_switches(self) -> dict[str, bool]:
        module = self.trainer.lightning_module
        toggled = self._in_window and not module.automatic_optimization  # toggle_optimizer freezes for a moment
        return {
            key: value
            for key, value in read_switches(module).items()
            if value != self._first_switches.get(key, value) and (value or not toggled)
        }

    # Resuming

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Anyone may load a checkpoint. It is being resumed only if the loop gets its state, so ours travels in that.
        fitting = self.strategy.lightning_module is not None and self.trainer.state.fn == TrainerFn.FITTING
        if fitting and (state := lightning.fit_loop_state(checkpoint)) is not None:
            state[STATE_KEY] = record = checkpoint.get(STATE_KEY, {}).get(_NAME)
            if record and record["schedule"]:
                write_schedule(checkpoint, record["schedule"])

    def on_loops_loaded(self, state: dict[str, Any]) -> bool:
        if STATE_KEY not in state:
            self._loaded = None
            return False
        data = self.strategy.training_data
        self._loaded = record = state[STATE_KEY] or self._guess_record(state)
        self.position, self._in_window = Position(**record["position"]), False
        set_switches(self.trainer.lightning_module, record["switches"])
        if self.options.seed not in (None, record["seed"]):
            self._warn(
                f"The checkpoint was made with seed {record['seed']}, and CollStrategy(seed={self.options.seed}) "
                "replaces it. The order changes, so an epoch that is under way repeats some samples and skips others."
            )
        elif data.seed != record["seed"]:
            data.seed, data.seed_is_drawn = record["seed"], False
            log.info("Going on with the checkpoint's seed, %d.", data.seed)
        data.resumed = True
        if data.feed is None or reload_period(self.trainer):
            data.loaders_epoch = record["loaders_epoch"]
        return True

    def _guess_record(self, state: dict[str, Any]) -> dict[str, Any]:
        trainer, data = self.trainer, self.strategy.training_data
        at = lightning.guess_position(state, trainer.accumulate_grad_batches)
        seed = data.seed
        if at.stage == WITHIN and not at.last:
            if self.options.seed is None:
                seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))  # as Lightning seeds its DistributedSampler
            log.info(
                "The checkpoint comes from another strategy. Epoch %d goes on after %d batches on each rank, which "
                "assumes the same world size, batch size and seed as then.",
                at.epoch,
                at.done,
            )
        return {
            "position": asdict(at),
            "seed": seed,
            "world": self.strategy.world_size,
            "loaders_epoch": 0,
            "shares": None,
            "ranks": [],
            "buffers": {},
            "switches": {},
            "schedule": None,
            "stock_states": lightning.saved_loader_states(state) if self.strategy.world_size == 1 else [],
            "metrics": {},
        }

    def on_resume(self) -> dict[str, Tensor]:
        assert self._loaded is not None
        ranks = self._loaded["ranks"]
        own = ranks[self.strategy.global_rank] if len(ranks) == self.strategy.world_size else {}
        put_back(self.trainer.lightning_module, own.get("buffers", self._loaded["buffers"]))
        return {name: value.to(self.strategy.root_device) for name, value in self._loaded["metrics"].items()}

    def on_first_epoch(self) -> None:
        record, at, feed, data = self._loaded, self.position, self._feed, self.strategy.training_data
        assert record is not None and at is not None
        self._loaded = self._held_totals = self._held_schedule = None
        world, old_world = self.strategy.world_size, record["world"]
        at = replace(at, total=at.total * old_world // world)
        states = self._own_states(record)
        bring_up_to(self.trainer, at)
        if at.stage == WITHIN:
            totals = [rank["totals"] for rank in record["ranks"]]
            assert self._totals is not None
            self._totals.resume(totals[self.strategy.global_rank :: world], len(totals) == old_world == world)
            if not at.last:
                taken = self._carry_over(at, record)
                if taken != at.taken:
                    at = at.moved_to(taken)
                    states = states if world != old_world else [None] * len(states)  # they belong to another batch
            elif world != old_world and feed.length:
                at = at.moved_to(feed.length)
        data.epoch_is_over = at.stage == WITHIN and at.last
        feed.resume_at(0 if data.epoch_is_over else at.taken, states)
        self.position = at

    def _carry_over(self, at: Position, record: dict[str, Any]) -> int:
        sources, world = self._feed.sources, self.strategy.world_size
        shares, old_shares = shares_of(sources), record["shares"]
        if old_shares is None or len(old_shares) != len(shares):
            old_shares = shares
        if world != record["world"] and None in shares and at.taken:
            self._warn(
                f"The checkpoint was made on {record['world']} ranks, and the training data is sharded by its own "
                f"code. Each of the {world} ranks skips its share of the batches done, which may repeat or leave out "
                f"samples of epoch {at.epoch}."
            )
        for sampler in map(restorable_sampler, sources):
            if sampler is not None and at.taken:
                self._warn(
                    f"The strategy skips the batches already trained in epoch {at.epoch}. If your code also restores "
                    f"the place of its {type(sampler).__name__}, they are skipped twice: let the sampler start at 0."
                )
        window = self.trainer.accumulate_grad_batches if at.taken == at.done else 1
        return carry_over(at.taken, record["world"], old_shares, sources, window)

    def _own_states(self, record: dict[str, Any]) -> States:
        sources, saved = self._feed.sources, [rank["loaders"] for rank in record["ranks"]]
        unknown: States = [None] * len(sources)
        if stock := list(record.get("stock_states", ())):
            if len(stock) != sum(source.saves_itself for source in sources):
                return unknown
            return [{"loader": stock.pop(0), "pulled": 0, "lap": 0} if s.saves_itself else None for s in sources]
        reloaded = reload_period(self.trainer) and (
            self.strategy.training_data.loaders_epoch != record["loaders_epoch"]
        )
        if not saved or reloaded or len(saved[0]) != len(sources):
            return unknown
        world = self.strategy.world_size
        if len(saved) == record["world"] == world:
            return saved[self.strategy.global_rank]
        if any(source.saves_itself and not source.seeks for source in sources):
            self._warn(
                f"The checkpoint holds loader states for {len(saved)} of {record['world']} ranks, and this run has "
                f"{world}. The loaders start afresh and are fast-forwarded instead."
            )
        pulled = [state and state["pulled"] * record["world"] // world for state in saved[0]]
        return [None if count is None else {"loader": None, "pulled": count, "lap": 0} for count in pulled]

    def _warn(self, line: str) -> None:
        if self.strategy.is_global_zero:
            log.warning("%s", line)
