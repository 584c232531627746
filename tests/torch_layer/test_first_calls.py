"""What a first call loads on a card that is nearly full: cuBLAS's handle, and a kernel's module."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cupy
import pytest
import torch
from cupy_backends.cuda.libs import cublas

import cupyops.torch as layer
from cupyops._runtime import blas_handle, launch, tuning
from tests.process import python
from tests.torch_layer.tensors import normal

ALLOC_FAILED, NOT_INITIALIZED = 3, 1


@pytest.fixture(autouse=True)
def nothing_loaded_yet():
    with tuning.override(), mock.patch.dict(blas_handle._HANDLES, clear=True):
        launch._compiled.cache_clear()
        yield


def failing(function, errors):
    """`function`, once it has raised each of the errors."""

    def attempt(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return attempt


def test_the_backward_pass_on_another_thread_makes_no_handle():
    a = normal(6, 8, grad=True)
    with mock.patch.object(cublas, "create", wraps=cublas.create) as create, ThreadPoolExecutor(1) as pool:
        terms = layer.nt_xent_loss(a, a, reduction="none")
        pool.submit(terms.sum().backward).result()
    assert create.call_count == 1


@pytest.mark.parametrize("what", ["handle", "handle, by the other status", "module"])
@pytest.mark.parametrize("failures", [1, 2])
def test_torchs_cache_is_emptied_for_one_more_try(what, failures):
    a = normal(6, 8)
    if what == "module":
        error = RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory")  # CuPy's own class needs a driver

        class Module(cupy.RawModule):
            get_function = failing(cupy.RawModule.get_function, [error] * failures)

        short_of_memory = mock.patch.object(cupy, "RawModule", Module)
    else:
        error = cublas.CUBLASError(ALLOC_FAILED if what == "handle" else NOT_INITIALIZED)
        short_of_memory = mock.patch.object(cublas, "create", failing(cublas.create, [error] * failures))

    with short_of_memory, mock.patch.object(torch.cuda, "empty_cache") as empty_cache:
        if failures == 2:
            with pytest.raises(type(error)):
                layer.nt_xent_loss(a, a)
        else:
            assert torch.equal(layer.nt_xent_loss(a, a), layer.nt_xent_loss(a, a))
    assert empty_cache.call_count == 1


def test_another_error_is_not_tried_again():
    a, error = normal(6, 8), cublas.CUBLASError(7)
    with mock.patch.object(cublas, "create", failing(cublas.create, [error])), pytest.raises(type(error)):
        layer.nt_xent_loss(a, a)


COUNT_SET_DEVICE = """
from unittest import mock
import cupy
from cupyops._runtime.launch import hardware
from cupysim.native import machine

with mock.patch.object(machine, "set_device", wraps=machine.set_device) as set_device:
    for ask in (lambda: hardware(1), lambda: cupy.cuda.Device(1).compute_capability):
        ask()
        print(set_device.called)
"""


@pytest.mark.sim
def test_asking_about_a_device_sets_none(tmp_path):
    """setDevice starts a context. CuPy's own way calls it, though only once in a process."""
    (tmp_path / "count.py").write_text(COUNT_SET_DEVICE)
    assert python("--devices", 2, tmp_path / "count.py").stdout.split() == ["False", "True"]
