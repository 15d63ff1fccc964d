"""NumPy as the reference for kernels with tiles, and launches that are compared with it."""

import ctypes
import itertools
import mmap
from functools import partial
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import polykern as pk
from tests.language.oracle import quiet

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Tile(np.ndarray):
    """An array with the refinements: it is a value, and its products are at least float32."""

    def __matmul__(self, other):
        return _product(self, other).view(Tile)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array.view(Tile) if array.ndim else array[()]

    def __array_function__(self, function, types, arguments, keywords):
        result = super().__array_function__(function, types, arguments, keywords)
        return result.view(Tile) if isinstance(result, np.ndarray) else result


for _name in "add", "sub", "mul", "truediv", "and", "or", "xor":
    setattr(Tile, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


def _parts(array, origin, shape):
    origin, shape = np.atleast_1d(origin).tolist(), np.atleast_1d(shape).tolist()
    if min(origin) < 0:
        raise IndexError("a negative origin")
    part = array[tuple(slice(start, start + length) for start, length in zip(origin, shape, strict=True))]
    return part, tuple(map(slice, part.shape))


def _load(array, origin, shape):
    tile, (part, inside) = np.zeros(shape, array.dtype), _parts(array, origin, shape)
    tile[inside] = part
    return tile.view(Tile)


def _store(array, origin, tile):
    part, inside = _parts(array, origin, tile.shape)
    part[...] = tile[inside]


def _product(a, b):
    depth = min(a.shape[-1], b.shape[-2])
    left, right = np.array(a, np.float64)[..., :depth], np.array(b, np.float64)[..., :depth, :]
    sums = np.einsum("bik,bkj->ij" if a.ndim == 3 else "ik,kj->ij", left, right)
    return sums.astype(np.float64 if np.float64 in (a.dtype, b.dtype) else np.float32)


def _atomic_add(array, index, value):
    old = array[index]
    array[index] += value
    return old


_MEANINGS = {
    "tile_load": _load,
    "tile_store": _store,
    "tile_full": lambda shape, value, dtype: np.full(shape, value, dtype).view(Tile),
    "tile_arange": lambda length: np.arange(length).view(Tile),
    "tile_matmul": lambda a, b, origin, shape: _load(_product(a, b), origin, shape),
    "atomic_add": _atomic_add,
}


def in_numpy(function, size, arguments):
    """Run a plain function once for each work-item."""
    ids = ()
    with mock.patch.multiple(pk, global_id=lambda d=slice(None): ids[d], **_MEANINGS), quiet():
        for ids in itertools.product(*map(range, np.atleast_1d(size))):
            function(*arguments)


class Part(NamedTuple):
    """An argument that `take` makes of an array, on the host or on a device."""

    whole: np.ndarray
    take: object


def packed(matrix):
    return Part(matrix, lambda array: array if isinstance(array, np.ndarray) else pk.pack(array))


def numbers(shape, dtype=np.float32, seed=0):
    """Small integers, whose sums and products are exact in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -3
    return np.random.default_rng([seed, *np.atleast_1d(shape)]).integers(low, 4, shape).astype(dtype)


def walled(array, *, at_end):
    """A copy that starts or ends at a page which cannot be touched."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, array.nbytes + -array.nbytes % page + 2 * page), np.uint8)
    for wall in memory[:page], memory[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(wall.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = len(memory) - page - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def placed(arguments, place):
    """The arguments with each array in a new place, and those arrays."""
    copies, given = {}, []
    for argument in arguments:
        whole, take = argument if isinstance(argument, Part) else (argument, lambda array: array)
        if isinstance(whole, np.ndarray) and id(whole) not in copies:
            copies[id(whole)] = place(whole)
        given.append(take(copies.get(id(whole), whole)))
    return given, list(copies.values())


def _on(device, array, at_end):
    if device.backend == "native_cpu":
        return pk.asarray(walled(array, at_end=at_end))
    return pk.asarray(array.copy(), device=device)


def check(device, function, size, *arguments, tolerance=0, **options):
    """A launch must leave every array as NumPy does. On the CPU it runs with a wall at either end of each."""
    given, expected = placed(arguments, np.copy)
    in_numpy(function, size, given)
    kernel = pk.kernel(**options)(function)
    for at_end in (True, False)[: 1 + (device.backend == "native_cpu")]:
        given, arrays = placed(arguments, partial(_on, device, at_end=at_end))
        kernel.launch(size, *given, queue=device.default_queue)
        for number, (array, wanted) in enumerate(zip(arrays, expected, strict=True)):
            same(array.numpy(), wanted, tolerance, f"array {number}")
    return expected


def same(actual, expected, tolerance=0, message=""):
    if expected.dtype == BFLOAT16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    if tolerance:
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=message)
    else:
        np.testing.assert_array_equal(actual, expected, message)


def grid(shape, tile):
    """The work-items whose tiles cover a shape."""
    return tuple(-(-length // each) for length, each in zip(shape, tile, strict=True))
