"""The record of a resume in the forms that this release does not write: format 1's, and none at all."""

import os
from dataclasses import asdict
from typing import Any

from lightning_coll.engines.resume.packing import pack, table
from lightning_coll.engines.resume.position import AFTER, BEFORE, WITHIN, Position
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy import lightning_names as names

log = get_logger(__name__)

Record = dict[str, Any]


def guessed(state: dict[str, Any], window: int, world: int, seed: int, seed_is_option: bool) -> Record:
    """For a checkpoint of another strategy, from the fit loop's ``state``."""
    at = guess_position(state, window)
    if at.has_batches_left:
        if not seed_is_option:
            seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))  # as Lightning seeds its DistributedSampler
        log.info(
            "The checkpoint comes from another strategy. Epoch %d goes on after %d batches on each rank, which "
            "assumes the same world size, batch size and seed as then.",
            at.epoch,
            at.done,
        )
    stock_states = state.get("state_dict", {}).get("combined_loader", [])  # rank 0's
    data = {"seed": seed, "loaders_epoch": 0, "shares": None, "by_batch": [], "stock_states": stock_states}
    known = {"position": asdict(at), "world": world, "ranks": [], "buffers": {}, "switches": {}, "schedule": None}
    return up_to_date({**data, **known, "metrics": {}}) | {"ended": True}


def guess_position(state: dict[str, Any], window: int) -> Position:
    """Where a checkpoint of another strategy was taken, as far as its counters tell."""
    epochs, batches = state["epoch_progress"]["current"], state["epoch_loop.batch_progress"]
    processed, last = batches["current"]["processed"], batches["is_last_batch"]
    step = state.get("epoch_loop.state_dict", {}).get(names.logger_step.name, 0)
    total = batches["total"]["processed"]
    within = epochs["started"] > epochs["processed"]
    if not within and (last or not processed or epochs["ready"] > epochs["started"]):
        stage = AFTER if epochs["processed"] > epochs["completed"] else BEFORE
        epoch = epochs["processed"] - (stage == AFTER)  # the metrics for plateau schedulers are lost: ``last`` is off
        return Position(epoch=epoch, stage=stage, total=total, logger_step=step)
    last &= batches["current"]["ready"] == processed
    done = processed if last else processed // window * window
    in_batch = batches["current"]["completed"] < processed
    return Position(
        epoch=epochs["processed"] - (not within),
        stage=WITHIN,
        done=done,
        taken=done,
        last=last,
        unfinished=within and 0 < done == processed,
        validated=-1 if in_batch or not processed else processed,
        total=total - (processed - done),
        logger_step=step,
    )


def up_to_date(record: Record) -> Record:
    """Format 1 had each rank's totals apart, and knew nothing of hooks, generators or stops."""
    if "totals" in record:
        return record
    return {
        **record,
        "totals": table([pack(_totals_of_format_1(rank["totals"])) for rank in record["ranks"]]),
        "metrics": table([pack(record["metrics"])]),
        "held": None,
        "hooks": {"event": None, "owed": [], "ahead": [0, 0]},
        "stop": None,
        "closed": False,
        "ended": not record["position"]["unfinished"],
    }


def _totals_of_format_1(totals: Record) -> Record:
    """It had the states of a metric object under the key that logged it."""
    objects = {
        f"/{total['arguments']['metric_attribute']}": {"states": total["states"], "notes": {}, "count": 1}
        for total in totals.values()
        if not total["is_tensor"]
    }
    return totals | {path: {**total, "joined": []} for path, total in objects.items()}
