"""Damaged PTX either translates or gives a PtxError: never another exception, a crash or a hang."""

import contextlib
import functools
import re
import string

import cupy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupysim import KernelFault, PtxError, ptx
from tests.sim.kernels import load_ptx

pytestmark = pytest.mark.sim

# Something of everything that the parser knows, and no loop that a change could make endless.
WHOLE = """// A comment
.version 8.0
.target sm_90
.address_size 64
.file 1 "k//.cu"
.global .align 4 .u32 table[3] = {7, 0x8, 011};
.const .align 8 .u64 where = generic(table);
.extern .shared .align 16 .b8 dynamic[];
.func (.param .b32 twice_result) twice(.param .b32 twice_x)
{ .reg .b32 %r<2>; ld.param.b32 %r0, [twice_x]; shl.b32 %r1, %r0, 1; st.param.b32 [twice_result+0], %r1; }
.visible .entry k(.param .u64 .ptr .global .align 1 y) .maxntid 32, 1, 1
{
  .reg .pred %p<3>; .reg .b16 %h<2>; .reg .b32 %r<9>; .reg .f32 %f<5>; .reg .b64 %rd<4>;
  .shared .align 16 .b8 tile[512];
  .local .align 8 .b8 depot[8];
  .loc 1 2 3
  ld.param.u64 %rd0, [y]; /* another
  comment */ cvta.to.global.u64 %rd0, %rd0;
  mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 16, %rd0;
  mov.u32 %r1, tile; mad.lo.s32 %r1, %r0, 16, %r1;
  cp.async.cg.shared.global [%r1], [%rd1], 16, 16; cp.async.wait_all; bar.sync 0;
  ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r2, %r3}, [%r1];
  mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
    {%f0, %f1, %f2, %f3}, {%r2, %r3, %r2, %r3}, {%r2, %r3}, {0f3F800000, 1.0, 1.0, 1.0};
  ld.const.u64 %rd2, [where]; ld.u32 %r4, [%rd2+8];
  st.local.v2.b32 [depot], {%r4, %r0}; ld.local.u64 %rd3, [depot];
  { .param .b32 x; .param .b32 result; st.param.b32 [x], %r4;
    call.uni (result), twice, (x); ld.param.b32 %r5, [result]; }
  shfl.sync.bfly.b32 %r6|%p0, %r0, 1, 31, -1; setp.lt.and.u32 %p1|%p2, %r6, 16, !%p0;
  mov.b32 {%h0, %h1}, %r5; cvt.rn.f32.u16 %f4, %h0; add.cc.u32 %r7, %r5, -1;
  atom.global.add.u32 %r8, [table], 1;
  @%p2 bra $L_skip;
  add.rn.ftz.f32 %f0, %f0, %f4;
$L_skip:
  st.global.f32 [%rd1], %f0;
  ret;
}
"""
TOKENS = re.findall(r"\w+|\s+|.", WHOLE)
STRANGERS = [
    "",
    "\0",
    "é",
    "٣",
    "9" * 30,
    "-1",
    "4096",
    "1e999",
    "_",
    "/*",
    '"',
    "{" * 100,
    "pred",
    "v8",
    "b64",
]
seeded = functools.partial(settings, derandomize=True, database=None, deadline=None)


def run(text):
    y = cupy.zeros((32, 4), np.float32)
    load_ptx(text, "k")((1,), (32,), (y, *[np.zeros(1, "V4096")] * 8))
    return y.get()[:, 0]


@pytest.fixture(autouse=True, scope="module")
def cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def test_the_undamaged_text_runs():
    assert run(WHOLE).tolist() == [1 + 2 * 9] * 32


@seeded(max_examples=100)
@given(st.integers(0, len(WHOLE.rstrip()) - 1))
def test_truncated(length):
    with pytest.raises(PtxError, match=r"cannot parse|ends inside|no kernel named k"):
        run(WHOLE[:length])


def swaps(pattern, extra=()):
    """A token that matches, and another such to put in its place."""
    places = [i for i, token in enumerate(TOKENS) if re.fullmatch(pattern, token)]
    return st.tuples(st.sampled_from(places), st.sampled_from(sorted({*(TOKENS[i] for i in places), *extra})))


# Swapping like for like gets past the syntax, to the translator and the machine.
KINDS = [
    swaps(r"\S+", STRANGERS),
    swaps(r"\w+"),
    swaps(r"\d+", ["4096", "0xffffffff"]),
    swaps(r"[bus]\d+|[a-z]+\d"),
]
alterations = st.lists(st.one_of(KINDS), min_size=1, max_size=3)


def survives(changes):
    tokens = list(TOKENS)
    for place, token in changes:
        tokens[place] = token
    with contextlib.suppress(KernelFault):
        assert run("".join(tokens)).shape == (32,)


@seeded(max_examples=250)
@given(alterations)
def test_altered(changes):
    survives(changes)


@pytest.mark.full
@seeded(max_examples=20_000)
@given(alterations)
def test_altered_at_length(changes):
    survives(changes)


@seeded(max_examples=100)
@given(st.text(f"{string.printable}é\0", max_size=60))
def test_any_text_in_a_body(text):
    with contextlib.suppress(PtxError):
        assert not run(f".entry k() {{ {text} }}").any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("\n\nadd.u32 r, r", r"PTX line 3: cannot parse 'add.u32 r, r'"),
        ("add.u32 r, r;", r"wrong number of operands\n  kernel k\n  PTX line 1"),
        ("add.u32 r, r, s;", "'s' is neither a declared name nor a number"),
        ("mov.u32 r, %clock;", "%clock is neither declared nor a special register"),
        ("addc r, r, r;", "lacks the instruction addc"),
        ("bra nowhere;", "'nowhere' is not a label"),
        ("again: again: ret;", "defined twice"),
        (".reg .b32 many<999999999>;", "too many registers"),
        (".shared .b8 tile[49153];", "past 49152 bytes"),
        ("call vprintf;", "lacks calls to vprintf"),
        ("call itself;", "lacks recursion"),
        ("{" * 10_000 + "}" * 10_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_errors_say_what_and_where(body, message):
    with pytest.raises(PtxError, match=message):
        run(f".func itself() {{ call itself; }} .entry k() {{ .reg .b32 r; {body} }}")


@pytest.mark.parametrize("unit", [" ", "(", "{", ".", '"', "/*", "a", ".func ", ".global .u32 "])
def test_long_repetitions_are_refused_without_backtracking(unit):
    with pytest.raises(PtxError):
        ptx.parse_module(f".entry k{unit * 200_000}")


def test_machine_code_is_refused():
    with pytest.raises(PtxError, match="machine code"):
        run("\x7fELF")
