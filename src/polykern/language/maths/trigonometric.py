"""sin, cos and tan: x = k pi/2 + r with |r| about pi/4 at most, and a polynomial in r."""

import numpy as np

from polykern.language.intrinsics import bitcast, fma, mulhi
from polykern.language.maths.coefficients import COS, SIN, TAN
from polykern.language.maths.formats import Bits, Format, Real, negate_if_odd, polynomial

HALF_PI_PARTS = (
    (1.5707963, 7.5497894e-08, 5.390303e-15),
    (1.5707963267948966, 6.123233995736765e-17, 1.082856673921914e-32),
)
"""All are positive, so that subtracting zero times each keeps the sign of -0.0."""
HUGE = (2.0**18, 2.0**40)
"""Three parts of pi/2 are enough up to here."""

TWO_OVER_PI = bytes(8) + bytes.fromhex(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1d"
    "eb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b"
    "5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b"
)
"""The binary expansion, with the point after eight bytes."""


def _windows(size: int, count: int) -> np.ndarray:
    """The word that starts at each byte of the expansion."""
    words = np.ndarray(count, f">u{size}", TWO_OVER_PI, strides=(1,)).astype(f"u{size}")
    words.flags.writeable = False
    return words


WINDOWS_32 = _windows(4, 32)
WINDOWS_64 = _windows(8, 148)


def _reduce_huge(x: Real, form: Format) -> tuple[Real, Bits]:
    """Payne and Hanek's reduction: multiplies by just those bits of 2/pi that decide x 2/pi modulo 4."""
    windows = WINDOWS_64 if form.wide else WINDOWS_32
    word = form.width // 8
    bits = bitcast(abs(x), form.unsigned)
    start = (bits >> form.fraction) - (form.bias + form.fraction + 2 - 64)
    mantissa = ((bits & ((1 << form.fraction) - 1)) | (1 << form.fraction)) << (start & 7)
    # The bound keeps the look-up inside the table even for lanes that do not take this path.
    byte = min(np.uint32(start >> 3), np.uint32(len(windows) - 1 - 2 * word))
    middle = mantissa * windows[byte + word]
    low = middle + mulhi(mantissa, windows[byte + 2 * word])
    high = mantissa * windows[byte] + mulhi(mantissa, windows[byte + word]) + form.unsigned(low < middle)
    # From here both words are signed, so a small negative remainder loses nothing.
    high = high + (low >> (form.width - 1))
    quadrant = (high + (1 << (form.width - 3))) >> (form.width - 2)
    whole = bitcast(high - (quadrant << (form.width - 2)), form.signed)
    leading = form.real(whole)
    rest = fma(form.real(bitcast(low, form.signed)), 0.5**form.width, form.real(whole - form.signed(leading)))
    first, second, _ = HALF_PI_PARTS[form.wide]
    r = fma(leading, first, fma(leading, second, rest * first)) * 0.5 ** (form.width - 2)
    r = fma(x, 0.0, r)  # NaN for an infinite x
    return (-r, form.unsigned(4) - quadrant) if x < 0 else (r, quadrant)


def _reduce(x: Real, form: Format) -> tuple[Real, Bits]:
    """r, and an integer whose low two bits are those of k."""
    biased = fma(x, 2 / np.pi, form.rounder)
    k = biased - form.rounder
    r, quadrant = x, bitcast(biased, form.unsigned)
    for part in HALF_PI_PARTS[form.wide]:
        r = fma(k, -part, r)
    if abs(x) > HUGE[form.wide]:
        r, quadrant = _reduce_huge(x, form)
    return r, quadrant


def _is_odd(count: Bits, form: Format) -> Bits:
    return bitcast(count << (form.width - 1), form.signed) < 0


def _sine_and_cosine(r: Real, form: Format) -> tuple[Real, Real]:
    square = r * r
    return polynomial(square, SIN[form.wide]) * r, polynomial(square, COS[form.wide])


def sin(x: Real, form: Format) -> Real:
    r, quadrant = _reduce(x, form)
    sine, cosine = _sine_and_cosine(r, form)
    return negate_if_odd(cosine if _is_odd(quadrant, form) else sine, quadrant >> 1, form)


def cos(x: Real, form: Format) -> Real:
    r, quadrant = _reduce(x, form)
    sine, cosine = _sine_and_cosine(r, form)
    return negate_if_odd(sine if _is_odd(quadrant, form) else cosine, (quadrant + 1) >> 1, form)


def tan(x: Real, form: Format) -> Real:
    r, quadrant = _reduce(x, form)
    square = r * r
    tangent = fma(polynomial(square, TAN[form.wide]) * square, r, r)
    return -1.0 / tangent if _is_odd(quadrant, form) else tangent
