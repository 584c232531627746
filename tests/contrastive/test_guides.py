"""info_nce_loss with hardness weights, with a gap for each query, and with a guide."""

import cupy
import numpy as np
import pytest
from cupy.cuda import Stream

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests import accuracy
from tests.contrastive.cases import Case, make, on
from tests.contrastive.guided import GUIDES, clear_of_ties, gaps_for, guide_for, guided
from tests.counting import count
from tests.graphs import captured, no_collection
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64, host, laid_out, rounded
from tests.toolchain import launched_kernels

MIB = 1 << 20


def bits(value, gradients):
    return [np.asarray(x).tobytes() for x in (value, *gradients)]


@pytest.mark.parametrize(
    ("dtype", "path"),
    [
        (float32, "blocks"),
        (bfloat16, "tiles"),
        (bfloat16, "wide_tiles_in_strips"),
        full(float64, "strips"),
        full(float16, "blocks"),
        full(float16, "wide_tiles_in_blocks"),
    ],
    ids=str,
)
@pytest.mark.each_mainloop
def test_hardness(dtype, path):
    """The temperature's gradient, too, sees nothing of the addend."""
    with on(path):
        make("info_nce", 70, 72, dtype).but(hardness=3.0).learnable().check()


@pytest.mark.parametrize("path", [full("blocks"), full("tiles"), full("wide_tiles")])
def test_hardness_on_rows_that_are_rounded_but_not_normalised(path):
    """Their row scales are levelled between the passes, and the addend must follow."""
    case = make("mined", 70, 72, float32, temperature=20.0)
    case = case.but(hardness=0.1, normalize=False, precision="high", max_negative_gap=None)
    with on(path):
        case.check(case.embeddings, held_to=float16)


@pytest.mark.parametrize("path", ["tiles", full("wide_tiles"), full("large_blocks")])
def test_a_hardened_copy_of_the_positive_still_cancels_its_gradient(path):
    key, noise = np.random.default_rng(0).normal(size=(2, 128, 128))
    key[1] = key[0]
    rows = {"query": rounded(key + 0.5 * noise, bfloat16), "key": rounded(key, bfloat16)}
    case = Case(ops.info_nce_loss, {**rows, "temperature": 0.1, "hardness": 1.0})
    with on(path):
        _, (dquery,) = case.run(("query",))
    accuracy.normwise(dquery[:2], case.expected(("query",))[1][0][:2])


def test_a_hardness_of_0_takes_the_plain_kernels():
    case = make("info_nce", 8, 72, float32)
    found = []
    for more in ({}, {"hardness": 0}, {"hardness": 0.0}, {"hardness": 3.0}):
        with on("blocks"), launched_kernels() as kernels:
            case.but(**more).learnable().run(case.differentiable)
        found.append(any("Hardened" in each.expression for each in kernels))
    assert found == [False, False, False, True]


def test_a_hardness_that_changes_from_call_to_call():
    """0 has a plan of its own, and neither may serve the other."""
    case = make("info_nce", 70, 72, float32)
    with on("blocks"):
        for hardness in (0.0, 3.0, 1.0, 0.0):
            case.but(hardness=hardness).learnable().check()


@pytest.mark.parametrize(
    ("dtype", "path", "gap_type"),
    [(float32, "blocks", float32), (bfloat16, "tiles", float64), full(float64, "blocks", float16)],
    ids=str,
)
@pytest.mark.each_mainloop
def test_a_gap_for_each_query(dtype, path, gap_type):
    case = make("mined", 70, 72, dtype)
    gaps = gaps_for(case, gap_type)
    gaps[:3] = np.inf, -np.inf, np.nan
    with on(path):
        case.but(max_negative_gap=gaps).check()


