"""Conversions of 16-bit floats in the kernel language, for processors that have no instruction for them."""

from typing import Any

import numpy as np

from polykern.language.intrinsics import bitcast

_INFINITY = 0x7F800000
_BIASES = (127 - 15) << 23  # the difference of the two types' exponents for one number
_TINY = 2.0**-14  # the least normal float16


def from_half(bits: Any) -> Any:
    size = np.int32(bits & 0x7FFF)
    subnormal = bitcast(np.float32(size) * 2.0**-24, np.int32)
    wide = (
        (size << 13) | _INFINITY if size >= 0x7C00 else subnormal if size < 0x400 else (size << 13) + _BIASES
    )
    return bitcast(wide | np.int32(bits & 0x8000) << 16, np.float32)


def to_half(value: Any) -> Any:
    size = bitcast(abs(value), np.int32)
    # Adding 0.5 rounds to a multiple of 2**-24, and leaves that multiple in the sum's low bits.
    subnormal = bitcast(abs(value) + 0.5, np.int32) & 0xFFFF
    normal = min((size - _BIASES + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    narrow = 0x7E00 if size > _INFINITY else subnormal if abs(value) < _TINY else normal
    return np.uint16(narrow | bitcast(value, np.int32) >> 16 & 0x8000)


def to_bfloat16(value: Any) -> Any:
    bits = bitcast(value, np.uint32)
    return np.uint16(np.where(value != value, bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
