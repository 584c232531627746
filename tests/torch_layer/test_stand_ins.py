"""cupysim's torch bridge on its own."""

import threading

import cupy
import numpy as np
import pytest
import torch

import cupysim
from tests.process import python
from tests.torch_layer.tensors import on_device

pytestmark = pytest.mark.sim


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16], ids=str)
def test_a_round_trip_through_dlpack_shares_memory(dtype):
    x = torch.ones(4, 6, dtype=dtype)[:, 1::2]
    back = torch.from_dlpack(cupy.from_dlpack(x))
    assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), dtype)


def test_cupys_results_become_tensors_of_their_device():
    with cupy.cuda.Device(1):
        x = torch.from_dlpack(cupy.arange(3) * 2)
    assert (x.tolist(), x.get_device()) == ([0, 2, 4], 1)


def test_numpy_still_gets_host_memory():
    assert np.from_dlpack(torch.arange(3)).tolist() == [0, 1, 2]
    assert torch.from_dlpack(np.arange(3)).tolist() == [0, 1, 2]


def test_a_storage_stays_on_the_device_that_was_current_at_its_first_use():
    x = torch.ones(4)
    with torch.cuda.device(1):
        assert cupy.from_dlpack(x).device.id == 1
    assert (x[1:].get_device(), x.clone().get_device(), on_device(x.clone(), None).get_device()) == (1, 0, -1)


def test_kernels_are_held_to_the_storages_bounds_as_it_grows_and_goes():
    x = torch.zeros(4)
    beyond = cupy.ndarray((5,), np.float32, cupy.from_dlpack(x).data)
    with pytest.raises(cupysim.KernelFault, match="out of bounds"):
        beyond + 1
    assert (cupy.from_dlpack(x.resize_(50_000).zero_()) + 1).get().sum() == 50_000
    address = x.data_ptr()
    del x, beyond
    assert cupy.cuda.runtime.pointerGetMemoryType(address) == cupy.cuda.runtime.memoryTypeUnregistered


def test_torchs_current_stream_is_its_own_for_each_device_and_thread():
    side, seen = torch.cuda.Stream("cuda:1"), []
    with torch.cuda.stream(side):
        assert (torch.cuda.current_device(), torch.cuda.current_stream()) == (1, side)
        assert torch.cuda.current_stream(0) == torch.cuda.default_stream(0) != side
        assert cupy.cuda.get_current_stream().ptr == 0
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream(1).cuda_stream))
        thread.start()
        thread.join()
    assert (seen, torch.cuda.current_device(), torch.cuda.current_stream(1).cuda_stream) == ([0], 0, 0)


def test_waits_are_counted():
    with cupysim.trace() as trace:
        torch.cuda.synchronize()
        torch.cuda.current_stream().synchronize()
    assert trace.syncs == 2


def test_the_simulator_does_not_import_torch():
    script = "import sys, importlib.util, cupysim; cupysim.install(); importlib.util.find_spec('torch'); "
    assert python("-c", script + "print('torch' in sys.modules)", simulate=False).stdout == "False\n"


@pytest.mark.full
def test_torch_may_be_imported_first():
    script = "import torch, cupysim; cupysim.install(); print(torch.ones(1).get_device())"
    assert python("-c", script, simulate=False).stdout == "0\n"
