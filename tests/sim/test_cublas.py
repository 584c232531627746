"""The stand-in for cuBLAS: column-major products, and the calls that its manual rules out."""

import cupy
import numpy as np
import pytest
from cupy_backends.cuda.libs import cublas

import cupysim
from cupysim import KernelFault

pytestmark = pytest.mark.sim

TYPE_CODES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
COMPUTE_16F, COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 64, 68, 70, 77
M, N, K, BATCH = 3, 4, 5, 2


class Product:
    """C = 2 A B - C on small integers, with room between columns and between matrices."""

    def __init__(self, source="float32", result="float32", compute=COMPUTE_32F, transa=0, transb=0):
        random = np.random.default_rng(6)
        a, b, c = (random.integers(-3, 4, (BATCH, *shape)) for shape in ((M, K), (K, N), (M, N)))
        self.expected = 2 * a @ b - c
        self.factors = np.array([2, -1], {COMPUTE_16F: "f2", COMPUTE_64F: "f8"}.get(compute, "f4"))
        self.arrays = {}
        self.arguments = {
            "handle": cupy.cuda.get_cublas_handle(),
            **{"transa": transa, "transb": transb, "m": M, "n": N, "k": K},
            "alpha": self.factors.ctypes.data,
            **self._stored("a", a.mT if transa else a, source),
            **self._stored("b", b.mT if transb else b, source),
            "beta": self.factors[1:].ctypes.data,
            **self._stored("c", c, result),
            **{"batch": BATCH, "compute": compute, "algorithm": -1},
        }

    def _stored(self, name, matrices, dtype):
        _, rows, columns = matrices.shape
        padded = np.full((BATCH, 6, 7), np.nan, dtype)
        padded[:, :columns, :rows] = matrices.mT
        self.arrays[name] = cupy.asarray(padded)
        pointer = self.arrays[name].data.ptr
        return {name: pointer, f"{name}_type": TYPE_CODES[dtype], f"ld{name}": 7, f"{name}_stride": 42}

    def run(self, **changes):
        cublas.gemmStridedBatchedEx(*(self.arguments | changes).values())
        return self.arrays["c"].get().astype(float)

    def check(self, **changes):
        expected = np.full((BATCH, 6, 7), np.nan)
        expected[:, :N, :M] = self.expected.mT
        np.testing.assert_array_equal(self.run(**changes), expected)


@pytest.mark.parametrize(("transa", "transb"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    ("source", "result", "compute"),
    [
        ("float16", "float16", COMPUTE_16F),
        *[(half, result, COMPUTE_32F) for half in ("float16", "bfloat16") for result in (half, "float32")],
        ("float32", "float32", COMPUTE_32F),
        ("float32", "float32", COMPUTE_TF32),
        ("float64", "float64", COMPUTE_64F),
    ],
)
def test_product_touches_only_its_elements(source, result, compute, transa, transb):
    Product(source, result, compute, transa, transb).check()


@pytest.mark.parametrize(
    ("source", "result", "compute"),
    [
        ("bfloat16", "bfloat16", COMPUTE_16F),
        ("bfloat16", "float16", COMPUTE_32F),
        ("float16", "float32", COMPUTE_16F),
        ("float16", "float16", COMPUTE_TF32),
        ("float32", "float16", COMPUTE_32F),
        ("float32", "float32", COMPUTE_64F),
        ("float64", "float64", COMPUTE_32F),
    ],
)
def test_types_that_do_not_go_together(source, result, compute):
    with pytest.raises(KernelFault, match="does not go with"):
        Product(source, result, compute).run()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"b_type": TYPE_CODES["float16"]}, "does not go with"),
        ({"lda": M - 1}, "leading dimension of A"),
        ({"lda": K - 1, "transa": 1}, "leading dimension of A"),
        ({"ldb": K - 1}, "leading dimension of B"),
        ({"ldb": N - 1, "transb": 1}, "leading dimension of B"),
        ({"ldc": M - 1}, "leading dimension of C"),
        ({"k": 0, "ldb": 0}, "leading dimension of B"),
        ({"m": -1}, "negative"),
        ({"batch": -1}, "negative"),
        ({"transa": 3}, "operation unknown"),
        ({"alpha": 0}, "null pointer"),
        ({"batch": BATCH + 1}, "A spans .* out of bounds"),
        ({"c_stride": 0}, "matrices of C overlap"),
        ({"c_stride": M - 1}, "matrices of C overlap"),
    ],
)
def test_bad_arguments_are_refused_and_write_nothing(changes, reason):
    product = Product()
    with pytest.raises(KernelFault, match=reason):
        product.run(**changes)
    product.check()


def test_sizes_are_32_bit():
    with pytest.raises(OverflowError):
        Product().run(ldc=2**31)


def test_bad_pointers():
    product, host, fresh = Product(), np.zeros(84, np.float32), cupy.empty(84, np.float32)
    with cupy.cuda.Device(1):
        elsewhere, handle = cupy.zeros(84, np.float32), cupy.cuda.get_cublas_handle()
    for changes, reason in [
        ({"a": product.arguments["a"] + 2}, "A is misaligned"),
        ({"a": host.ctypes.data}, "A spans"),
        ({"b": elsewhere.data.ptr}, "B belongs to another device"),
        ({"b": fresh.data.ptr}, "reads B, but nothing has written"),
        ({"c": fresh.data.ptr}, "reads C, but nothing has written"),
        ({"b": product.arguments["c"]}, "C overlaps B"),
        ({"alpha": product.arguments["a"]}, "pointer mode says host"),
        ({"handle": handle}, "handle is of device 1"),
    ]:
        with pytest.raises(KernelFault, match=reason):
            product.run(**changes)


def test_interleaved_results_and_a_zero_beta_need_nothing_written():
    product, result = Product(), cupy.empty((N, BATCH, M), np.float32)
    product.factors[1] = 0
    with cupysim.trace() as trace:
        before = product.run(c=result.data.ptr, ldc=BATCH * M, c_stride=M)[:, :N, :M].mT
    np.testing.assert_array_equal(result.get().transpose(1, 2, 0), product.expected + before)
    (record,) = trace.launches
    assert (record.name, record.flops) == ("cublas_gemm", 2 * BATCH * M * N * K)
    assert (record.bytes_read, record.bytes_written) == (4 * BATCH * (M + N) * K, 4 * BATCH * M * N)


def test_empty_sum_only_scales_the_result():
    product = Product()
    product.expected = -product.arrays["c"].get()[:, :N, :M].mT
    product.check(k=0, a=0, b=0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_cupys_own_matmul(dtype, batch):
    random = np.random.default_rng(7)
    a, b = (random.integers(-5, 6, (*batch, *shape)).astype(dtype) for shape in ((9, 20), (20, 7)))
    np.testing.assert_array_equal((cupy.asarray(a) @ cupy.asarray(b)).get(), a @ b)


def test_other_routines_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="sgetrfBatched"):
        cublas.sgetrfBatched(cupy.cuda.get_cublas_handle(), 1, 0, 1, 0, 0, 1)
