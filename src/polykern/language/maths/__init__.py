"""The maths library, in the kernel language: the compiler inlines it, and CPython runs it on NumPy scalars.

One body serves both widths: its last parameter is the `Format`. Nothing here is fused or reassociated by
the compiler, and the error bounds in docs/maths.md rest on the order of operations as written.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

FAMILIES = {
    "exponential": ("exp", "exp2", "expm1"),
    "logarithm": ("log", "log2", "log10", "log1p", "logaddexp", "logaddexp2"),
    "power": ("pow", "cbrt", "hypot"),
    "trigonometric": ("sin", "cos", "tan"),
    "inverse_trigonometric": ("asin", "acos", "atan", "atan2"),
    "hyperbolic": ("sinh", "cosh", "tanh"),
    "inverse_hyperbolic": ("asinh", "acosh", "atanh"),
    "error_function": ("erf", "erfc"),
    "gamma": ("gamma", "lgamma"),
    "remainders": ("fmod", "remainder"),
    "representation": ("frexp", "ldexp", "nextafter"),
}
_MODULES = {name: module for module, names in FAMILIES.items() for name in names}


@cache
def implementation(name: str, bits: int) -> Callable[..., Any]:
    """The function of that C name for np.float32 (`bits` 32) or np.float64 (64) arguments."""
    from polykern.language.maths.formats import FORMATS

    generic = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    form = FORMATS[bits]

    def unary(x: Any) -> Any:
        return generic(x, form)

    def binary(x: Any, y: Any) -> Any:
        return generic(x, y, form)

    return unary if generic.__code__.co_argcount == 2 else binary
