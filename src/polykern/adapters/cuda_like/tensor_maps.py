"""Launches whose kernels take Hopper's tensor maps, which generated code encodes from the words."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import POINTER, Array, Structure, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p, sizeof

from polykern.adapters.fields import Fields
from polykern.native.builder import I8, I32, I64, PTR, Function, Value, Variable, constant
from polykern.native.tensor_maps import (
    ELEMENT_BYTES,
    MAP_ALIGNMENT,
    MAP_BYTES,
    MOST_DIMENSIONS,
    MOST_MAPS,
    TensorMap,
)
from polykern.spec import MAX_WORDS

_STRIDE_MULTIPLE = 16  # bytes
ENCODE = "cuTensorMapEncodeTiled"
PARAMETERS = (
    c_void_p,
    c_int,
    c_uint32,
    c_void_p,
    *[POINTER(c_uint64)] * 2,
    *[POINTER(c_uint32)] * 2,
    *[c_int] * 4,
)
NUMBERS = {
    "CU_TENSOR_MAP_DATA_TYPE_UINT16": (_UINT16 := 1),
    "CU_TENSOR_MAP_INTERLEAVE_NONE": (_NO_INTERLEAVE := 0),
    "CU_TENSOR_MAP_SWIZZLE_64B": 2,
    "CU_TENSOR_MAP_SWIZZLE_128B": 3,
    "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": (_PROMOTION := 2),
    "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": (_ZEROS_OUTSIDE := 0),
}


class Request(Structure):
    """A `TensorMap`, for generated code."""

    _fields_ = (
        ("address", c_int64),
        ("extents", c_int64 * MOST_DIMENSIONS),
        ("strides", c_int64 * MOST_DIMENSIONS),
        ("box", c_int32 * MOST_DIMENSIONS),
        ("steps", c_int32 * MOST_DIMENSIONS),
        ("rank", c_int32),
        ("swizzle", c_int32),
    )


def requests(descriptors: Sequence[Sequence[int]]) -> Array[Request]:
    return (Request * len(descriptors))(
        *(
            Request(
                each.address,
                each.extents,
                each.strides,
                (each.box_columns, each.box_rows, *[1] * (MOST_DIMENSIONS - 2)),
                (1,) * MOST_DIMENSIONS,
                len(each.extents),
                NUMBERS[f"CU_TENSOR_MAP_SWIZZLE_{each.box_columns * ELEMENT_BYTES}B"],
            )
            for each in map(TensorMap.of, descriptors)
        )
    )


def parameters(f: Function, program: Fields, words: Value, status: Variable) -> Value:
    """The address of each parameter. A failure leaves its status."""
    addresses, maps = (
        f.allocate(PTR, MAX_WORDS + MOST_MAPS),
        f.allocate(I8, MOST_MAPS * MAP_BYTES, MAP_ALIGNMENT),
    )
    extents, strides = (f.allocate(I64, MOST_DIMENSIONS) for _ in range(2))
    box = f.allocate(I32, MOST_DIMENSIONS)
    count = f.binary("udiv", program["parameter_bytes"], 8)
    with f.for_range(0, count) as index:
        f.store(f.offset(words, index, I64), f.offset(addresses, index, PTR))
    with f.for_range(0, program["map_count"]) as number:
        request = Fields(f, Request, f.offset(program["map_requests"], f.mul(number, sizeof(Request))))
        for n in range(MOST_DIMENSIONS):
            extent, stride = (
                f.load(I64, f.offset(words, f.load(I64, f.offset(request.address(name), n, I64)), I64))
                for name in ("extents", "strides")
            )
            f.store(extent, f.offset(extents, n, I64))
            side = f.load(I32, f.offset(request.address("box"), n, I32))
            fitted = f.intrinsic("smin", f.mul(side, -1), f.resize(extent, I32, signed=False))
            f.store(f.select(f.compare("slt", side, 0), fitted, side), f.offset(box, n, I32))
            # Only a dimension of one element, whose stride means nothing, is changed by the rounding.
            rounded = f.and_(f.add(f.mul(stride, ELEMENT_BYTES), _STRIDE_MULTIPLE - 1), -_STRIDE_MULTIPLE)
            f.store(rounded, f.offset(strides, n, I64))
        made = f.offset(maps, f.mul(number, MAP_BYTES))
        f.store(made, f.offset(addresses, f.add(count, number), PTR))
        array = f.load(PTR, f.offset(words, request["address"], I64)), extents, strides
        boxes = box, request.address("steps"), constant(I32, _NO_INTERLEAVE), request["swizzle"]
        rest = (constant(I32, option) for option in (_PROMOTION, _ZEROS_OUTSIDE))
        result = f.call(
            program["encode_map"], I32, made, constant(I32, _UINT16), request["rank"], *array, *boxes, *rest
        )
        status.set(f.select(f.compare("eq", result, 0), status.get(), result))
    return addresses
