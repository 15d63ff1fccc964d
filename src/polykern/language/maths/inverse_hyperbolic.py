"""asinh, acosh and atanh, each as one log1p of an argument that is formed without cancellation."""

import numpy as np

from polykern.language.intrinsics import fma
from polykern.language.maths.exponential import LN2
from polykern.language.maths.formats import Format, Real, times_sign
from polykern.language.maths.logarithm import log1p


def _log1p_or_log_twice(argument: Real, size: Real, form: Format) -> Real:
    """log1p(argument), or log(2 size) for a size whose square may have overflowed."""
    large = size > 2.0**form.fraction
    return log1p(size if large else argument, form) + (form.real(LN2) if large else form.real(0))


def asinh(x: Real, form: Format) -> Real:
    size = abs(x)
    argument = fma(size, size / (1.0 + np.sqrt(fma(size, size, 1.0))), size)
    return times_sign(_log1p_or_log_twice(argument, size, form), x, form)


def acosh(x: Real, form: Format) -> Real:
    argument = (x - 1.0) + np.sqrt(fma(x, x, -1.0))
    return _log1p_or_log_twice(argument, x, form) if x >= 1 else form.real(np.nan)


def atanh(x: Real, form: Format) -> Real:
    size = abs(x)
    return times_sign(0.5 * log1p(2.0 * (size / (1.0 - size)), form), x, form)
