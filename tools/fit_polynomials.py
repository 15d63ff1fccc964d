"""Derives the maths library's polynomials and writes coefficients.py: `python tools/fit_polynomials.py`.

Each is a weighted minimax fit by Lawson's iteration. Coefficients are rounded one at a time, lowest degree
first, and the rest are fitted again, so that they make up for the rounding.
"""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "src/polykern/language/maths/coefficients.py"
NODES = 400
LAWSON_STEPS = 150
mp.mp.prec = 200


class Fit(NamedTuple):
    """A function to approximate. Pairs hold the float32 case, then the float64 one."""

    meaning: str
    function: Callable[[Any], Any]
    interval: tuple[float, float]
    degrees: tuple[int, int]
    fixed: tuple[float, ...] = ()
    """The lowest coefficients, where they must be exact."""
    weight: Callable[[Any], Any] | None = None
    """The final result's relative error per unit of the polynomial's error; by default 1 / function."""
    wide_interval: tuple[float, float] | None = None


def of_root(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda square: function(mp.sqrt(square))


def erf_seed(a: Any) -> Any:
    return 4 * (1 - mp.root(mp.erfc(a), 4)) / a - 1


def erfc_factor(t: Any) -> Any:
    a = 3 * (1 + t) / (1 - t)
    return (mp.exp(-a * a) / mp.erfc(a) - 1) / a


def stirling_rest(u: Any) -> Any:
    a = 1 / u
    return (mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2) * a


HALF_LN2 = (-0.3467, 0.3467)
NEAR_ONE = (-0.2929, 0.4143)
OCTANT_SQUARED = (0, 0.797**2)
WIDE_OCTANT_SQUARED = (0, 0.7856**2)

FITS = {
    "EXP": Fit("exp(r)", mp.exp, HALF_LN2, (5, 11), (1,)),
    "EXP2": Fit("2**r", lambda r: 2**r, (-0.5, 0.5), (5, 11), (1,)),
    "EXPM1": Fit(
        "(expm1(r) - r) / r**2",
        lambda r: (mp.expm1(r) - r) / r**2,
        HALF_LN2,
        (4, 9),
        weight=lambda r: r * r / mp.expm1(r),
    ),
    "LOG": Fit("log1p(d) / d", lambda d: mp.log1p(d) / d, NEAR_ONE, (8, 19), (1,)),
    "LOG_TAIL": Fit(
        "(3 atanh(s) / s - 3 - z) / z**2, z = s**2",
        of_root(lambda s: (3 * mp.atanh(s) / s - 3 - s * s) / s**4),
        (0, 0.02945),
        (2, 6),
        weight=lambda z: z * z / 3,
    ),
    "CBRT": Fit("cbrt(1 + d), to half the precision", lambda d: mp.cbrt(1 + d), NEAR_ONE, (4, 9)),
    "SIN": Fit(
        "sin(r) / r, in r**2", of_root(mp.sinc), OCTANT_SQUARED, (3, 6), (1,), None, WIDE_OCTANT_SQUARED
    ),
    "COS": Fit("cos(r), in r**2", of_root(mp.cos), OCTANT_SQUARED, (3, 6), (1,), None, WIDE_OCTANT_SQUARED),
    "TAN": Fit(
        "(tan(r) - r) / r**3, in r**2",
        of_root(lambda r: (mp.tan(r) - r) / r**3),
        OCTANT_SQUARED,
        (5, 13),
        weight=of_root(lambda r: r**3 / mp.tan(r)),
        wide_interval=WIDE_OCTANT_SQUARED,
    ),
    "ASIN": Fit(
        "(asin(s) - s) / s**3, in s**2",
        of_root(lambda s: (mp.asin(s) - s) / s**3),
        (0, 0.25),
        (4, 11),
        weight=lambda z: z,
    ),
    "ATAN": Fit(
        "(atan(t) - t) / t**3, in t**2",
        of_root(lambda t: (mp.atan(t) - t) / t**3),
        (0, 1),
        (7, 18),
        weight=of_root(lambda t: t**3 / mp.atan(t)),
    ),
    "SINH": Fit(
        "(sinh(r) - r) / r**3, in r**2",
        of_root(lambda r: (mp.sinh(r) - r) / r**3),
        (0, 0.1203),
        (1, 4),
        weight=lambda z: z,
    ),
    "COSH": Fit(
        "(cosh(r) - 1) / r**2, in r**2",
        of_root(lambda r: (mp.cosh(r) - 1) / r**2),
        (0, 0.1203),
        (2, 4),
        weight=lambda z: z,
    ),
    "ERF": Fit(
        "4 (1 - erfc(a)**(1/4)) / a - 1",
        erf_seed,
        (0, 4),
        (9, 25),
        # The last factor holds the far end tighter, so that erf reaches exactly 1.
        weight=lambda a: a * mp.erfc(a) ** 0.75 / mp.erf(a) * (1 + (a / 3) ** 6),
        wide_interval=(0, 6),
    ),
    "ERFC": Fit(
        "(exp(-a**2) / erfc(a) - 1) / a, in (a - 3) / (a + 3)",
        erfc_factor,
        (-1, 0.546),
        (10, 26),
        wide_interval=(-1, 0.803),
    ),
    "LGAMMA": Fit(
        "lgamma(2 + t) / t - 27/64",
        lambda t: mp.loggamma(2 + t) / t - mp.mpf(27) / 64,
        (-0.5, 0.5),
        (8, 18),
        weight=lambda t: 2,
    ),
    "STIRLING": Fit(
        "a (lgamma(a) - (a - 1/2) log(a) + a - log(2 pi) / 2), in 1 / a**2",
        of_root(stirling_rest),
        (0, 1 / 64),
        (1, 5),
        weight=mp.sqrt,
    ),
    "REFLECTION": Fit(
        "-log(sinc(pi t)) / t**2 - 13/8, in t**2",
        of_root(lambda t: -mp.log(mp.sinc(mp.pi * t)) / t**2 - mp.mpf(13) / 8),
        (0, 0.25),
        (5, 12),
        weight=lambda z: z,
    ),
}


def orthonormalize(columns: list[Any]) -> tuple[list[Any], Any]:
    """Gram and Schmidt's QR factorization, in high precision, since powers are nearly dependent."""
    basis: list[Any] = []
    triangle = mp.zeros(len(columns))
    for j, column in enumerate(columns):
        for i, unit in enumerate(basis):
            triangle[i, j] = mp.fdot(unit, column)
            column = column - unit * triangle[i, j]
        triangle[j, j] = mp.sqrt(mp.fdot(column, column))
        basis.append(column / triangle[j, j])
    return basis, triangle


def minimax(basis: list[Any], target: Any) -> list[Any]:
    """The combination of orthonormal vectors whose largest distance from the target is least."""
    projection = [mp.fdot(unit, target) for unit in basis]
    # What least squares leaves is small, so float64 is enough from here on.
    rest = (target - sum(unit * share for unit, share in zip(basis, projection, strict=True))).astype(float)
    matrix = np.array(basis, dtype=float).T
    emphasis = np.ones(NODES)
    for _ in range(LAWSON_STEPS):
        root = np.sqrt(emphasis)
        correction = np.linalg.lstsq(matrix * root[:, None], rest * root)[0]
        emphasis *= abs(rest - matrix @ correction)
        emphasis = emphasis / emphasis.max() + 1e-12
    return [share + extra for share, extra in zip(projection, correction, strict=True)]


def solve(fit: Fit, wide: bool) -> tuple[list[Any], float]:
    """The coefficients, highest degree first, and their error in units of the format's epsilon."""
    real = np.float64 if wide else np.float32
    low, high = (wide and fit.wide_interval) or fit.interval
    nodes = [low + (high - low) * mp.sinpi((i + mp.mpf(0.5)) / (2 * NODES)) ** 2 for i in range(NODES)]
    values = np.array([fit.function(x) for x in nodes])
    weights = np.array([abs(fit.weight(x)) for x in nodes]) if fit.weight else 1 / abs(values)
    columns = [weights * np.array(nodes) ** power for power in range(fit.degrees[wide], -1, -1)]
    basis, triangle = orthonormalize(columns)
    target = weights * values
    coefficients = []
    for power, last in enumerate(reversed(range(len(columns)))):
        if power < len(fit.fixed):
            coefficient = real(fit.fixed[power])
        else:
            coefficient = real(minimax(basis[: last + 1], target)[last] / triangle[last, last])
        coefficients.append(coefficient)
        target = target - columns[last] * float(coefficient)
    return coefficients[::-1], float(max(abs(target))) / float(np.finfo(real).eps)


def main() -> None:

    lines = [
        '"""Written by tools/fit_polynomials.py. Pairs for float32 and float64, high powers first."""',
        "",
        "# fmt: off",
    ]
    for name, fit in FITS.items():
        lines += ["", f"# {fit.meaning}", f"{name} = ("]
        for wide in (False, True):
            coefficients, error = solve(fit, wide)
            print(f"{name:12} float{64 if wide else 32}  degree {fit.degrees[wide]:2}  {error:.3f} epsilon")
            text = f"({', '.join(map(str, coefficients))}),"
            lines += textwrap.wrap(text, 110, initial_indent="    ", subsequent_indent="     ")
        lines.append(")")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
