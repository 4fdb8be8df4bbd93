"""Values at the edges of their types, segments, objects, handles and autograd modes, on three ranks."""

import numpy as np
import pytest
import torch

from lightning_coll import collectives as c
from lightning_coll import ranks
from lightning_coll.comm import calls
from tests.collectives.helpers import error_of, run_connected


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=ranks.get_device())


def half_precision_is_summed_in_float32(rank):
    assert c.all_reduce(tensor(30000.0, torch.float16), "mean") == 30000
    assert c.all_reduce(tensor([256.0, 1.0, 1.0][rank], torch.bfloat16)) == 258
    limits = torch.finfo(torch.bfloat16)
    extremes = [limits.min, limits.max, limits.smallest_normal * limits.eps]
    assert c.all_reduce(tensor(extremes, torch.bfloat16), "mean").tolist() == extremes
    assert c.reduce_scatter(tensor(extremes, torch.bfloat16), "mean").tolist() == [extremes[rank]]


def bool_holds_only_zero_and_one(rank):
    assert c.all_reduce(tensor([True])).view(torch.uint8).tolist() == [1]


def unsigned_values_keep_their_order(rank):
    values = np.array([[1, 2**63, 2**64 - 1][rank]], dtype=np.ulonglong)
    assert c.all_reduce(values.copy(), "max").tolist() == [2**64 - 1]
    assert c.all_reduce(values, "min").tolist() == [1]


def nan_on_any_one_rank_survives(rank):
    for op in ("min", "max"):
        values = tensor([torch.nan if i == rank else 1.0 for i in range(4)])
        assert c.all_reduce(values, op).isnan().tolist() == [True, True, True, False]


def a_view_changes_only_its_own_elements(rank):
    whole = tensor([1.0] * 5)
    c.all_reduce(whole[::2])
    c.broadcast(whole[1::2].add_(rank), root=2)
    assert whole.tolist() == [3, 3, 3, 3, 3]
    record = np.ones(1, dtype=[("score", "float32"), ("flag", "int8")])
    c.all_reduce(record["score"])
    assert record.tolist() == [(3, 1)]


def data_that_cannot_be_reduced_still_moves(rank):
    assert c.all_gather(tensor(complex(rank, -rank))).tolist() == [0, 1 - 1j, 2 - 2j]
    frozen = np.broadcast_to(np.int16(7), (2,))
    assert c.broadcast(frozen if rank == 0 else np.zeros(2, np.int16)).tolist() == [7, 7]


def segments_differ_in_number_and_size(rank):
    data, sizes = [([-1, -2, -3], [2, 0, 1]), ([], []), ([-4], None)][rank]
    values, all_sizes, offsets = c.all_gather_v(tensor(data, torch.int64), sizes)
    assert (values.tolist(), all_sizes, offsets) == ([-1, -2, -3, -4], [2, 0, 1, 1], [0, 2, 2, 3])


def objects_arrive_whole(rank):
    objects = ["żółw\0", b"\x00\xff" * 100_000, {"a": [None, 1.5, {3}]}]
    assert c.all_gather_object(objects[rank]) == objects
    assert [c.broadcast_object(objects[rank], root) for root in range(3)] == objects
    assert c.broadcast_object("" if rank == 0 else lambda: "never pickled") == ""


def handles_can_be_waited_for_in_any_order(rank):
    handles = [
        c.all_reduce(tensor([1.0, 2.0]), async_op=True),
        c.all_reduce(tensor([1 << rank]), "bor", async_op=True),
        c.reduce_scatter(tensor([1.0, 2.0, 3.0]), async_op=True),
        c.all_gather(tensor(rank), async_op=True),
    ]
    for handle in handles[rank:] + handles[:rank]:
        handle.wait()
    assert [handle.wait().tolist() for handle in handles] == [[3, 6], [7], [3 * (rank + 1)], [0, 1, 2]]


def a_barrier_has_a_handle_too(rank):
    handle = c.barrier(async_op=True)
    assert (handle.wait(), handle.wait()) == (None, None)


