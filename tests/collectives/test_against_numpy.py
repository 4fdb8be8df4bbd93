"""Every op, dtype and layout against NumPy. Each rank draws all ranks' inputs, so it knows the answer."""

import itertools

import numpy as np
import pytest
import torch

from lightning_coll import collectives, ranks
from tests.collectives.helpers import run_connected
from tests.harness import run_ranks

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
UFUNCS = {"sum": np.add, "mean": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
SHAPES = [(), (0,), (1,), (7,), (2, 0), (5, 3), (2, 3, 2)]
FORMS = ["tensor", "strided tensor", "transposed tensor", "cpu tensor", "array", "reversed array", "swapped array"]


def draw(rng, dtype, shape, op=None):
    """Floats are held as float64, and chosen so that sums and products are exact in float32, in any order."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = np.asarray(rng.integers(-63, 64, shape) / 8)
    if op in ("min", "max", None):
        special = rng.choice([np.nan, -np.nan, np.inf, -np.inf], shape)
        values = np.where(rng.random(shape) < 0.2, special, values)
    return values


def rounded(values, dtype):
    return as_numpy(torch.tensor(values).to(getattr(torch, dtype))) if dtype in FLOATS else values


def reduce(inputs, op, dtype):
    result = np.asarray(UFUNCS[op].reduce(np.stack(inputs), dtype=inputs[0].dtype))
    return rounded(result / len(inputs) if op == "mean" else result, dtype)


def as_numpy(data):
    if isinstance(data, torch.Tensor):
        data = (data.double() if data.is_floating_point() else data).cpu().numpy()
    return data.astype(np.float64) if data.dtype.kind == "f" else data


def present(values, dtype, form):
    """A fresh copy of ``values``, as a caller might hold it."""
    if "array" in form and dtype != "bfloat16":
        array = values.astype(np.dtype(dtype).newbyteorder() if "swapped" in form else dtype)
        return array[::-1].copy()[::-1] if "reversed" in form and array.ndim else array
    tensor = torch.tensor(values).to("cpu" if "cpu" in form else ranks.get_device(), getattr(torch, dtype))
    if "strided" in form:
        return tensor.new_empty(*tensor.shape, 2)[..., 1].copy_(tensor)
    return tensor.transpose(0, -1).contiguous().transpose(0, -1) if "transposed" in form else tensor


def expect(result, expected, like, case):
    assert type(result) is type(like) and result.shape == expected.shape, case
    if isinstance(like, torch.Tensor):
        assert (result.dtype, result.device) == (like.dtype, like.device), case
    else:
        assert result.dtype.name == like.dtype.name, case
    np.testing.assert_array_equal(as_numpy(result), expected, err_msg=case)


def call(rng, function, *args):
    if rng.random() < 0.5:
        return function(*args)
    handle = function(*args, async_op=True)
    first = handle.wait()
    assert handle.wait() is first
    return first


def check_reductions(rng, rank, size):
    cases = 0
    shapes = itertools.cycle(SHAPES[:3] + SHAPES[4:5])
    for op, dtype in itertools.product(UFUNCS, DTYPES):
        if (op.startswith("b") and dtype in FLOATS) or (op == "mean" and dtype not in FLOATS):
            continue
        for shape in (next(shapes), SHAPES[rng.choice([3, 5, 6])]):
            form = FORMS[(rng.integers(len(FORMS)) + rank) % len(FORMS)]
            case = f"{op} of {dtype}{shape} as {form}"
            inputs = [draw(rng, dtype, shape, op) for _ in range(size)]
            expected, data = reduce(inputs, op, dtype), present(inputs[rank], dtype, form)
            share = call(rng, collectives.reduce_scatter, data, op)
            expect(share, np.array_split(np.atleast_1d(expected), size)[rank], data, f"reduce_scatter: {case}")
            expect(data, inputs[rank], data, f"input of reduce_scatter: {case}")
            assert call(rng, collectives.all_reduce, data, op) is data
            expect(data, expected, data, f"all_reduce: {case}")
            cases += 1
    return cases


def check_movement(rng, rank, size):
    cases = 0
    for dtype in DTYPES:
        for index in rng.choice(len(SHAPES), 3, replace=False):
            shape, form = SHAPES[index], FORMS[(rng.integers(len(FORMS)) + rank) % len(FORMS)]
            case = f"{dtype}{shape} as {form}"
            inputs, root = [draw(rng, dtype, shape) for _ in range(size)], int(rng.integers(size))
            data = present(inputs[rank], dtype, form)
            expect(call(rng, collectives.all_gather, data), np.stack(inputs), data, f"all_gather: {case}")
            assert call(rng, collectives.broadcast, data, root) is data
            expect(data, inputs[root], data, f"broadcast: {case}")

            lengths = rng.integers(0, 4, size).tolist()
            inputs = [draw(rng, dtype, (length, *shape)) for length in lengths]
            data = present(inputs[rank], dtype, form)
            values, sizes, offsets = call(rng, collectives.all_gather_v, data)
            expect(values, np.concatenate(inputs), data, f"all_gather_v: {case}")
            assert (sizes, offsets) == (lengths, [sum(lengths[:i]) for i in range(size)])
            cases += 1
    return cases


def check_all(seed):
    arguments = np.random.default_rng(seed), ranks.get_global_rank(), ranks.get_world_size()
    return check_reductions(*arguments), check_movement(*arguments)


@pytest.mark.parametrize("world", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_every_op_dtype_and_layout(backend, world):
    assert run_connected(check_all, world, world, backend=backend) == [(166, 39)] * world


def test_a_lone_process_needs_no_init():
    (outcome,) = run_ranks(lambda: (check_all(0), torch.distributed.is_initialized()), 1)
    assert outcome == ((166, 39), False)
