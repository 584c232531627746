"""Single instructions, against the PTX manual's definitions in exact Python arithmetic."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import cupysim
from tests.sim.kernels import evaluate

pytestmark = pytest.mark.sim

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def dtype_of(type):
    return np.dtype(FLOATS.get(type) or f"{'i' if type[0] == 's' else 'u'}{int(type[1:]) // 8}")


def wrapped(values, type):
    dtype = dtype_of(type)
    return np.array([int(value) % 256**dtype.itemsize for value in values], f"u{dtype.itemsize}").view(dtype)


def integer_samples(types, count=600):
    """Columns of edge cases, small counts and random bits, in every mixture."""
    random = np.random.default_rng(1)
    edges = [
        sign * (2**bit + step)
        for bit in (0, 7, 15, 24, 31, 53, 63)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    pool = [*edges, *range(0, 70, 3), 32, 64, *map(int, random.integers(0, 2**64, 40, np.uint64))]
    return [wrapped([pool[i] for i in random.integers(len(pool), size=count)], type) for type in types]


def quotient(a, b):
    return math.trunc(Fraction(a, b))


def bit_field(a, start, length, bits, signed):
    start, length = start & 255, length & 255
    sign = signed and length and a >> min(start + length - 1, bits - 1) & 1
    return sum((a >> (start + i) & 1 if i < length and start + i < bits else sign) << i for i in range(bits))


def inserted(a, b, start, length, bits):
    start, length = start & 255, length & 255
    return sum((a >> (i - start) if start <= i < start + length else b >> i) % 2 << i for i in range(bits))


def signed_bytes(word):
    return np.array([word], np.int32).view(np.int8).astype(int)


def permuted(a, b, c):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [c >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(255 * (source[p % 8] > 127) if p > 7 else source[p] for p in picks), "little")


def integer_cases():
    """(instruction, result type, operand types, reference)"""
    for bits, sign in itertools.product((16, 32, 64), "us"):
        t = f"{sign}{bits}"
        yield f"add.{t}", t, [t] * 2, operator.add
        yield f"sub.{t}", t, [t] * 2, operator.sub
        yield f"mul.lo.{t}", t, [t] * 2, operator.mul
        yield f"mad.lo.{t}", t, [t] * 3, lambda a, b, c: a * b + c
        yield f"mul.hi.{t}", t, [t] * 2, lambda a, b, n=bits: a * b >> n
        yield f"mad.hi.{t}", t, [t] * 3, lambda a, b, c, n=bits: (a * b >> n) + c
        yield f"div.{t}", t, [t] * 2, lambda a, b: quotient(a, b) if b else -1
        yield f"rem.{t}", t, [t] * 2, lambda a, b: a - quotient(a, b) * b if b else -1
        yield f"min.{t}", t, [t] * 2, min
        yield f"shr.{t}", t, [t, "u32"], lambda a, b: a >> min(b, 64)
        if bits < 64:
            wide = f"{sign}{2 * bits}"
            yield f"mad.wide.{t}", wide, [t, t, wide], lambda a, b, c: a * b + c
        if bits > 16:
            yield f"bfe.{t}", t, [t, "u32", "u32"], lambda *x, n=bits, s=sign: bit_field(*x, n, s == "s")
            yield f"bfind.{t}", "u32", [t], lambda a: max(a, ~a).bit_length() - 1
    for bits in (32, 64):
        t = f"b{bits}"
        yield f"shl.{t}", t, [t, "u32"], lambda a, b: a << min(b, 64)
        yield f"neg.s{bits}", t, [t], operator.neg
        yield f"not.{t}", t, [t], operator.invert
        for logic in ("and", "or", "xor"):
            yield f"{logic}.{t}", t, [t] * 2, getattr(operator, f"__{logic}__")
        yield f"popc.{t}", "u32", [t], int.bit_count
        yield f"clz.{t}", "u32", [t], lambda a, n=bits: n - a.bit_length()
        yield f"brev.{t}", t, [t], lambda a, n=bits: int(f"{a:0{n}b}"[::-1], 2)
        yield f"bfi.{t}", t, [t, t, "u32", "u32"], lambda *x, n=bits: inserted(*x, n)
    yield "prmt.b32", "b32", ["b32"] * 3, permuted
    yield "dp4a.s32.s32", "s32", ["s32"] * 3, lambda a, b, c: c + int(signed_bytes(a) @ signed_bytes(b))
    yield "shf.l.wrap.b32", "b32", ["b32"] * 3, lambda a, b, c: (b << c % 32) | (a >> (32 - c % 32))
    yield "shf.r.clamp.b32", "b32", ["b32"] * 3, lambda a, b, c: (b << (32 - min(c, 32))) | (a >> min(c, 32))
    yield "add.sat.s32", "s32", ["s32"] * 2, lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1)
    yield "cvt.s64.s32", "s64", ["s32"], int
    yield "cvt.u64.u32", "u64", ["u32"], int
    yield "cvt.s64.s16", "s64", ["s16"], int
    yield "cvt.u16.s64", "u16", ["s64"], int
    yield "cvt.sat.u16.s32", "u16", ["s32"], lambda a: min(max(a, 0), 65535)
    yield "cvt.sat.s32.u64", "s32", ["u64"], lambda a: min(a, 2**31 - 1)


@pytest.mark.parametrize(
    ("head", "result", "types", "reference"), [pytest.param(*case, id=case[0]) for case in integer_cases()]
)
def test_integer(head, result, types, reference):
    inputs = dict(zip("abce", integer_samples(types), strict=False))
    expected = map(reference, *(x.tolist() for x in inputs.values()))
    actual = evaluate(f"{head} d, {', '.join(inputs)}", dtype_of(result), **inputs)
    np.testing.assert_array_equal(actual, wrapped(expected, result))


@pytest.mark.parametrize(
    ("code", "reference"),
    [
        ("lop3.b32 d, a, b, c, 0x6A", lambda a, b, c: (a & b) ^ c),
        (
            "add.cc.u32 t, a, b; addc.cc.u32 t, c, -1; addc.u32 d, a, 0",
            lambda a, b, c: a + ((a + b >> 32) + c > 0),
        ),
        ("sub.cc.u32 t, a, b; subc.u32 d, c, 0", lambda a, b, c: c - (a < b)),
        ("mad.lo.cc.u32 t, a, b, c; madc.hi.u32 d, a, b, 0", lambda a, b, c: a * b + c >> 32),
        (
            "setp.lo.u32 p, a, b; setp.hi.and.u32 p|q, a, c, !p; selp.u32 d, 1, 0, p; @q add.u32 d, d, 2",
            lambda a, b, c: 0 if a < b else 1 if a > c else 2,
        ),
        (
            "{ .reg .b16 a, h; mov.b32 {a, h}, b; mov.b32 t, {h, a}; } add.u32 d, t, a",
            lambda a, b, c: a + (b >> 16 | b << 16),
        ),
    ],
)
def test_sequences(code, reference):
    a, b, c = integer_samples(["u32"] * 3)
    expected = map(reference, a.tolist(), b.tolist(), c.tolist())
    np.testing.assert_array_equal(evaluate(code, np.uint32, a=a, b=b, c=c), wrapped(expected, "u32"))


TO_INTEGER = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(value, type, mode):
    """A rational number as the float that IEEE 754 rounds it to."""
    info = ml_dtypes.finfo(FLOATS[type])
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = TO_INTEGER[mode](value / unit) * unit
    if abs(result) <= float(info.max):
        return float(result)
    return (math.inf if mode in ("rn", "rp" if value > 0 else "rm") else float(info.max)) * (
        1 if value > 0 else -1
    )


def float_samples(type, seed, count=400):
    """Finite and nonzero: any exponent, moderate ones, and short mantissas that make ties."""
    random, dtype = np.random.default_rng(seed), dtype_of(type)
    anything = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    moderate = random.normal(size=count) * 2.0 ** random.integers(-26, 18, count)
    near_ties = (1 + random.integers(0, 4096, count) / 4096) * (1 + random.integers(-1, 2, count) * 2.0**-40)
    with np.errstate(all="ignore"):
        x = random.permutation(np.concatenate([anything, moderate.astype(dtype), near_ties.astype(dtype)]))
        return x[np.isfinite(x) & (x != 0)][: 2 * count]


def exactly(x):
    return [Fraction(value) for value in (x if x.dtype.kind in "iu" else x.astype(np.float64)).tolist()]


ARITHMETIC = {
    "add": (2, lambda a, b: a + b),
    "mul": (2, lambda a, b: a * b),
    "fma": (3, lambda a, b, c: a * b + c),
    "div": (2, lambda a, b: a / b),
}


@pytest.mark.parametrize(
    ("name", "mode", "type"),
    [
        *itertools.product(ARITHMETIC, TO_INTEGER, ("f32", "f64")),
        *itertools.product(("add", "mul", "fma"), ["rn"], ("f16", "bf16")),
    ],
)
def test_arithmetic_is_correctly_rounded(name, mode, type):
    count, reference = ARITHMETIC[name]
    inputs = {letter: float_samples(type, seed) for seed, letter in enumerate("abc"[:count])}
    expected = [rounded(value, type, mode) for value in map(reference, *map(exactly, inputs.values()))]
    operands = ", ".join(inputs)
    actual = evaluate(f"{name}.{mode}.{type} d, {operands}", dtype_of(type), **inputs)
    np.testing.assert_array_equal(actual.astype(np.float64), expected)
    if type.endswith("16"):
        pairs = {letter: x.view(np.uint32) for letter, x in inputs.items()}
        packed = evaluate(f"{name}.{mode}.{type}x2 d, {operands}", np.uint32, **pairs)
        np.testing.assert_array_equal(packed.view(dtype_of(type)).astype(np.float64), expected)


def test_half_fma_rounds_once():
    # The product, 1.5 * (1 + 2^-7), is a tie; an addend far below a double's precision must break it.
    a, b, c = (
        np.array(x, ml_dtypes.bfloat16) for x in ([1.5] * 2, [1 + 2**-7] * 2, [2.0**-100, -(2.0**-100)])
    )
    actual = evaluate("fma.rn.bf16 d, a, b, c", ml_dtypes.bfloat16, a=a, b=b, c=c)
    assert actual.astype(float).tolist() == [1.5 + 2**-6, 1.5 + 2**-7]


@pytest.mark.parametrize("mode", TO_INTEGER)
@pytest.mark.parametrize(
    ("to", "source"),
    [
        *itertools.product(("f16", "bf16"), ("f32", "f64", "s32", "u64")),
        *itertools.product(["f32"], ("f64", "s32", "s64", "u64")),
        *[("f64", "s64"), ("f64", "u64"), ("f16", "bf16"), ("bf16", "f16")],
    ],
)
def test_conversion_to_float(to, source, mode):
    a = float_samples(source, 0) if source in FLOATS else integer_samples([source])[0]
    actual = evaluate(f"cvt.{mode}.{to}.{source} d, a", dtype_of(to), a=a)
    np.testing.assert_array_equal(actual.astype(np.float64), [rounded(x, to, mode) for x in exactly(a)])


@pytest.mark.parametrize("mode", TO_INTEGER)
@pytest.mark.parametrize(("to", "source"), [("s32", "f32"), ("u16", "f16"), ("u64", "f32"), ("s64", "f64")])
def test_conversion_to_integer_saturates(to, source, mode):
    a, limits = float_samples(source, 0), np.iinfo(dtype_of(to))
    expected = [min(max(TO_INTEGER[mode](x), limits.min), limits.max) for x in exactly(a)]
    assert evaluate(f"cvt.{mode}i.{to}.{source} d, a", dtype_of(to), a=a).tolist() == expected


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_every_half_widens_exactly_and_packs_back(type):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype_of(type))
    wide = evaluate(f"cvt.f32.{type} d, a", np.float32, a=halves)
    np.testing.assert_array_equal(wide, halves.astype(np.float32))
    packed = evaluate(f"cvt.rn.{type}x2.f32 d, a, b", np.uint32, a=wide[1::2].copy(), b=wide[::2].copy())
    np.testing.assert_array_equal(packed.view(dtype_of(type)).astype(np.float32), wide)


TINY, NAN, INF = 2.0**-130, math.nan, math.inf


@pytest.mark.parametrize(
    ("head", "operands", "expected"),
    [
        ("mul.f32", (TINY, 2.0**30), 2.0**-100),
        ("mul.ftz.f32", (-TINY, 2.0**30), -0.0),
        ("mul.ftz.f32", (2.0**-100, 2.0**-30), 0.0),
        ("add.sat.f32", (0.75, 0.5), 1.0),
        ("cvt.sat.f32.f32", (NAN,), 0.0),
        ("max.f32", (NAN, -1), -1.0),
        ("min.f32", (2, NAN), 2.0),
        ("max.NaN.f32", (1, NAN), NAN),
        ("min.NaN.f32", (NAN, 1), NAN),
        ("max.f32", (-0.0, 0.0), 0.0),
        ("min.f32", (0.0, -0.0), -0.0),
        ("copysign.f32", (-1, 3), -3.0),
        ("set.ltu.f32.f32", (NAN, 0), 1.0),
        ("set.ne.f32.f32", (NAN, 0), 0.0),
        ("div.approx.f32", (2.0**127, -(2.0**127)), -0.0),
        ("div.approx.f32", (INF, 2.0**127), NAN),
        ("div.full.f32", (2.0**127, -(2.0**127)), -1.0),
        ("ex2.approx.f32", (0,), 1.0),
        ("ex2.approx.f32", (-INF,), 0.0),
        ("ex2.approx.f32", (INF,), INF),
        ("ex2.approx.f32", (NAN,), NAN),
        ("ex2.approx.ftz.f32", (-130,), 0.0),
        ("lg2.approx.f32", (0,), -INF),
        ("rcp.approx.f32", (1,), 1.0),
        ("rsqrt.approx.f32", (INF,), 0.0),
        ("tanh.approx.f32", (-INF,), -1.0),
    ],
)
def test_special_values_hold_even_when_perturbed(head, operands, expected):
    inputs = {letter: np.float32([x]) for letter, x in zip("ab", operands, strict=False)}
    with cupysim.perturb_approx():
        (actual,) = evaluate(f"{head} d, {', '.join(inputs)}", np.float32, **inputs)
    assert repr(float(actual)) == repr(expected)


def ulp(y):
    return np.spacing(np.abs(y).astype(np.float32)).astype(np.float64)


@pytest.mark.parametrize(
    ("code", "reference", "bound"),
    [
        ("ex2.approx.f32 d, a", np.exp2, lambda y: 2.5 * ulp(y)),
        ("lg2.approx.f32 d, a", np.log2, lambda y: 2**-22 * np.maximum(1, abs(y))),
        ("rcp.approx.f32 d, a", np.reciprocal, ulp),
        ("div.approx.f32 d, 3.0, a", lambda x: 3 / x, lambda y: 2 * ulp(y)),
        ("sqrt.approx.f32 d, a", np.sqrt, lambda y: 2**-23 * y),
        ("rsqrt.approx.f32 d, a", lambda x: x**-0.5, lambda y: 2**-22.9 * y),
        ("sin.approx.f32 d, a", np.sin, lambda y: 2**-20.5),
        ("cos.approx.f32 d, a", np.cos, lambda y: 2**-20.5),
        ("tanh.approx.f32 d, a", np.tanh, lambda y: 2**-11 * y),
    ],
)
def test_approximations_are_exact_until_perturbed_to_the_manuals_bound(code, reference, bound):
    a = np.random.default_rng(2).uniform(0.01, 6, 4096).astype(np.float32)
    exact = reference(a.astype(np.float64))
    assert np.max(abs(evaluate(code, np.float32, a=a) - exact) / ulp(exact)) <= 0.501
    with cupysim.perturb_approx():
        error = (evaluate(code, np.float32, a=a) - exact) / bound(exact)
    assert -1 <= error.min() < -0.9
    assert 0.9 < error.max() <= 1