@pytest.mark.parametrize(
    ("dtype", "path", "guide_type", "guide_width"),
    [
        (float32, "blocks", float32, 24),
        (float32, "strips", bfloat16, 24),
        (bfloat16, "tiles", bfloat16, 24),  # narrow rows, in one block
        (bfloat16, "wide_tiles_in_strips", float32, 24),
        (bfloat16, "wide_tiles_in_blocks", bfloat16, 24),
        full(float64, "blocks", float64, 5),
        full(float16, "strips", float16, 24),
        full(float16, "tiles", float16, 200),  # the guide's slices are half a word wide
        full(float32, "tiles", bfloat16, 264),
    ],
    ids=str,
)
@pytest.mark.each_mainloop
def test_a_guide(dtype, path, guide_type, guide_width):
    with on(path):
        guided(70, 72, dtype, guide_width, guide_type).check()


@pytest.mark.sm90
@pytest.mark.full
@pytest.mark.parametrize(("dtype", "guide_width"), [(float16, 200), (bfloat16, 264)], ids=str)
@pytest.mark.parametrize("path", ["wide_tiles", "wide_tiles_in_blocks"])
@pytest.mark.parametrize("sm90_by_default", ["forward"], indirect=True)
def test_hoppers_mainloop_serves_the_guide_and_the_loss(path, dtype, guide_width):
    with on(path), launched_kernels() as kernels:
        guided(70, 72, dtype, guide_width).but(hardness=3.0).check()
    fused = [each for each in kernels if "MarkPairs" in each.expression or "Guided" in each.expression]
    assert len(fused) >= 2 and all(each.target for each in fused)


@pytest.mark.each_mainloop
@pytest.mark.parametrize("wrt", [("query", "key", "negatives"), ("negatives",)], ids="+".join)
@pytest.mark.parametrize(
    ("dtype", "path"), [(float32, "blocks"), (bfloat16, "wide_tiles_in_blocks")], ids=str
)
def test_a_guide_in_loops_over_blocks(dtype, path, wrt):
    """Blocks that hold no wanted row are skipped, and the marks must still be those of the block at hand."""
    with on(path):
        clear_of_ties(guided(200, 72, dtype)).check(wrt)


def test_a_guide_in_a_loop_over_the_strips_of_a_block():
    with tuning.override(pairs_block_bytes=100_000):
        clear_of_ties(guided(150, 8, float32, guide_type=float64)).check()


@pytest.mark.parametrize(("dtype", "path"), [(float32, "blocks"), (bfloat16, "wide_tiles")], ids=str)
@pytest.mark.each_mainloop
def test_a_guide_with_the_other_options(dtype, path):
    case = guided(70, 72, dtype, form="mined")
    case = case.but(max_negative_gap=gaps_for(case), hardness=3.0)
    with on(path):
        case.learnable().check()
        case.but(reduction="none").check(case.embeddings, grad=np.linspace(-1, 2, 70, dtype=float32))
        case.but(in_batch_negatives=False).check(("negatives",))


def test_a_guide_is_normalised_even_if_the_rows_are_not():
    with on("blocks"):
        guided(70, 72, float32).but(normalize=False, temperature=20.0).check()


def test_a_guide_without_negatives():
    with on("blocks"):
        guided(70, 72, float32, form="info_nce").check()


@pytest.mark.full
def test_high_precision_rounds_the_guide_too():
    case = guided(70, 72, float32).but(precision="high")
    exact = {name: rounded(case.arguments[name], float16).astype(float32) for name in GUIDES}
    with on("tiles"), launched_kernels() as kernels:
        case.but(**exact).check(case.embeddings, held_to=float16)
    assert [each for each in kernels if each.expression.startswith("matmul<Resident<f16")]


def test_the_model_as_its_own_guide_changes_nothing():
    case = make("mined", 70, 72, float32)
    itself = case.but(**{name: case.arguments[of] for name, of in GUIDES.items()})
    with on("blocks"):
        assert bits(*itself.run(case.differentiable)) == bits(*case.run(case.differentiable))


