"""cuTensorMapEncodeTiled of NVIDIA's cuda-bindings, with the limits that the driver's manual gives it."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from .card import Card
from .errors import KernelFault

_LAYOUT = struct.Struct("4I11Q5I")  # TensorMap in machine/bulk_copy.c
_MAGIC = 0x70616D74
_ITEM_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)  # by CUtensorMapDataType, up to bfloat16
_SWIZZLE_BYTES = (16, 32, 64, 128)  # by CUtensorMapSwizzle. One of 16 bytes moves nothing


def serve_tensor_maps(card: Card) -> None:
    from cuda.bindings import driver

    def cuTensorMapEncodeTiled(
        tensorDataType: Any,
        tensorRank: Any,
        globalAddress: Any,
        globalDim: Sequence[Any],
        globalStrides: Sequence[Any],
        boxDim: Sequence[Any],
        elementStrides: Sequence[Any],
        interleave: Any,
        swizzle: Any,
        l2Promotion: Any,
        oobFill: Any,
    ) -> tuple[Any, Any]:
        if card.capability < (9, 0):
            raise KernelFault(f"a card would refuse a tensor map: capability {card.capability} has none")
        # The bindings take only lists of their own integers.
        for values, kind in (
            ((*globalDim, *globalStrides), driver.cuuint64_t),
            ((*boxDim, *elementStrides), driver.cuuint32_t),
        ):
            if not all(isinstance(each, kind) for each in values):
                raise TypeError(f"cuTensorMapEncodeTiled takes lists of {kind.__name__}")
        plain = not interleave.value and not oobFill.value and all(int(each) == 1 for each in elementStrides)
        if not plain or tensorDataType.value >= len(_ITEM_BYTES) or swizzle.value >= len(_SWIZZLE_BYTES):
            raise NotImplementedError(
                "cupysim lacks tensor maps that interleave, skip items, fill with NaN, round or unpack"
            )
        sizes, strides, box = ([int(each) for each in x] for x in (globalDim, globalStrides, boxDim))
        item_bytes = _ITEM_BYTES[tensorDataType.value]
        swizzle_bytes = _SWIZZLE_BYTES[swizzle.value]
        encoded = _encode(int(tensorRank), int(globalAddress), item_bytes, sizes, strides, box, swizzle_bytes)
        result = driver.CUtensorMap()
        ctypes.memmove(result.getPtr(), encoded.ljust(128, b"\0"), 128)
        return driver.CUresult.CUDA_SUCCESS, result

    driver.cuTensorMapEncodeTiled = cuTensorMapEncodeTiled


def _encode(
    rank: int,
    address: int,
    item_bytes: int,
    sizes: list[int],
    strides: list[int],
    box: list[int],
    swizzle: int,
) -> bytes:
    def require(condition: bool, rule: str) -> None:
        if not condition:
            raise KernelFault(
                f"a card would refuse this tensor map: {rule}\n"
                f"  address {address:#x}, sizes {sizes}, strides {strides}, box {box}"
            )

    require(1 <= rank <= 5, "its rank must be from 1 to 5")
    require(len(sizes) == len(box) == rank and len(strides) >= rank - 1, "its lists must suit its rank")
    strides = [item_bytes, *strides[: rank - 1]]
    line = box[0] * item_bytes
    require(address > 0 and address % 16 == 0, "its address must be a multiple of 16")
    require(all(1 <= each <= 2**32 for each in sizes), "its sizes must be from 1 to 2^32")
    require(
        all(each % 16 == 0 and each < 2**40 for each in strides[1:]),
        "its strides must be multiples of 16 below 2^40",
    )
    spans = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    require(all(map(int.__le__, spans, strides[1:])), "each stride must cover the axis before it")
    require(all(1 <= each <= 256 for each in box), "its box's sides must be from 1 to 256")
    require(line % 16 == 0, "its box's lines must be multiples of 16 bytes")
    require(swizzle == 16 or line <= swizzle, "its box's lines must fit the swizzle")
    if line < swizzle:
        raise NotImplementedError("cupysim lacks boxes whose lines are shorter than their swizzle")
    padding = [0] * (5 - rank)
    return _LAYOUT.pack(
        _MAGIC, rank, item_bytes, swizzle, address, *sizes, *padding, *strides, *padding, *box, *padding
    )
