"""Which rows of collected outputs come from repeats, in one process."""

from collections import defaultdict
from contextlib import suppress

import pytest
import torch

from lightning_coll.engines.metrics.outputs import OutputTracker


class Owner:
    def __init__(self):
        self.outputs = []


def test_a_doubled_sample_counts_once_though_its_output_has_two_elements():
    owner, logits = Owner(), torch.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
    tracker = OutputTracker([owner])
    owner.outputs.extend(logits[:2])
    with tracker.batch(2, 0.5):
        owner.outputs.extend(logits[[2, 2]])
    assert tracker.without_repeats(torch.stack(owner.outputs), None)[0].tolist() == logits.tolist()


def test_a_number_is_not_taken_for_the_repeat_that_had_its_place_in_an_earlier_pass():
    owner = Owner()
    tracker = OutputTracker([owner])
    with tracker.batch(1, 0):
        owner.outputs.append(1)
    tracker.end_of_pass()
    owner.outputs.clear()
    tracker.start_of_batch(0)
    owner.outputs += [1, 0]
    assert tracker.without_repeats(torch.tensor(owner.outputs), None)[0].tolist() == [1, 0]


def gathered(tracker, items):
    return tracker.without_repeats(torch.cat(items), None)[0].tolist()


def by_key(**lists):
    owner = Owner()
    owner.outputs = defaultdict(list, lists)
    return owner, OutputTracker([owner])


def test_a_list_that_a_repeat_begins_is_tracked_while_the_pass_has_no_real_row():
    owner, tracker = by_key()
    for _ in range(2):
        owner.outputs.clear()
        tracker.start_of_batch(0)
        with tracker.batch(1, 0):
            owner.outputs["scores"].append(torch.ones(1))
        assert gathered(tracker, owner.outputs["scores"]) == []
        tracker.end_of_pass()


def test_a_list_that_a_later_repeat_begins_may_sum_up_real_rows():
    owner, tracker = by_key(scores=[torch.ones(2)])
    tracker.start_of_batch(0)
    tracker.start_of_batch(1)
    with tracker.batch(1, 0):
        owner.outputs["total"].append(owner.outputs["scores"][0].sum(0, keepdim=True))
    assert gathered(tracker, owner.outputs["total"]) == [2]


def test_a_failed_batch_leaves_nothing_in_a_list_that_it_began():
    owner, tracker = by_key()
    with suppress(ValueError), tracker.batch(1, 1):
        owner.outputs["scores"].append(torch.ones(1))
        owner.vocabulary = ["made", "once"]
        raise ValueError
    with tracker.batch(2, 0.5):
        owner.outputs["scores"].append(torch.ones(2))
    assert gathered(tracker, owner.outputs["scores"]) == [1]
    assert owner.vocabulary == ["made", "once"]


@pytest.mark.parametrize("rebinds", [False, True])
def test_rows_that_a_failed_batch_has_moved_to_a_new_list_stay(rebinds):
    owner, tracker = by_key(scores=[torch.ones(2)])
    with suppress(ValueError), tracker.batch(1, 1):
        owner.outputs["all"].append(torch.cat(owner.outputs["scores"]))
        if rebinds:
            owner.outputs["scores"] = []
        else:
            owner.outputs["scores"][:] = [torch.zeros(1)]
        raise ValueError
    assert gathered(tracker, owner.outputs["all"]) == [1, 1]


def test_an_empty_segment_goes_only_if_it_is_a_repeats():
    owner = Owner()
    tracker = OutputTracker([owner])
    owner.outputs += [torch.ones(2), torch.ones(0)]
    with tracker.batch(1, 0):
        owner.outputs.append(torch.ones(0))
    rows = torch.cat(owner.outputs)
    assert tracker.without_repeats(rows, [2, 0, 0])[1] == [2, 0]
    assert tracker.without_repeats(rows, [1, 1, 0])[1] == [1, 1, 0]  # these are not the items