def test_at_a_gap_of_0_a_row_that_the_guide_finds_equal_to_the_positive_stays():
    case = guided(70, 72, float32, form="moco")
    alike = {name: case.arguments["guide_key"][:1].repeat(len(case.arguments[name]), 0) for name in GUIDES}
    alike["guide_query"] = case.arguments["guide_query"]
    with on("blocks"):
        value, _ = case.but(**alike, max_negative_gap=0.0).run(("query",))
    accuracy.loss_value(value, make("moco", 70, 72, float32).expected(())[0])


@pytest.mark.parametrize(("dtype", "path"), [(float32, "blocks"), (bfloat16, "tiles")], ids=str)
@pytest.mark.each_mainloop
def test_a_guide_that_leaves_nothing_gives_0(dtype, path):
    case = guided(70, 72, dtype).but(max_negative_gap=-3.0)
    with on(path):
        value, gradients = case.run(case.differentiable)
    assert value == 0 and not any(x.any() for x in gradients)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("dtype", "path"), [(float32, "blocks"), (bfloat16, "tiles")], ids=str)
def test_a_row_of_the_guide_that_is_not_finite_leaves_out_nothing(dtype, path, value):
    case = guided(70, 72, dtype)
    for name, row in zip(GUIDES, (3, 9, 5), strict=True):
        case.arguments[name][row, 1] = value
    with on(path):
        case.check()


@pytest.mark.parametrize("empty", [("query",), ("negatives",), ("query", "key", "key_ids", "negatives")])
def test_a_guide_of_no_rows(empty):
    case = make("retrieval", 8, 72, float32).but(key_offset=0, reduction="sum")
    case = case.but(**{name: case.arguments[name][:0] for name in empty})
    with on("blocks"):
        case.but(**guide_for(case, 24, float32), max_negative_gap=gaps_for(case)).check(case.embeddings)


@pytest.mark.parametrize("layout", ["transposed", "reversed", "strided"])
def test_the_layouts_of_a_guide_and_of_gaps_change_no_bit(layout):
    case = guided(70, 72, float32)
    case = case.but(max_negative_gap=gaps_for(case))
    moved = {name: laid_out(case.arguments[name], layout) for name in (*GUIDES, "max_negative_gap")}
    with on("blocks"):
        _, expected = case.run(("query", "key"))
        got = ops.info_nce_loss_backward(1.0, **case.on_device() | moved)
    assert bits(0, map(host, got)) == bits(0, expected)


