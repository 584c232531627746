"""The masks: their definition bit for bit, which is promised for good, and their statistics."""

import collections
import itertools

import cupy
import numpy as np
import pytest
from scipy import stats

import cupyops as ops
import cupysim
from cupyops._runtime.launch import Kernel, Launch
from cupyops._runtime.params import pack
from tests.support import BOOL, NUMBERS, bfloat16, host, traffic
from tests.table import blocks

# Counter, key and result, as words from the low end: the known answers published with Random123.
PHILOX_VECTORS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
PHILOX_PROBE = Kernel(
    ("common/philox.cuh",),
    "probe",
    appendix="__global__ void probe(Values<u64, 3> x, Values<u32, 4>* y) { *y = philox(x[0], x[1], x[2]); }",
)


def joined(words):
    return sum(word << 32 * i for i, word in enumerate(words))


def token_mask(*arguments, **options):
    return [host(x) for x in ops.random_token_mask(*arguments, **options)]


@pytest.mark.parametrize(("counter", "key", "expected"), PHILOX_VECTORS)
def test_philox_and_its_reference_give_the_published_vectors(counter, key, expected):
    assert blocks.philox(joined(counter), joined(key)) == expected
    words = cupy.ndarray(4, np.uint32)
    Launch(PHILOX_PROBE, 1, 1, pack(at=[*map(joined, [counter[:2], counter[2:], key])]))(words)
    assert host(words).tolist() == expected


def test_an_element_is_kept_up_to_exactly_its_published_word():
    for i, word in enumerate(PHILOX_VECTORS[0][2]):
        kept = [host(ops.random_mask(4, (word + step) / 2**32, seed=0))[i] for step in (0, 0.5, 1)]
        assert kept == [True, False, False]


def test_pinned_masks():
    def bits(*arguments, **options):
        return "".join(map(str, host(ops.random_mask(*arguments, **options, dtype=np.uint8))))

    assert bits(32, 0.5, seed=0) == "01111010000010101111001011101010"
    assert bits(32, 0.25, seed=42, offset=2**40 + 3) == "00111111111111101111101110000101"
    keep, masked, restore = token_mask(2, 9, 0.5, seed=42, offset=3, num_prefix=1)
    assert keep.tolist() == [[0, 1, 2, 3, 6], [0, 1, 3, 4, 8]]
    assert masked.tolist() == [[4, 5, 7, 8], [2, 5, 6, 7]]
    assert restore.tolist() == [[0, 1, 2, 3, 5, 6, 4, 7, 8], [0, 1, 5, 2, 3, 6, 7, 8, 4]]


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=() if dtype in (BOOL, bfloat16, "f4", "i8") else pytest.mark.full)
        for dtype in (BOOL, *NUMBERS)
    ],
    ids=str,
)
def test_every_type_size_and_offset_follows_the_definition(dtype):
    offsets = [0, 1, 2, 3, 2**34 - 5, 2**64 - 37]
    for shape, offset in itertools.product([(), (1,), (0, 4), (16,), (37,)], offsets):
        got = host(ops.random_mask(shape, 0.4, seed=2**64 - 2, offset=offset, dtype=dtype))
        assert (got.shape, got.dtype) == (shape, dtype)
        np.testing.assert_array_equal(got, blocks.random_mask(shape, 0.4, 2**64 - 2, offset).astype(dtype))


def test_stepping_the_offset_continues_one_sequence():
    whole = host(ops.random_mask((3, 4099), 0.5, seed=1))
    for step in range(3):
        part = ops.random_mask(np.int32(4099), np.float32(0.5), seed=np.uint8(1), offset=step * 4099)
        np.testing.assert_array_equal(host(part), whole[step])
    for part, rows in zip(
        token_mask(3, 50, 0.6, seed=1, offset=9), token_mask(12, 50, 0.6, seed=1), strict=True
    ):
        np.testing.assert_array_equal(part, rows[9:])


def test_the_ratios_zero_and_one():
    assert host(ops.random_mask(5000, 0, seed=0)).all()
    assert not host(ops.random_mask(5000, 1, seed=0)).any()


@pytest.mark.parametrize("ratio", [0.25, 0.5, 0.75])
def test_the_rate_and_no_correlation_at_any_lag_or_between_seeds(ratio):
    size = 1 << 17
    masks = np.array([host(ops.random_mask(size, ratio, seed=seed)) for seed in (0, 1, 42)])
    scores = (masks - (1 - ratio)) / np.sqrt(ratio * (1 - ratio))
    assert np.abs(scores.sum(1)).max() < 4 * np.sqrt(size)
    spectra = np.fft.rfft(scores)
    for i, j in itertools.product(range(3), repeat=2):
        sums = np.fft.irfft(spectra[i] * spectra[j].conj())[int(i == j) : 2001]
        assert np.abs(sums).max() < 5.5 * np.sqrt(size)  # by chance once in 500, over all 54,000 sums


