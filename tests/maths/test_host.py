"""The library is plain Python: CPython runs it, and gets the very bits that compiled kernels get."""

import numpy as np
import pytest
from maths.accuracy import FUNCTIONS, evaluate, sample_arguments

from polykern.language.maths import implementation


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_bits_are_those_of_cpython(device, name, dtype):
    arguments = [x[-150:] for x in sample_arguments(name, dtype, 120)]
    function = implementation(name, np.finfo(dtype).bits)
    with np.errstate(all="ignore"):
        expected = [function(*case) for case in zip(*arguments, strict=True)]
    assert {type(value) for value in expected} == {dtype}
    np.testing.assert_array_equal(evaluate(device, FUNCTIONS[name].spelling, *arguments), expected)
