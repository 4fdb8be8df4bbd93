"""The stand-in streams' rules, and our own use of streams under them."""

import pytest
import torch
import torch.distributed as dist

from lightning_coll import collectives
from tests.harness import run_ranks
from tests.parallel.models import Net, assert_close, fit, plain_loop, weights
from tests.strict_streams import StrictError, checked

ORDERINGS = {
    "wait_stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "an event": lambda side: side.record_event().wait(),
    "the host": lambda side: side.synchronize(),
    "a third stream": lambda side: (relay := torch.cuda.Stream()).wait_stream(side) or relay.synchronize(),
}


def on_a_side_stream(action):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        action()
    return side


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_read_must_be_ordered_after_its_write(ordering):
    with checked():
        x = torch.zeros(4)
        side = on_a_side_stream(lambda: x[:2].add_(1))
        assert x[2:].sum() == 0
        with pytest.raises(StrictError, match=r"sum.* on the default stream reads memory that add_.* on a side stream"):
            x.sum()
        ORDERINGS[ordering](side)
        assert x.sum() == 2


def test_a_wait_covers_only_what_came_before_it():
    with checked():
        x, side = torch.zeros(4), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        x.add_(1)
        with torch.cuda.stream(side), pytest.raises(StrictError, match="reads memory that add_"):
            x.sum()


def test_a_write_must_be_ordered_after_a_read_though_reads_need_no_order():
    with checked():
        x = torch.ones(4)
        on_a_side_stream(x.sum)
        assert x.sum() == 4
        with pytest.raises(StrictError, match=r"writes memory that sum.* reads"):
            x.zero_()


def _collectives_on_streams():
    dist.init_process_group("strict")
    with checked():
        x = torch.ones(2)
        side = on_a_side_stream(lambda: x.add_(1))
        with pytest.raises(StrictError, match="all_reduce on its group's stream writes memory that add_"):
            dist.all_reduce(x)
        with torch.cuda.stream(side):
            work = dist.all_reduce(x, async_op=True)
        on_a_side_stream(work.wait)
        torch.cuda.current_stream().wait_stream(side)
        with pytest.raises(StrictError, match="reads memory that all_reduce"):
            x.sum()
        work.wait()
        return x.sum().item()


def test_a_collective_follows_the_stream_of_its_launch_and_wait_orders_only_the_current_one():
    assert run_ranks(_collectives_on_streams, 2, backend="strict") == [8, 8]


def _our_collectives():
    collectives.init(backend="strict")
    results = []
    with checked():
        for call in (collectives.all_reduce, collectives.all_gather, collectives.reduce_scatter, collectives.broadcast):
            x = torch.ones(2)
            handle = call(x, stream=on_a_side_stream(x.exp2_), async_op=True)
            results.append(handle.wait().sum().item())
    return results


def test_our_collectives_run_on_the_stream_they_are_given_and_wait_orders_the_current_one():
    assert run_ranks(_our_collectives, 2, backend="strict") == [[8, 8, 4, 4]] * 2


class StartsOnASideStream(Net):
    """Weights that are still being gathered are first read there, and at the same time on the default stream."""

    def training_step(self, batch, _):
        with torch.no_grad():
            side = on_a_side_stream(lambda: [param.sum() for param in self.parameters()])
        loss = self.loss(batch)
        torch.cuda.current_stream().wait_stream(side)
        return loss


def test_overlapped_weights_are_ready_on_every_stream_that_uses_them():
    def train():
        module = StartsOnASideStream()
        with checked():
            fit(module, {"grad_sync": "reduce_scatter", "overlap_param_gather": True}, batches=3)
        return weights(module)

    expected = Net()
    plain_loop(expected, 2, batches=3)
    assert_close(run_ranks(train, 2, backend="strict"), [weights(expected)] * 2)