@pytest.mark.parametrize(
    ("batch", "length", "ratio", "prefix"),
    [
        *((9, length, 0.5, 0) for length in (0, 1, 2, 31, 32, 33)),
        *((2, 70, ratio, prefix) for ratio in (0, 0.9, 1) for prefix in (0, 1, 33, 70)),
        (0, 5, 0.5, 1),
        (1, 4099, 0.75, 5),
    ],
)
def test_token_masks_follow_the_definition(batch, length, ratio, prefix):
    options = {"seed": 2**63 + 5, "offset": 2**64 - 9, "num_prefix": prefix}
    expected = blocks.random_token_mask(batch, length, ratio, **options)
    for got, indices in zip(token_mask(batch, length, ratio, **options), expected, strict=True):
        np.testing.assert_array_equal(got, indices, strict=True)


@pytest.mark.parametrize(
    ("length", "ratio", "prefix", "kept"),
    [(196, 0.75, 0, 49), (197, 0.75, 1, 50), (10, 0.9, 0, 1), (7, 0.5, 0, 3)],
)
def test_how_many_tokens_are_kept(length, ratio, prefix, kept):
    keep, masked, _ = token_mask(2, length, ratio, seed=0, num_prefix=prefix)
    assert (keep.shape, masked.shape) == ((2, kept), (2, length - kept))


def test_every_subset_of_tokens_is_equally_likely():
    counts = collections.Counter(map(tuple, token_mask(3500, 7, 0.5, seed=0)[0].tolist()))
    assert sorted(counts) == list(itertools.combinations(range(7), 3))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_restore_undoes_the_gathering():
    tokens = np.random.default_rng(0).normal(size=(3, 41, 4))
    keep, masked, restore = ops.random_token_mask(3, 41, 0.75, seed=0, num_prefix=1)
    parts = [host(ops.gather_rows(cupy.asarray(tokens), indices)) for indices in (keep, masked)]
    np.testing.assert_array_equal(host(ops.gather_rows(cupy.asarray(np.hstack(parts)), restore)), tokens)


@pytest.mark.sim
def test_each_mask_is_one_launch_that_writes_only_its_result():
    with cupysim.trace() as trace:
        results = [
            ops.random_mask(1 << 16, 0.5, seed=0, offset=1),
            *ops.random_token_mask(8, 197, 0.75, seed=0),
        ]
    assert len(trace.launches) == 2
    assert traffic(trace) == trace.peak_bytes == sum(x.nbytes for x in results)
    assert trace.launches[0].requests == (1 << 16) // (32 * 16)


@pytest.mark.slow
def test_past_32_bit_offsets():
    tail = ops.random_mask(2**31 + 39, 0.5, seed=0)[2**31 - 25 :]
    np.testing.assert_array_equal(host(tail), blocks.random_mask((64,), 0.5, 0, 2**31 - 25))


GOOD = {
    ops.random_mask: {"shape": (2, 3), "drop_ratio": 0.5, "seed": 0},
    ops.random_token_mask: {"batch": 2, "length": 3, "mask_ratio": 0.5, "seed": 0},
}


@pytest.mark.parametrize(
    ("function", "error", "argument", "value"),
    [
        *((ops.random_mask, ValueError, "drop_ratio", ratio) for ratio in (-0.1, 1.1, np.nan)),
        *((ops.random_token_mask, ValueError, "mask_ratio", ratio) for ratio in (-0.1, 75, np.nan)),
        *((function, ValueError, "seed", seed) for function in GOOD for seed in (-1, 2**64)),
        *((function, TypeError, "seed", seed) for function in GOOD for seed in (None, 1.0)),
        *((function, ValueError, "offset", offset) for function in GOOD for offset in (-1, 2**64 - 1)),
        (ops.random_mask, ValueError, "shape", (2, -3)),
        (ops.random_mask, TypeError, "shape", (2, 3.0)),
        *((ops.random_mask, TypeError, "dtype", dtype) for dtype in (None, complex, "bits", ("f4", -1))),
        (ops.random_token_mask, ValueError, "batch", -1),
        (ops.random_token_mask, TypeError, "length", 3.0),
        (ops.random_token_mask, ValueError, "num_prefix", 4),
    ],
)
def test_bad_input(function, error, argument, value):
    with pytest.raises(error, match=f"^{function.__name__}: {argument} must"):
        function(**{**GOOD[function], argument: value})