@pytest.mark.parametrize(("dtype", "path"), [(float32, "blocks"), full(bfloat16, "wide_tiles")], ids=str)
def test_a_graph_reads_the_guide_and_the_gaps_at_each_launch(dtype, path):
    first, second = (guided(70, 72, dtype, form="mined", seed=seed).but(hardness=3.0) for seed in range(2))
    first = first.but(max_negative_gap=np.zeros(70, float32))
    second = second.but(max_negative_gap=gaps_for(second))
    with on(path), no_collection(), Stream() as stream:
        expected = second.run(second.differentiable)
        arrays = first.on_device()
        step = ops.value_and_grad(ops.info_nce_loss, first.differentiable)
        graph, (value, gradients) = captured(stream, lambda: step(**arrays))
        for name, x in second.arguments.items():
            if isinstance(x, np.ndarray):
                arrays[name].set(x)
        graph.launch()
        assert bits(host(value), map(host, gradients)) == bits(*expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"hardness": -1.0}, ValueError, "hardness must be finite and in"),
        ({"hardness": np.nan}, ValueError, "hardness must be finite"),
        ({"hardness": np.ones(1)}, TypeError, "hardness must be a real number"),
        ({"max_negative_gap": None}, ValueError, "max_negative_gap must be given with guide_query"),
        ({"max_negative_gap": np.inf}, ValueError, "max_negative_gap must be finite"),
        ({"max_negative_gap": np.ones(3)}, ValueError, r"max_negative_gap must have shape \(4,\)"),
        ({"max_negative_gap": np.ones((4, 1))}, ValueError, r"max_negative_gap must have shape \(4,\)"),
        ({"max_negative_gap": np.ones(4, int)}, TypeError, "max_negative_gap must"),
        ({"guide_query": None}, ValueError, "guide_query must be given with guide_key"),
        ({"guide_key": None}, ValueError, "guide_key must be given with guide_query"),
        ({"guide_negatives": None}, ValueError, "guide_negatives must be given with guide_query and neg"),
        ({"negatives": None}, ValueError, ": negatives must be given with guide_negatives"),
        ({"guide_query": np.ones(4)}, ValueError, "guide_query must have two axes"),
        ({"guide_key": np.ones((7, 5))}, ValueError, "guide_key must have width 24 like guide_query"),
        ({"guide_key": np.ones((4, 24))}, ValueError, "guide_key must have the 7 rows of key"),
        ({"guide_negatives": np.ones((4, 24), int)}, TypeError, "guide_negatives must"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        ops.info_nce_loss(**guided(4, 8, float32).but(**changes).on_device())


@pytest.mark.parametrize("name", [*GUIDES, "max_negative_gap", "hardness"])
def test_there_is_no_gradient_for(name):
    with pytest.raises(ValueError, match=name):
        guided(4, 8, float32).run((name,))


def peak_bytes(rows, width, dtype, guide_width, guide_type):
    """Of value and gradients, beyond the inputs and the gradients, with a column of hard negatives."""
    with cupysim.trace(execute=False):
        arrays = {name: cupy.ndarray((rows, width), dtype) for name in GUIDES.values()}
        arrays |= {name: cupy.ndarray((rows, guide_width), guide_type) for name in GUIDES}
        arrays["max_negative_gap"] = cupy.ndarray((rows,), float32)
        with cupysim.trace(execute=False) as trace:
            _, gradients = ops.value_and_grad(ops.info_nce_loss, tuple(GUIDES.values()))(
                **arrays, hardness=3.0
            )
    assert not trace.syncs
    return trace.peak_bytes - sum(x.nbytes for x in gradients)


@pytest.mark.extended
@pytest.mark.sim
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "guide_type"),
    [(16384, 768, bfloat16, bfloat16), (8192, 768, float32, float32), full(16384, 128, bfloat16, float32)],
    ids=str,
)
def test_memory_is_linear_in_the_rows(rows, width, dtype, guide_type):
    """A row has a copy, its guide's copy, and float32 sums. One bit for each pair would break the bound.

    A block has 128 MiB of dlogits, 16 of their exponents, 8 of marks, and 32 of the guide's products.
    """
    row_bytes = width * (dtype.itemsize + 4) + 384 * guide_type.itemsize + 128
    for n in (rows, 10 * rows):
        assert peak_bytes(n, width, dtype, 384, guide_type) <= 3 * n * row_bytes + 192 * MIB


@pytest.mark.sim
@pytest.mark.parametrize(("rows", "sweeps"), [(8192, 1), (40960, 2)])
def test_hardness_adds_no_product_and_a_guide_one_for_each_sweep(rows, sweeps):
    """In float32, where cuBLAS makes every product and so all are counted."""
    shapes = dict.fromkeys(("query", "key"), (rows, 64))
    guides = dict.fromkeys(("guide_query", "guide_key"), (rows, 32))
    wrt = tuple(shapes)
    plain = count(ops, "info_nce_loss", float32, shapes, wrt)
    hardened = count(ops, "info_nce_loss", float32, shapes, wrt, hardness=3.0)
    with_guide = count(ops, "info_nce_loss", float32, shapes | guides, wrt, max_negative_gap=0.0)
    assert [x.flops for x in hardened.launches] == [x.flops for x in plain.launches]
    added = with_guide.gemms_worth(rows, rows, 32) - plain.gemms_worth(rows, rows, 32)
    assert sweeps - 0.05 < added <= sweeps
