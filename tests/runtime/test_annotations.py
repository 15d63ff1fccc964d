from __future__ import annotations

from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
import pytest

import polykern as pk
from polykern.compiler.signature import ArrayType, NumpyScalar, PythonScalar, TupleType

F32 = np.zeros(2, np.float32)
VECTOR = ArrayType(F32.dtype, 1)


def scalar(code):
    return NumpyScalar(np.dtype(code))


def bind(annotation, value):
    def function(v):
        pass

    function.__annotations__ = {"v": annotation}
    return pk.kernel(function)._dispatcher._bind((value,)).types[0]


ACCEPTED = [
    ("Any", 1, PythonScalar.INT),
    ("int", True, PythonScalar.INT),
    ("int", np.int32(1), PythonScalar.INT),
    ("float", 1, PythonScalar.FLOAT),
    ("float", np.float64(1), PythonScalar.FLOAT),
    ("bool", np.True_, PythonScalar.BOOL),
    ("np.float32", 0.1, scalar("f4")),
    ("np.float32", float("inf"), scalar("f4")),
    ("np.uint8", 255, scalar("u1")),
    ("np.int64", np.longlong(1), scalar("i8")),
    ("np.bool_", True, scalar("?")),
    ("np.floating", np.float32(1), scalar("f4")),
    ("float | int", 1, PythonScalar.INT),
    ("np.float32 | np.ndarray", F32, VECTOR),
    ("Annotated[float, 'metres']", 1, PythonScalar.FLOAT),
    ("np.ndarray", pk.asarray(F32), VECTOR),
    ("pk.Array", F32, VECTOR),
    ("pk.Array[np.float32]", F32, VECTOR),
    ("npt.NDArray[np.float32]", F32, VECTOR),
    ("npt.NDArray[Any]", F32, VECTOR),
    ("npt.NDArray[np.floating[Any]]", F32, VECTOR),
    ("npt.NDArray[np.int8 | np.float32]", F32, VECTOR),
    ("np.ndarray[tuple[int], np.dtype[np.float32]]", F32, VECTOR),
    ("tuple[float, np.int8]", (1, 1), TupleType(tuple, (PythonScalar.FLOAT, scalar("i1")))),
    ("tuple[float, ...]", (1, 2), TupleType(tuple, (PythonScalar.FLOAT,) * 2)),
]
REFUSED = [
    ("int", 1.0, TypeError, "annotated as int, and is float"),
    ("bool", 1, TypeError, "annotated as bool"),
    ("float", F32, TypeError, "annotated as float"),
    ("float", 10**400, OverflowError, "too large"),
    ("np.int32", 1.5, TypeError, "np.int32"),
    ("np.float32", np.float64(1), TypeError, "np.float32, and is float64"),
    ("np.floating", 1.0, TypeError, "np.floating"),
    ("np.uint8", 256, OverflowError, "256, which does not fit in np.uint8"),
    ("np.uint8", -1, OverflowError, "does not fit"),
    ("np.float32", 1e300, OverflowError, "does not fit"),
    ("np.int8 | np.int32", 300, OverflowError, "np.int8"),
    ("np.ndarray", 1, TypeError, "an array, and is int"),
    ("pk.Array[np.int32]", F32, TypeError, "array of int32, and is one of float32"),
    ("npt.NDArray[np.float64]", F32, TypeError, "array of float64"),
    ("np.ndarray[tuple[int, int], np.dtype[np.float32]]", F32, TypeError, "2-dimensional"),
    ("tuple[int, int]", (1,), TypeError, "a tuple of 2"),
    ("str", "a", TypeError, r"cannot be enforced.*pk\.Const"),
]


@pytest.mark.parametrize("postponed", [True, False])
@pytest.mark.parametrize(("text", "value", "expected"), ACCEPTED)
def test_accepted(text, value, expected, postponed):
    names = {"np": np, "npt": npt, "pk": pk, "Any": Any, "Annotated": Annotated}
    assert bind(text if postponed else eval(text, names), value) == expected


@pytest.mark.parametrize(("text", "value", "error", "message"), REFUSED)
def test_refused(text, value, error, message):
    with pytest.raises(error, match=f"'v'.*{message}") as caught:
        bind(text, value)
    assert isinstance(caught.value, pk.Error)


def test_an_unknown_name_is_not_ignored():
    with pytest.raises(TypeError, match=r"cannot be enforced.*Unknown"):
        bind("Unknown", 1)


def test_postponed_annotations_see_local_names(device):
    def make(real):
        @pk.kernel
        def put(x: np.ndarray, value: real, times: pk.Const):
            x[0] = value * times

        return put

    x = pk.zeros(1, device=device)
    for real in np.float32, np.float64:
        make(real).launch(1, x, 0.1, 2)
        assert x.item() == float(real(0.1) * 2)
