"""The searches on rows that span more than 2^31 elements, which takes 4 GB."""

import cupy
import numpy as np
import pytest

import cupyops as ops
from tests.search.cases import normal, on
from tests.support import float16, host

pytestmark = pytest.mark.slow
ROWS, WIDTH, STRIDE = 300, 72, 7_200_000


@pytest.mark.parametrize("path", ["tiles", "blocks"])
def test_rows_far_apart_give_the_results_of_dense_ones(path):
    def results(z):
        labels = cupy.asarray(np.arange(ROWS) // 4)
        with on(path):
            loss, gradients = ops.value_and_grad(ops.batch_hard_triplet_loss)(z, labels)
            return [*ops.topk_similarity(z, z), ops.positive_rank(z, z[::-1]), loss, *gradients]

    dense = cupy.asarray(normal(ROWS, WIDTH, float16))
    far_apart = ops.copy(dense, out=cupy.empty((ROWS, STRIDE), float16)[:, :WIDTH])
    for got, expected in zip(results(far_apart), results(dense), strict=True):
        np.testing.assert_array_equal(host(got), host(expected))
