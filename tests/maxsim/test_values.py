"""maxsim's scores and gradients on both paths: sizes, masks, ties, special values and bad input."""

import itertools

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests import accuracy
from tests.maxsim.cases import FORWARD, bits, each_way, make, on, run, verify
from tests.support import (
    FLOATS,
    INTEGERS,
    LAYOUTS,
    bfloat16,
    float16,
    float32,
    host,
    rounded,
    tf32_in_cupy,
    widened,
)

pytestmark = pytest.mark.each_mainloop


@each_way
@pytest.mark.parametrize("masked", [False, True])
def test_sizes_around_tiles_and_warps(path, dtype, precision, masked):
    with on(path):
        for queries, docs in [((1, 1), (1, 1)), ((3, 43), (5, 64)), ((2, 7), (3, 65)), ((4, 32), (2, 180))]:
            verify(make(queries, docs, 128, dtype, masked), precision=precision)


@each_way
@pytest.mark.parametrize(
    "width", [5, 200, 264, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 64, 96, 130, 192, 256))]
)
def test_widths(path, dtype, precision, width):
    with on(path):
        verify(make((3, 23), (4, 50), width, dtype), precision=precision)


@each_way
def test_chunks_blocks_and_splits_change_no_winner(path, dtype, precision):
    inputs = make((5, 9), (131, 7), 64, dtype)
    small = {"maxsim_chunk_bytes": 20_000, "maxsim_block_bytes": 40_000, "maxsim_block_rows": 20}
    with on(path, **small, maxsim_docs_per_thread=1):
        verify(inputs, precision=precision)


@pytest.mark.parametrize("tokens", [3, 300])
def test_the_lists_of_rows_do_not_depend_on_their_segments_or_chunks(tokens):
    """With cursors for eight segments, for three, and in global memory; and with a document to a chunk."""
    inputs = make((23, 47), (9, tokens), 64, bfloat16)
    with on("tiles"):
        expected = bits(verify(inputs))
    for changes in (
        {"maxsim_cursor_bytes": 12 * tokens},
        {"maxsim_cursor_bytes": 0},
        {"maxsim_chunk_bytes": 1},
    ):
        with on("tiles", **changes):
            assert bits(verify(inputs))[2] == expected[2]


def test_a_loop_over_many_chunks_of_documents():
    with on("tiles", maxsim_chunk_bytes=1):
        verify(make((3, 5), (90, 3), 64, bfloat16))


@pytest.mark.full
def test_a_document_whose_cursors_do_not_fit_shared_memory():
    verify(make((3, 43), (2, 11_000), 64, bfloat16))


@each_way
def test_a_block_that_has_several_documents_keeps_them_apart(path, dtype, precision):
    with on(path, blocks_per_multiprocessor=0):
        verify(make((2, 5), (7, 100), 128, dtype), precision=precision)


@each_way
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(path, dtype, precision, layout):
    with on(path):
        verify(make((3, 5), (4, 9), 64, dtype), layout, precision)


def test_queries_and_masks_may_be_broadcast():
    inputs = make((1, 5), (4, 9), 64, bfloat16)
    arrays = {name: cupy.asarray(x) for name, x in inputs.items()}
    shared = {
        name: cupy.broadcast_to(arrays[name], (3, *inputs[name].shape[1:]))
        for name in ("query", "query_mask")
    }
    accuracy.exact(host(ops.maxsim(**arrays | shared)), host(ops.maxsim(**arrays)).repeat(3, 0))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(
            *pair, marks=() if pair in [(float32, bfloat16), (float16, FLOATS[3])] else pytest.mark.full
        )
        for pair in itertools.permutations(FLOATS, 2)
    ],
    ids=str,
)
def test_mixed_types(first, second):
    inputs = make((3, 5), (4, 9), 64, first) | {"docs": make((3, 5), (4, 9), 64, second)["docs"]}
    scores, *_ = verify(inputs)
    assert scores.dtype == (FLOATS[3] if FLOATS[3] in (first, second) else float32)
    if scores.dtype == float32:
        verify(inputs, precision="high")


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_integer_mask_keeps_whatever_is_not_zero(dtype):
    inputs = make((3, 5), (4, 9), 64, float32)
    top_bit = np.array(1, dtype) << 8 * dtype.itemsize - 1
    masks = {name: inputs[name] * top_bit for name in ("query_mask", "doc_mask")}
    assert bits(run(inputs | masks)) == bits(run(inputs))


