"""Hashing: FNV-1a of short byte strings, and look-ups of 64-bit keys in a table with linear probing."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, noise, sample
from benchmarks.kernels.wide.twins import Source, case

BASIS, PRIME = np.uint32(2166136261), np.uint32(16777619)
FIRST, SECOND = np.uint64(0xFF51AFD7ED558CCD), np.uint64(0xC4CEB9FE1A85EC53)


def strings_problem(generator, n, length):
    strings, where = noise(generator, n, length), sample(n, 4096)
    expected = np.full(where.size, BASIS)
    for column in strings[where].T:
        expected = (expected ^ column) * PRIME
    return Problem((strings, np.zeros(n, np.uint32)), expected.astype(np.int64), 0, where)


@pk.kernel
def hash_strings(strings, out):
    i = pk.global_id(0)
    state = BASIS
    for byte in strings[i]:
        state = (state ^ byte) * PRIME
    out[i] = state


def strings_with_numba(numba):
    def run(strings, out):
        for i in numba.prange(out.size):
            state = BASIS
            for k in range(strings.shape[1]):
                state = np.uint32((state ^ strings[i, k]) * PRIME)
            out[i] = state

    return run


STRINGS = Source(
    "const uchar* strings, uint* out, int n, int length",
    {"i": "n"},
    f"""
    uint state = {BASIS}u;
    for (int k = 0; k < length; k++) state = (state ^ strings[i * length + k]) * {PRIME}u;
    out[i] = state;
    """,
)


def mixed(key):
    """MurmurHash3's last step."""
    key = (key ^ (key >> np.uint64(33))) * FIRST
    key = (key ^ (key >> np.uint64(33))) * SECOND
    return key ^ (key >> np.uint64(33))


def probe_problem(generator, n, slots):
    """The table is half full, and has about half of the keys that are sought. An empty slot's key is 0."""
    known = np.arange(1, slots // 2 + 1, dtype=np.uint64)
    homes = (mixed(known) % slots).astype(np.int64)
    order, ranks = homes.argsort(), np.arange(known.size)
    places = np.maximum.accumulate(homes[order] - ranks) + ranks
    stored, places = known[order][places < slots], places[places < slots]
    keys, values = np.zeros(slots, np.uint64), np.zeros(slots, np.int32)
    keys[places], values[places] = stored, stored % 1000 + 1
    sought, where = generator.integers(1, slots, n, np.uint64), sample(n, 4096)
    expected = np.isin(sought[where], stored) * (sought[where] % 1000 + 1).astype(np.int32)
    return Problem((keys, values, sought, blank(n, dtype=np.int32)), expected, 0, where)


@pk.kernel
def hash_probe(keys, values, sought, out):
    i = pk.global_id(0)
    key, mask = sought[i], len(keys) - 1
    slot = mixed(key) & mask
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & mask
    out[i] = values[slot] if keys[slot] == key else 0


def probe_with_numba(numba):
    mix = numba.njit(mixed, inline="always")

    def run(keys, values, sought, out):
        mask = np.uint64(keys.size - 1)
        for i in numba.prange(out.size):
            key = sought[i]
            slot = mix(key) & mask
            while keys[slot] != key and keys[slot] != np.uint64(0):
                slot = (slot + np.uint64(1)) & mask
            out[i] = values[slot] if keys[slot] == key else np.int32(0)

    return run


PROBE = Source(
    "const ulong* keys, const int* values, const ulong* sought, int* out, int n, int slots",
    {"i": "n"},
    """
    ulong key = sought[i];
    id mask = slots - 1, slot = mixed(key) & mask;
    while (keys[slot] != key && keys[slot] != 0) slot = (slot + 1) & mask;
    out[i] = keys[slot] == key ? values[slot] : 0;
    """,
    f"""
    HELPER ulong mixed(ulong key) {{
        key = (key ^ (key >> 33)) * {FIRST}ul;
        key = (key ^ (key >> 33)) * {SECOND}ul;
        return key ^ (key >> 33);
    }}""",
)

CASES = [
    case(
        hash_strings,
        strings_problem,
        strings_with_numba,
        STRINGS,
        quick=(101, 20),
        small=(4096, 20),
        cpu=(1 << 20, 20),
        cuda=(1 << 23, 20),
    ),
    case(
        hash_probe,
        probe_problem,
        probe_with_numba,
        PROBE,
        quick=(1001, 256),
        small=(8192, 4096),
        cpu=(1 << 20, 1 << 18),
        cuda=(1 << 24, 1 << 20),
    ),
]
