"""What the library compiles to."""

import numpy as np
import pytest
from maths.accuracy import FUNCTIONS, apply_binary, apply_unary


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_needs_no_float64_and_no_vendor_library(name):
    function = FUNCTIONS[name]
    kernel = apply_unary if function.arity == 1 else apply_binary
    arrays = [np.ones(64, np.float32) for _ in range(function.arity + 1)]
    text = kernel.explain(function.spelling, *arrays, target="sm_80")
    assert ".f32" in text
    assert ".f64" not in text
    assert ".extern" not in text
