"""The maths functions' references, sample arguments and error measure, shared with tools/measure_ulp.py."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

import polykern as pk


class Function(NamedTuple):
    spelling: Callable
    """What a kernel calls."""
    host: Callable
    """C's function on float64 arrays: the reference for float32, and for all special values."""
    precise: Callable | None
    """The reference for float64, or None if the host's result is exact."""
    bound: float
    """The documented error in ULP."""
    arity: int = 1


def c_function(function, on_domain_error=lambda *arguments: math.nan):
    """A function of `math` on arrays, giving C's results where Python raises."""

    def call(*arguments):
        try:
            return function(*arguments)
        except OverflowError:
            return math.copysign(math.inf, arguments[0]) if function is math.gamma else math.inf
        except ValueError:
            return on_domain_error(*arguments)

    return np.vectorize(call, otypes=[float])


host_gamma = c_function(math.gamma, lambda x: math.copysign(math.inf, x) if x == 0 else math.nan)
# Python's own lgamma has no relative accuracy near its zeros at 1 and 2.
host_lgamma = c_function(
    lambda x: float(mp.loggamma(x)) if abs(abs(x - 1.5) - 0.5) < 1e-3 else math.lgamma(x), lambda x: math.inf
)


def precise_logaddexp(base):
    return lambda x, y: max(x, y) + mp.log1p(mp.power(base, -min(abs(x - y), 4000))) / mp.log(base)


FUNCTIONS = {
    "exp": Function(math.exp, np.exp, mp.exp, 2.5),
    "exp2": Function(math.exp2, np.exp2, lambda x: 2**x, 2.5),
    "expm1": Function(math.expm1, np.expm1, lambda x: mp.expm1(max(x, -4000)), 2.5),
    "log": Function(math.log, np.log, mp.log, 2.5),
    "log2": Function(math.log2, np.log2, lambda x: mp.log(x, 2), 3),
    "log10": Function(math.log10, np.log10, mp.log10, 3.5),
    "log1p": Function(math.log1p, np.log1p, mp.log1p, 3),
    "logaddexp": Function(np.logaddexp, np.logaddexp, precise_logaddexp(mp.e), 3.5, 2),
    "logaddexp2": Function(np.logaddexp2, np.logaddexp2, precise_logaddexp(2), 4, 2),
    "pow": Function(np.power, np.power, mp.power, 2.5, 2),
    "cbrt": Function(math.cbrt, np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), 1),
    "hypot": Function(math.hypot, np.hypot, mp.hypot, 1.5, 2),
    "sin": Function(math.sin, np.sin, mp.sin, 3),
    "cos": Function(math.cos, np.cos, mp.cos, 3),
    "tan": Function(math.tan, np.tan, mp.tan, 4),
    "asin": Function(math.asin, np.arcsin, mp.asin, 3),
    "acos": Function(math.acos, np.arccos, mp.acos, 1.5),
    "atan": Function(math.atan, np.arctan, mp.atan, 2.5),
    "atan2": Function(math.atan2, np.arctan2, mp.atan2, 2.5, 2),
    "sinh": Function(math.sinh, np.sinh, mp.sinh, 2.5),
    "cosh": Function(math.cosh, np.cosh, mp.cosh, 2.5),
    "tanh": Function(math.tanh, np.tanh, mp.tanh, 3),
    "asinh": Function(math.asinh, np.arcsinh, mp.asinh, 3.5),
    "acosh": Function(math.acosh, np.arccosh, mp.acosh, 3.5),
    "atanh": Function(math.atanh, np.arctanh, mp.atanh, 3.5),
    "erf": Function(math.erf, c_function(math.erf), mp.erf, 3.5),
    "erfc": Function(math.erfc, c_function(math.erfc), lambda x: mp.erfc(max(x, -30)), 4),
    "gamma": Function(math.gamma, host_gamma, mp.gamma, 2),
    "lgamma": Function(math.lgamma, host_lgamma, lambda x: mp.loggamma(x).real, 2),
    "fmod": Function(math.fmod, np.fmod, None, 0, 2),
    "remainder": Function(math.remainder, c_function(math.remainder), None, 0, 2),
}


@pk.kernel
def apply_unary(function: pk.Const, x, out):
    i = pk.global_id(0)
    out[i] = function(x[i])


@pk.kernel
def apply_binary(function: pk.Const, x, y, out):
    i = pk.global_id(0)
    out[i] = function(x[i], y[i])


