"""sinkhorn_center, against Sinkhorn-Knopp on the whole matrix in float64."""

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests.support import bfloat16, device, float16, float32, float64, host, rounded, traffic, widened
from tests.table.batch_statistics import check_centre, sinkhorn

each_type = pytest.mark.parametrize(
    "dtype",
    [bfloat16, float32, *(pytest.param(x, marks=pytest.mark.full) for x in (float16, float64))],
    ids=str,
)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def expected(logits, **options):
    return sinkhorn(torch.tensor(widened(logits)), **options).numpy()


def verify(logits, dtype=float32, element_slack=1.0, **options):
    logits = rounded(logits, dtype)
    got = host(ops.sinkhorn_center(cupy.asarray(logits), **options))
    check_centre(got, expected(logits, **options), element_slack=element_slack)


@pytest.mark.parametrize("iterations", [1, 2, 3, 10])
def test_the_softmax_of_the_centred_logits_is_swavs_assignment(iterations):
    cosines = rounded(normal(50, 30) / 4, float32)
    q = np.exp(widened(cosines) / 0.05)
    for _ in range(iterations):
        q /= q.sum(0)
        q /= q.sum(1, keepdims=True)
    centre = widened(host(ops.sinkhorn_center(cupy.asarray(cosines), iterations=iterations)))
    assert abs(centre.mean()) < 1e-8
    np.testing.assert_allclose(torch.tensor((cosines - centre) / 0.05).softmax(1), q, rtol=5e-6)


@each_type
@pytest.mark.parametrize("temperature", [1e-4, 0.01, 1])
def test_temperatures_at_which_the_exponentials_overflow(dtype, temperature):
    verify(5 * normal(50, 300), dtype, temperature=temperature)


@each_type
def test_a_mean_of_1e4_with_a_spread_of_1(dtype):
    """The centre's mean is found in float64, so only that type sees its spacing at 1e4, which is 2e-12."""
    logits = normal(50, 300) + {float16: 1e3, bfloat16: 100}.get(dtype, 1e4)
    verify(logits, dtype, 400.0 if dtype == float64 else 1.0, temperature=0.01)


@each_type
def test_a_collapsed_batch_is_spread_evenly_over_the_prototypes(dtype):
    row = rounded(normal(300), dtype)
    centre = ops.sinkhorn_center(device(np.broadcast_to(row, (50, 300)), dtype), temperature=0.01)
    check_centre(host(centre), widened(row) - widened(row).mean())


@each_type
def test_rows_and_columns_of_minus_infinity_take_no_part(dtype):
    logits = rounded(normal(50, 300), dtype)
    logits[5, 9] = logits[:40, 20] = logits[30, :280] = -np.inf
    rows, columns = ~np.isin(np.arange(50), [0, 7, 49]), ~np.isin(np.arange(300), [0, 11, 299])
    logits[~rows], logits[:, ~columns] = -np.inf, -np.inf
    centre = host(ops.sinkhorn_center(cupy.asarray(logits)))
    check_centre(centre[columns], expected(logits[rows][:, columns]))
    assert not centre[~columns].any()


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize(("row", "column"), [(None, 0), (None, 11), (7, None), (0, 47)])
def test_a_large_negative_number_masks_as_minus_infinity_does(mask, row, column):
    logits = rounded(normal(32, 48) / 4, float32)
    rows, columns = np.arange(32) != row, np.arange(48) != column
    logits[~rows], logits[:, ~columns] = mask, mask
    centre = host(ops.sinkhorn_center(cupy.asarray(logits), temperature=0.04))
    check_centre(centre[columns], expected(logits[rows][:, columns], temperature=0.04))
    assert not centre[~columns].any()


def test_large_logits_at_a_large_temperature_are_no_mask():
    verify(1e5 * normal(32, 48), temperature=1e4)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (3, 5)], ids=str)
def test_without_a_sample_the_centre_is_zero(shape):
    assert host(ops.sinkhorn_center(device(np.full(shape, -np.inf)))).tolist() == [0] * shape[1]


def test_plus_infinity_is_no_plausible_value():
    assert np.isnan(host(ops.sinkhorn_center(device([[0, 1, 2], [0, np.inf, 0]])))).all()


@pytest.mark.parametrize("shape", [(1, 7), (2, 1), (257, 3), (65, 261), (3, 5000)], ids=str)
def test_ragged_sizes(shape):
    verify(normal(*shape))


def test_rows_and_columns_split_over_blocks():
    logits = normal(70, 700)
    logits[3, :400] = -np.inf  # whole splits of a row
    with tuning.override(columns_min_rows_per_thread=1, sinkhorn_min_packs_per_thread=1):
        verify(logits)


def test_many_rounds_do_not_drift():
    verify(normal(200, 6), temperature=0.5, iterations=100)


def test_a_temperature_on_the_device():
    logits = device(normal(20, 30))
    got = ops.sinkhorn_center(logits, temperature=device([0.25]))
    assert host(got).tobytes() == host(ops.sinkhorn_center(logits, temperature=0.25)).tobytes()
    for bad in (0, -1, np.inf, np.nan):
        assert np.isnan(host(ops.sinkhorn_center(logits, temperature=device(bad)))).all()


@pytest.mark.sim
@pytest.mark.parametrize("shape", [(256, 65536), (16384, 65536), (4096, 3000)], ids=str)
def test_no_array_has_the_size_of_the_logits(shape):
    logits = cupy.ndarray(shape, bfloat16)
    with cupysim.trace(execute=False) as trace:
        ops.sinkhorn_center(logits)
    assert trace.peak_bytes <= min(logits.nbytes / 16, 5 << 20)
    assert trace.syncs == 0 and len(trace.launches) <= 18


@pytest.mark.sim
@pytest.mark.parametrize("iterations", [1, 3])
def test_the_first_round_reads_the_logits_once_and_the_others_twice(iterations):
    logits = device(normal(256, 1024))
    with cupysim.trace() as trace:
        ops.sinkhorn_center(logits, iterations=iterations)
    assert traffic(trace) <= (1.15 * 2 * iterations - 1) * logits.nbytes
    assert sum(launch.bytes_written for launch in trace.launches) <= logits.nbytes / 10


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((4,), {}, ValueError, r"logits must have shape \(samples, prototypes\)"),
        ((3, 4), {"iterations": 0}, ValueError, r"iterations must be in \[1, 1000\]"),
        ((3, 4), {"iterations": 1.5}, TypeError, "iterations must be an integer"),
        ((3, 4), {"temperature": 0}, ValueError, "temperature must be positive and finite"),
    ],
)
def test_bad_input(shape, options, error, message):
    with pytest.raises(error, match=f"^sinkhorn_center: {message}"):
        ops.sinkhorn_center(cupy.ndarray(shape, float32), **options)


def test_a_temperature_for_each_prototype_is_refused():
    with pytest.raises(ValueError, match=r"^sinkhorn_center: temperature must have one element"):
        ops.sinkhorn_center(device(normal(3, 4)), temperature=device(np.ones(4)))
