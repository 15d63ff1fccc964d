"""Counter-based random numbers: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

This is kernel-language code. The compiler inlines it, and CPython runs it to the same bits.
"""

from __future__ import annotations

import operator
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from polykern.errors import ArgumentValueError
from polykern.language.intrinsics import halves, mulhi
from polykern.language.maths.formats import FORMATS
from polykern.language.maths.logarithm import log
from polykern.language.maths.trigonometric import cos

Counter: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...]
Words: TypeAlias = tuple[np.uint32, np.uint32, np.uint32, np.uint32]

_ZERO = np.uint32(0)
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_ROUNDS = tuple(range(10))
_SINGLE = FORMATS[32]


def _counter_words(counter: Counter) -> tuple[Any, ...]:
    parts = counter if isinstance(counter, tuple) else (counter,)
    if not 1 <= len(parts) <= 4:
        raise ArgumentValueError("a counter is an integer, or a tuple of one to four")
    if len(parts) > 2:
        return (*tuple(np.uint32(operator.index(part)) for part in parts), _ZERO)[:4]
    return (*halves(parts[0]), *halves((*parts, 0)[1]))


def random_bits(seed: SupportsIndex, counter: Counter) -> Words:
    """Four random uint32 for each seed and counter.

    Both are integers of up to 64 bits. A counter may also be a tuple of two such, or of up to four uint32.
    """
    first_key, second_key = halves(seed)
    a, b, c, d = _counter_words(counter)
    for _ in _ROUNDS:
        # NumPy's functions wrap without the warning that its scalars' operators give.
        a, b, c, d = (
            mulhi(c, _MULTIPLIERS[1]) ^ b ^ first_key,
            np.multiply(c, _MULTIPLIERS[1]),
            mulhi(a, _MULTIPLIERS[0]) ^ d ^ second_key,
            np.multiply(a, _MULTIPLIERS[0]),
        )
        first_key, second_key = np.add(first_key, _KEY_STEPS[0]), np.add(second_key, _KEY_STEPS[1])
    return a, b, c, d


def _uniform(word: np.uint32) -> np.float32:
    return np.float32(np.int32(word >> 8)) * 2.0**-24


def random(seed: SupportsIndex, counter: Counter) -> np.float32:
    """A float32 in [0, 1): the top 24 bits of the first word of `random_bits`."""
    return _uniform(random_bits(seed, counter)[0])


def random_normal(seed: SupportsIndex, counter: Counter) -> np.float32:
    """A float32 from the standard normal distribution, by Box and Muller's method from the last two words."""
    words = random_bits(seed, counter)
    above_zero = (np.float32(np.int32(words[2] >> 1)) + 0.5) * 2.0**-31
    radius = np.sqrt(-2 * log(above_zero, _SINGLE))
    normal: np.float32 = radius * cos(_uniform(words[3]) * (2 * np.pi), _SINGLE)
    return normal