def evaluate(device, function, *arguments):
    out = np.empty_like(arguments[0])
    kernel = apply_unary if len(arguments) == 1 else apply_binary
    kernel.launch(out.size, function, *arguments, out, queue=device.default_queue)
    return out


def special_values(dtype):
    limits = np.finfo(dtype)
    largest_odd = 2.0 ** (limits.nmant + 1) - 1
    values = [0, 0.5, 1, 1.5, 2, 2.5, 3, 8, 1 + limits.eps, 1 - limits.epsneg, largest_odd, np.inf, np.nan]
    values += [limits.smallest_subnormal, 3 * limits.smallest_subnormal, limits.tiny, limits.max]
    values = np.array(values, dtype)
    return np.concatenate([values, -values])


def _spread(dtype, count, random):
    """Numbers of every exponent, with more where functions change their method, overflow or underflow."""
    limits = np.finfo(dtype)
    share = count // 10
    overflow = float(np.log(limits.max))
    edges = [
        0.5,
        1,
        2,
        8,
        overflow,
        overflow + math.log(2),
        limits.maxexp,
        -math.log(limits.smallest_subnormal),
    ]
    closeness = random.uniform(-1, 1, share) * 2 ** random.uniform(-limits.nmant, 0, share)
    parts = [
        random.integers(0, 256, 2 * share * limits.dtype.itemsize, np.uint8).view(dtype),
        *(random.uniform(0, width, share) for width in (0.5, 1, 2, 6, 36, 1.6 * overflow)),
        2 ** random.uniform(-30, 45, share),
        random.choice(edges, share) * (1 + closeness),
    ]
    return np.concatenate(parts, dtype=dtype) * random.choice([-1, 1], 10 * share).astype(dtype)


@np.errstate(all="ignore")
def sample_arguments(name, dtype, count):
    """Every combination of special values, and about `count` others; the same on every run."""
    random = np.random.default_rng(0)
    special, x = special_values(dtype), _spread(dtype, count, random)
    if FUNCTIONS[name].arity == 1:
        return [np.concatenate([special, x])]
    y = random.permutation(x)
    if name == "pow":
        # Results across the whole range: near its ends the logarithm's error is magnified most.
        x[::2] = abs(x[::2])
        y[::2] = random.uniform(-1.2, 1.05, y[::2].size) * np.log(np.finfo(dtype).max) / np.log(x[::2])
        y[1::4] = np.rint(y[1::4])
    else:
        y[::2] = x[::2] * random.uniform(-3, 3, y[::2].size)
    firsts, seconds = np.meshgrid(special, special)
    return [np.concatenate([firsts.ravel(), x]), np.concatenate([seconds.ravel(), y])]


def may_cancel(name, arguments):
    """Where a function cancels near its zeros, the unit of its error is no less than that of 1."""
    if name == "lgamma":
        return arguments[0] < -2
    return np.maximum(*arguments) < 0 if name.startswith("logaddexp") else False


@np.errstate(all="ignore")
def errors(name, arguments, results):
    """Each result's error in ULP. It is infinite for a wrong special value or a wrong sign."""
    function, limits = FUNCTIONS[name], np.finfo(results.dtype)
    expected = function.host(*(argument.astype(float) for argument in arguments))
    rounded = expected.astype(results.dtype)
    cancels = may_cancel(name, arguments)
    magnitude = np.maximum(abs(expected), np.where(cancels, 1, limits.tiny))
    unit = np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - limits.nmant)
    distance = abs(results - expected) / unit
    ordinary = np.isfinite(rounded) & ((expected != 0) | cancels)
    if results.dtype == np.float64 and function.precise:
        with mp.workprec(128):
            # mpmath has no signed zero, and the host is right at zeros and infinities.
            regular = (np.isfinite(arguments) & np.not_equal(arguments, 0)).all(axis=0)
            for i in np.flatnonzero(ordinary & regular & np.isfinite(results)):
                precise = function.precise(*(mp.mpf(argument[i]) for argument in arguments))
                distance[i] = abs(mp.mpf(results[i]) - precise) / unit[i]
    same_sign = np.signbit(results) == np.signbit(expected)
    identical = (results == rounded) & same_sign | np.isnan(results) & np.isnan(expected)
    measurable = ordinary & np.isfinite(results) & (same_sign | cancels)
    return np.where(measurable, distance, np.where(identical, 0, np.inf))
