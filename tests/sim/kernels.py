"""Ways to get code onto the simulator."""

import ctypes

import cupy
import numpy as np


def load_ptx(text, name):
    module = cupy.cuda.Module()
    module.load(text.encode())
    return module.get_function(name)


def launcher(source):
    """Compiles the source on first use. The result launches one of its `KERNEL`s by name."""
    module = cupy.RawModule(code=f'#define KERNEL extern "C" __global__ void\n{source}')

    def launch(name, *arguments, grid=1, block=32, shared=0):
        grid, block = (size if isinstance(size, tuple) else (size,) for size in (grid, block))
        arguments = [np.int32(x) if isinstance(x, int) else x for x in arguments]
        module.get_function(name)(grid, block, tuple(arguments), shared_mem=shared)

    launch.module = module
    return launch


def evaluate(code, result_type, **inputs):
    """Runs PTX that computes the register `d` from the named inputs, with a thread for each element."""
    registers = {"d": np.dtype(result_type)} | {name: x.dtype for name, x in inputs.items()}
    size = len(next(iter(inputs.values())))
    declarations, loads = [], []
    for name, dtype in registers.items():
        type = f"b{8 * dtype.itemsize}"
        declarations.append(f".reg .{type} {name};")
        loads.append(
            f"ld.param.u64 at_{name}, [p_{name}]; mad.wide.u32 at_{name}, i, {dtype.itemsize}, at_{name};"
        )
        if name != "d":
            loads.append(f"ld.global.{type} {name}, [at_{name}];")
    kernel = load_ptx(
        f""".version 8.0
        .target sm_90
        .address_size 64
        .visible .entry k({", ".join(f".param .u64 p_{name}" for name in registers)}) {{
          .reg .pred p, q; .reg .b32 i, block, t; .reg .b64 {", ".join(f"at_{name}" for name in registers)};
          {" ".join(declarations)}
          mov.u32 i, %tid.x; mov.u32 block, %ctaid.x; mad.lo.u32 i, block, 32, i;
          setp.ge.u32 p, i, {size}; @p ret;
          {" ".join(loads)}
          {code};
          st.global.b{8 * registers["d"].itemsize} [at_d], d;
        }}""",
        "k",
    )
    result = cupy.empty(size, result_type)
    kernel((-(-size // 32),), (32,), (result, *map(cupy.asarray, inputs.values())))
    return result.get()


def tensor_map(array, box, swizzle=0, **changes):
    """For a row-major array. `box` is outermost first, as a shape is; `changes` replace what it implies."""
    from cuda.bindings import driver

    facts = {"address": array.data.ptr, "shape": array.shape, "strides": array.strides[:-1]} | changes
    types = driver.CUtensorMapDataType
    status, encoded = driver.cuTensorMapEncodeTiled(
        {2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16, 4: types.CU_TENSOR_MAP_DATA_TYPE_UINT32}[array.itemsize],
        len(box),
        facts["address"],
        [driver.cuuint64_t(each) for each in facts["shape"][::-1]],
        [driver.cuuint64_t(each) for each in facts["strides"][::-1]],
        [driver.cuuint32_t(each) for each in box[::-1]],
        [driver.cuuint32_t(1)] * len(box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert status == driver.CUresult.CUDA_SUCCESS
    return np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), "V128")
