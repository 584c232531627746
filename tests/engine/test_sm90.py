"""Hopper's mainloop: every tile is right, every wait is needed, and its machine code is lean."""

import re
from contextlib import contextmanager
from unittest import mock

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import launch, plan, sources, tensor_map, tuning
from cupysim.card import MODELS
from tests.contrastive.cases import ALL_FORMS, make
from tests.counting import is_fused
from tests.engine.consumers import CONSUMERS, fused_launches, planned_for
from tests.maxsim import cases as maxsim
from tests.search import cases as search
from tests.selection import ESSENTIAL, cross, full
from tests.support import bfloat16, float16, host, laid_out
from tests.toolchain import disassembled, launched_kernels, machine_code, sound_code

H100 = MODELS["H100"]


@contextmanager
def on_sm90(candidate=0, **settings):
    """With one multiprocessor nothing is split, so a block has more tiles than stages."""
    if launch.hardware(0).capability != (9, 0):
        pytest.skip("needs capability 9.0")
    card = launch.hardware(0)._replace(multiprocessors=1)
    with (
        tuning.override(mainloop="sm90", candidate=candidate, separate_temporaries=True, **settings),
        mock.patch.object(plan, "hardware", lambda device: card),
        launched_kernels() as kernels,
    ):
        yield
    assert any(kernel.target == "sm_90a" for kernel in kernels)


def transposed_arcface(rows, width, dtype):
    case = make("arcface", rows, width, dtype)
    weight = np.resize(case.arguments["weight"], (8 * rows, width))  # whole packs, which are read in place
    case = case.but(weight=weight)
    arguments = case.on_device() | {"weight": laid_out(weight, "transposed")}
    value, gradients = ops.value_and_grad(case.loss, case.embeddings)(**arguments)
    case.verify(host(value), list(map(host, gradients)), case.embeddings)