def a_second_wait_does_not_write_again(rank):
    values = tensor([1.0], torch.float16)
    handle = c.all_reduce(values, async_op=True)
    handle.wait().zero_()
    assert handle.wait() is values and values.tolist() == [0]


def autograd_modes_make_no_difference(rank):
    weight = torch.nn.Parameter(tensor([float(rank)]))
    assert c.all_reduce(weight, "mean") is weight and weight.tolist() == [1] and weight.grad_fn is None
    with torch.inference_mode():
        inside, later = tensor([rank, 1], torch.int16), tensor([float(rank)])
        assert c.all_gather_v(inside).values.tolist() == [0, 1, 1, 1, 2, 1]
        assert c.reduce_scatter(inside, "max").tolist() == [[2], [1], []][rank]
        assert c.all_reduce(weight, "max").tolist() == [1]
        assert c.all_gather_object(rank) == [0, 1, 2]
        handle = c.all_reduce(inside, async_op=True)
    assert handle.wait().tolist() == [3, 3]
    assert c.all_reduce(later, "mean").tolist() == [1]


def overwriting_what_backward_needs_is_an_error(rank):
    alone = c.groups.create("alone", [0])
    cases = [(c.all_reduce, True), (lambda x: c.broadcast(x, root=1), rank != 1)]
    cases += [(lambda x: c.all_reduce(x, "max", group=alone), False)] * alone.is_member
    for collective, overwrites in cases:
        loss = tensor(rank + 1.0).requires_grad_().sqrt()  # its derivative is computed from its result
        collective(loss.detach())
        assert ("modified by an inplace operation" if overwrites else "no error") in error_of(loss.backward)


def a_stream_orders_the_call(rank):
    if ranks.get_device().type != "cuda":
        with pytest.raises(TypeError, match=r"torch\.cuda\.Stream"):
            c.all_reduce(tensor([1.0]), stream="side")
        return
    values, side = tensor([0.0] * 1024), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # a call on any other stream would read the zeros
        values.fill_(rank)
    assert c.all_reduce(values, stream=side, async_op=True).wait().unique().tolist() == [3]


def waits_are_on_record_for_the_watchdog(rank):
    seen = []
    calls.observers.append(lambda call: lambda: seen.append(call))
    c.all_reduce(tensor([1.0, 2.0]), "max")
    calls.observers.pop()
    assert {(call.operation, tuple(call.ranks)) for call in seen} == {("all_reduce(float32[2], op='max')", (0, 1, 2))}
    assert len({call.turn[0] for call in seen}) == 2  # the control channel, then the data channel


CHECKS = [
    half_precision_is_summed_in_float32,
    bool_holds_only_zero_and_one,
    unsigned_values_keep_their_order,
    nan_on_any_one_rank_survives,
    a_view_changes_only_its_own_elements,
    data_that_cannot_be_reduced_still_moves,
    segments_differ_in_number_and_size,
    objects_arrive_whole,
    handles_can_be_waited_for_in_any_order,
    a_barrier_has_a_handle_too,
    a_second_wait_does_not_write_again,
    autograd_modes_make_no_difference,
    overwriting_what_backward_needs_is_an_error,
    a_stream_orders_the_call,
    waits_are_on_record_for_the_watchdog,
]


def test_edge_cases(backend):
    run_connected(lambda: [check(ranks.get_global_rank()) for check in CHECKS], 3, backend=backend)


def test_a_compiled_function_breaks_its_graph_at_each_call():
    def run_compiled():
        graphs = []

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def step(x):
            total = c.all_reduce(x + 1, async_op=True).wait()
            ranks.barrier_if_distributed()
            return c.all_gather_v(total).values * x, c.broadcast_object("word")

        results = [step(tensor([value])) for value in (1.0, 2.0, 3.0)]
        return [(values.tolist(), word) for values, word in results], len(graphs)

    # Two graphs: the addition and the product, and nothing of this package's.
    assert run_connected(run_compiled, 2) == [([([value] * 2, "word") for value in (4, 12, 24)], 2)] * 2