@each_way
def test_padding_is_never_seen(path, dtype, precision):
    """All true products are negative, so a zero from padding would win. Masked tokens hold NaN and inf."""
    inputs = make((3, 6), (5, 100), 128, dtype)
    inputs["query"], inputs["docs"] = np.abs(inputs["query"]), -np.abs(inputs["docs"])
    inputs["doc_mask"][1], inputs["doc_mask"][2, :70], inputs["query_mask"][1] = False, False, False
    with on(path):
        scores, dquery, ddocs = clean = verify(inputs, precision=precision)
        inputs["query"][~inputs["query_mask"]], inputs["docs"][~inputs["doc_mask"]] = np.inf, np.nan
        assert bits(run(inputs, precision=precision)[:1]) == bits(clean[:1])
        assert bits(verify(inputs, precision=precision)) == bits(clean)
    assert not scores[1].any() and not scores[:, 1].any() and (scores[::2, ::2] < 0).all()
    assert not dquery[~inputs["query_mask"]].any() and not ddocs[~inputs["doc_mask"]].any()


@each_way
def test_a_tie_goes_to_the_first_token_that_counts(path, dtype, precision):
    """In document b, the tokens from b on are all equal, and those before it are masked."""
    inputs = make((2, 3), (70, 130), 128, dtype, masked=False)
    # Products of integers are exact, in whatever order cuBLAS adds them.
    inputs = {name: rounded(np.round(4 * widened(x)), dtype) for name, x in inputs.items()}
    inputs["docs"][:] = inputs["docs"][0, 0]
    inputs["doc_mask"] = np.arange(130) >= np.arange(70)[:, None]
    with on(path):
        *_, ddocs = run(inputs, precision=precision)
    np.testing.assert_array_equal(ddocs.any(2), np.eye(70, 130, dtype=bool))


@each_way
def test_many_ties(path, dtype, precision):
    inputs = make((4, 9), (6, 150), 128, dtype)
    for name in ("query", "docs"):
        inputs[name] = rounded(np.rint(widened(inputs[name]) / 4), dtype)
    with on(path):
        verify(inputs, precision=precision)


@each_way
def test_the_first_nan_wins(path, dtype, precision):
    inputs = make((3, 4), (3, 130), 128, dtype, masked=False)
    inputs["docs"][1, [3, 9, 66], [0, 1, 2]] = np.nan, -np.nan, np.nan
    inputs["query"][2, 1, 5] = np.nan
    with on(path):
        scores, dquery, _ = verify(inputs, precision=precision)
    assert np.isnan(scores).tolist() == [[False, True, False], [False, True, False], [True] * 3]
    assert np.isnan(dquery[0, :, 0]).all() and not np.isnan(dquery[0, :, 1:]).any()


@each_way
def test_a_document_of_minus_infinity_is_not_empty(path, dtype, precision):
    inputs = make((2, 3), (2, 100), 128, dtype, masked=False)
    inputs["query"][..., 0], inputs["docs"][0, :, 0] = 1, -np.inf
    inputs |= {"query_mask": np.ones((2, 3), bool), "doc_mask": np.arange(100) >= np.array([[69], [0]])}
    with on(path):
        scores, _, ddocs = verify(inputs, precision=precision)
    assert np.isneginf(scores[:, 0]).all() and np.flatnonzero(ddocs[0].any(1)).tolist() == [69]


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_long_sums_of_one_sign(dtype):
    """One token wins 6,000 rows, and one row meets 6,000 documents."""
    for queries, docs in [((2000, 3), (1, 1)), ((1, 1), (6000, 1))]:
        inputs = {name: np.abs(x) for name, x in make(queries, docs, 8, dtype, masked=False).items()}
        _, dquery, ddocs = run(inputs)
        for got, other in ((dquery, "docs"), (ddocs, "query")):
            expected = np.broadcast_to(widened(inputs[other]).sum((0, 1)), got.shape)
            accuracy.summed(got, expected, expected)


@pytest.mark.parametrize("path", ["tiles", "wide_tiles", "blocks"])
def test_high_precision_has_float16s_bound_and_float32s_range(path):
    inputs = make((3, 5), (4, 40), 128, float32)
    rng = np.random.default_rng(2)
    inputs["query"] *= 10 ** rng.uniform(-15, 15, (3, 1, 1)).astype(float32)
    inputs["docs"] *= 10 ** (rng.uniform(-15, 15, (4, 1, 1)) + rng.uniform(0, 0.5, (4, 40, 1))).astype(
        float32
    )
    inputs["docs"][0, 0] = 0
    with on(path):
        scores, *_ = verify(inputs, precision="high")
    np.testing.assert_allclose(scores, *FORWARD.expected(inputs), rtol=accuracy.NORMWISE[float16] / 4)