def searches(rows, width, dtype):
    query = search.normal(rows // 3 + 1, width, dtype)
    corpus = search.normal(2 * rows, width, dtype, 1)
    search.verify_topk(query, corpus, k=min(5, rows))
    search.verify_ranks(query, corpus, targets=search.integers(len(query), len(corpus)))


def symmetric(rows, width, dtype):
    with tuning.override(pairs_min_symmetric_rows=0):
        make("nt_xent", rows, width, dtype).check()


CHECKS = {
    **{form: lambda *sizes, form=form: make(form, *sizes).check() for form in ALL_FORMS},
    "symmetric": symmetric,
    "transposed_arcface": lambda rows, *rest: transposed_arcface(rows // 4 + 1, *rest),
    "searches": searches,
    "maxsim": lambda rows, *rest: maxsim.verify(maxsim.make((3, 20), (5, rows // 2 + 1), *rest)),
    "short_maxsim": lambda rows, *rest: maxsim.verify(maxsim.make((3, 20), (rows // 8 + 1, 20), *rest)),
}


@pytest.mark.parametrize(
    ("name", "width", "dtype", "candidate"),
    [
        *cross(
            *(CHECKS, (120, 328), [bfloat16], range(3)),
            usual=[("symmetric", 120, bfloat16, 0), ("clip", 328, bfloat16, 0)],
            essential=(("transposed_arcface", "searches", "maxsim"), (120, 328), [bfloat16], [0]),
        ),
        *cross(CHECKS, (8, 192, 256, 328), [float16], [0]),
    ],
)
def test_every_tile_is_right(name, width, dtype, candidate):
    with on_sm90(candidate):
        CHECKS[name](330, width, dtype)


@pytest.mark.sim
@pytest.mark.parametrize(("name", "width"), [("symmetric", 120), ("clip", 328), full("searches", 120)])
@pytest.mark.parametrize("rows", [1, 2, 65, 129])
def test_few_rows_in_both_block_orders(name, width, rows):
    for order in ("forward", "reverse"):
        with on_sm90(), cupysim.block_order(order):
            CHECKS[name](max(rows, 2 * (name == "symmetric")), width, bfloat16)


def test_a_loop_over_blocks_moves_the_tensor_maps():
    with on_sm90(pairs_block_bytes=256), mock.patch.object(plan, "Loop", wraps=plan.Loop) as loop:
        CHECKS["clip"](70, 328, bfloat16)
    assert loop.called


def test_the_tensor_maps_have_the_sizes_that_a_loop_gives_the_launch():
    """Each launch is recorded for one row by one column, and then gets its real sizes as in a loop."""

    def as_in_a_loop(self, kernel, grid, threads, params, shared, matrices):
        first = params.copy()
        first.reshape(-1).view(np.int64)[:2] = 1
        record(self, kernel, grid, threads, first, shared, matrices)
        words[id(self)] = params.reshape(-1).view(np.int64)

    def run(self, *arguments):
        self.call_with(words[id(self)], *arguments)

    record, words = tensor_map.MappedLaunch.__init__, {}
    with on_sm90(), mock.patch.multiple(tensor_map.MappedLaunch, __init__=as_in_a_loop, __call__=run):
        CHECKS["clip"](70, 328, bfloat16)
    assert words


def test_rows_that_no_tensor_map_can_describe_are_staged():
    """A misaligned view, and one with an inner stride, give the bits of dense rows."""
    case = make("clip", 40, 328, bfloat16)
    with on_sm90():
        expected = case.loss(**case.on_device()).get()
        for layout in ("misaligned", "strided"):
            views = {name: laid_out(case.arguments[name], layout) for name in case.embeddings}
            assert case.loss(**case.on_device() | views).get() == expected


def test_a_tensor_map_is_encoded_once_for_an_address():
    query, corpus = (cupy.asarray(search.normal(rows, 120, bfloat16, rows)) for rows in (20, 300))
    with on_sm90():
        first = ops.positive_rank(query, corpus).get()
        misses = tensor_map._encoded.cache_info().misses
        assert (ops.positive_rank(query, corpus).get() == first).all()
        assert tensor_map._encoded.cache_info().misses == misses
        # Other rows at another address must not meet the old map.
        np.testing.assert_array_equal(ops.positive_rank(corpus[:20].copy(), corpus).get(), 0)


SYNCHRONISING = re.compile(
    r"(wait_until_\w+|\.wait|release|turns\.\w+|\w+_products(<\d>)?|__sync\w+|expect_own_copies|arrive\w*"
    r"|shrink_registers<\w+>)\(.*\);"
)


def synchronising_lines():
    """Each with whether it is in the K loop. New ones are found by their names."""
    for file in ("matmul/mainloop_sm90.cuh", "matmul/matmul_sm90.cu"):
        wide = False
        for number, line in enumerate((sources.KERNELS / file).read_text().splitlines()):
            wide |= line.startswith("struct KLoopSm90")
            if found := SYNCHRONISING.search(line):
                marks = ESSENTIAL if "__syncwarp" in line else pytest.mark.full
                yield pytest.param(file, number, wide, id=f"{file[7:]}:{number + 1}:{found[1]}", marks=marks)


def test_those_lines_are_found():
    assert len(list(synchronising_lines())) >= 30


@pytest.mark.sim
@pytest.mark.parametrize(("file", "number", "wide"), list(synchronising_lines()))
def test_no_wait_fence_or_barrier_can_be_left_out(file, number, wide):
    lines = (sources.KERNELS / file).read_text().splitlines()
    # With the lines after it, so that its twins elsewhere stay.
    rest = "\n".join(lines[number + 1 :]).encode("ascii", "replace").decode()

    def without_the_line(*files):
        text = sources.source(*files)
        assert (
            (file == "matmul/matmul_sm90.cu" and file not in files) or "sm90" not in files[-1] or rest in text
        )
        return text.replace(f"{lines[number]}\n{rest}", f"\n{rest}")

    with (
        mock.patch.object(launch, "source", without_the_line),
        mock.patch.object(launch, "_compiled", launch._compiled.__wrapped__),
        pytest.raises(cupysim.KernelFault),
        on_sm90(),
    ):
        for order in ("forward", "reverse"):
            with cupysim.block_order(order):
                CHECKS["clip" if wide else "symmetric"](650, 328 if wide else 120, bfloat16)


def kernels_of(consumer, width, candidate=0, dtype=bfloat16, learnt=True):
    with planned_for(H100, "sm90", candidate=candidate):
        kernels = [each.kernel for each in fused_launches(consumer, width, dtype, learnt)]
    assert kernels and all(kernel.target == "sm_90a" for kernel in kernels)
    return kernels


@pytest.mark.sim
def test_new_barriers_are_fenced_before_the_block_meets():
    """The simulator cannot ask for that: Triton leaves it out, though NVIDIA's guide has it."""
    code = kernels_of("nt_xent", 128)[0].code
    assert re.search(r"memory\.init\(\);\s+fence_async_proxy\(\);\s+}\s+__syncthreads", code)


@pytest.mark.sim
def test_it_compiles_for_no_other_target():
    with pytest.raises(AssertionError, match="wgmma needs -arch=sm_90a"):
        disassembled(kernels_of("nt_xent", 128)[0], [*launch.OPTIONS, "-arch=sm_90"])


@pytest.mark.extended
@pytest.mark.sim
@pytest.mark.parametrize(
    ("consumer", "width", "candidate", "dtype"),
    [
        *cross(CONSUMERS, (64, 128, 192, 256, 384), range(3), [bfloat16], usual=[("clip", 384, 0, bfloat16)]),
        *cross(CONSUMERS, (128, 384), [0], [float16]),
    ],
)
def test_products_are_wgmma_and_none_is_serialised_or_spills(consumer, width, candidate, dtype):
    """Which instruction multiplies is up to the mainloop, so one consumer shows that."""
    for kernel in kernels_of(consumer, width, candidate, dtype):
        code = (sound_code if consumer == "clip" else machine_code)(kernel, 90)
        assert not code.spills and not code.warnings, (kernel.expression, code.warnings)


def narrow_loops():
    """NT-Xent's at width 128, forward and backward. A thread has 64 logits of a tile in both."""
    kernels = kernels_of("nt_xent", 128, learnt=False)
    return [sound_code(kernel, 90).flow for kernel in kernels]


@pytest.mark.extended
@pytest.mark.sim
def test_nt_xent_spends_7_instructions_on_a_logit_forward_and_10_backward():
    """Aside are the products and their descriptors: all from the first HGMMA to the last."""
    for flow, budget in zip(narrow_loops(), (7, 10), strict=True):
        path = [each.stem for each in flow.hot_loop.path]
        products = [i for i, stem in enumerate(path) if stem == "HGMMA"]
        assert len(path) - (products[-1] + 1 - products[0]) <= budget * 64
        assert 64 <= path.count("MUFU") <= 64 + 2  # and one for each row's running sum


@pytest.mark.sim
def test_loads_have_their_own_warp_and_exponentials_run_beside_the_next_groups_products():
    for flow in narrow_loops():
        path = [each.opcode for each in flow.hot_loop.path]
        assert not any(each.stem in ("UTMALDG", "LDGSTS") for each in flow.hot_loop.instructions)
        assert any(each.stem == "UTMALDG" for loop in flow.loops for each in loop.path)
        # The turn passes on once the products are under way, before they are waited for.
        turn = re.findall(r"BAR\.SYNC|HGMMA|BAR\.ARV|WARPGROUP\.DEPBAR|MUFU", " ".join(2 * path))
        steps = "".join(name[-3:] + " " for name in turn)
        assert re.search(r"YNC (MMA )+ARV BAR (UFU )+YNC", steps), steps


@pytest.mark.sim
@pytest.mark.parametrize(("name", "width"), [("symmetric", 120), ("clip", 328)])
def test_its_own_accesses_meet_no_bank_conflict(name, width):
    with on_sm90(), cupysim.trace() as trace:
        CHECKS[name](330, width, bfloat16)
    assert [each.bank_conflicts for each in filter(is_fused, trace.launches)] == [0, 0]