def test_auto_follows_tf32_and_16_bit_inputs_ignore_precision():
    single, half = (make((3, 5), (4, 9), 64, dtype) for dtype in (float32, bfloat16))
    highest, high = (bits(run(single, precision=name)) for name in ("highest", "high"))
    assert bits(run(single, precision="auto")) == highest != high
    with tf32_in_cupy():
        assert [bits(run(single, precision=name)) for name in ("highest", "auto")] == [highest, high]
    assert bits(run(half, precision="high")) == bits(run(half))


@each_way
def test_the_three_entries_agree_to_the_bit(path, dtype, precision):
    inputs = make((3, 43), (5, 64), 128, dtype)
    arrays = {name: cupy.asarray(x) for name, x in inputs.items()} | {"precision": precision}
    with on(path):
        apart = ops.maxsim(**arrays), *ops.maxsim_backward(1.0, **arrays)
        assert bits(map(host, apart)) == bits(run(inputs, precision=precision))


@pytest.mark.sim
@each_way
def test_block_order_changes_no_bit(path, dtype, precision):
    inputs = make((5, 43), (9, 64), 128, dtype)
    with on(path):
        expected = bits(run(inputs, precision=precision))
        with cupysim.block_order("reverse"):
            assert bits(run(inputs, precision=precision)) == expected


@pytest.mark.parametrize(
    "grad", [np.float16(0.5), np.full((), 0.5), np.full((3, 1), 0.5, bfloat16)], ids=repr
)
def test_grad_broadcasts_and_has_any_float_type(grad):
    inputs = make((3, 5), (4, 9), 64, float32)
    assert bits(run(inputs, grad)) == bits(run(inputs, np.full((3, 4), 0.5, float32)))


@pytest.mark.parametrize("empty", range(5))
def test_an_empty_axis_gives_zeros(empty):
    a, s, b, t, width = (0 if axis == empty else 2 + axis for axis in range(5))
    results = run(make((a, s), (b, t), width, float32))
    assert [x.shape for x in results] == [(a, b), (a, s, width), (b, t, width)]
    assert not any(x.any() for x in results)


def zeros(*shape, dtype=float32):
    return cupy.broadcast_to(cupy.zeros((), dtype), shape)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (lambda: {"query": zeros(5, 8)}, ValueError, r"query must have shape \(queries, tokens, width\)"),
        (
            lambda: {"docs": zeros(1, 4, 9, 8)},
            ValueError,
            r"docs must have shape \(documents, tokens, width\), or \(3, documents, tokens, width\)",
        ),
        (lambda: {"docs": zeros(9, 8)}, ValueError, "docs must have shape"),
        (lambda: {"docs": zeros(3, 1, 4, 9, 8)}, ValueError, "docs must have shape"),
        (lambda: {"docs": zeros(3, 4, 9, 7)}, ValueError, "docs must have width 8 like query, got 7"),
        (
            lambda: {"docs": zeros(3, 4, 9, 8), "doc_mask": zeros(4, 9, dtype=bool)},
            ValueError,
            r"doc_mask must have shape \(3, 4, 9\)",
        ),
        (lambda: {"docs": zeros(4, 9, 7)}, ValueError, "docs must have width 8 like query, got 7"),
        (lambda: {"doc_mask": zeros(9, 4, dtype=bool)}, ValueError, r"doc_mask must have shape \(4, 9\)"),
        (lambda: {"query_mask": zeros(5, dtype=bool)}, ValueError, r"query_mask must have shape \(3, 5\)"),
        (lambda: {"doc_mask": zeros(4, 9)}, TypeError, "doc_mask must be bool or an integer type"),
        (lambda: {"precision": "medium"}, ValueError, "precision must be one of"),
        (lambda: {"query": zeros(2**16, 2**15, 8)}, ValueError, r"query must have at most 2\^30 tokens"),
        (lambda: {"docs": zeros(1, 2**31, 8)}, ValueError, r"docs must .* at most 2\^30"),
        (lambda: {"grad": zeros(4, 3)}, ValueError, r"grad must broadcast to shape \(3, 4\)"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=f"^maxsim_backward: {words}"):
        ops.maxsim_backward(**{"grad": 1.0, "query": zeros(3, 5, 8), "docs": zeros(4, 9, 8)} | changes())
