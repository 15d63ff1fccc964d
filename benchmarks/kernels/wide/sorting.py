"""The two steps of a parallel sort: a bitonic network in each group, and a merge by binary search."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample, uniform
from benchmarks.kernels.wide.twins import Source, case

GROUP = 256


def _sorted_pieces(x, length):
    """The problem's last fields, if each piece of `x` is to be sorted."""
    where = sample(x.size // length, 32)[:, None] * length + np.arange(length)
    return np.sort(x[where]), 0, where


def bitonic_problem(generator, n):
    x = uniform(generator, 0, 1, n)
    return Problem((x, blank(n)), *_sorted_pieces(x, GROUP))


@pk.kernel
def bitonic_sort(x, out):
    i, own = pk.global_id(0), pk.local_id(0)
    values = pk.local_array(GROUP, np.float32)
    values[own] = x[i]
    pk.barrier()
    length = 2
    while length <= GROUP:
        step = length // 2
        while step > 0:
            other = own ^ step
            if other > own:
                a, b = values[own], values[other]
                if (a > b) == (own & length == 0):
                    values[own], values[other] = b, a
            pk.barrier()
            step //= 2
        length *= 2
    out[i] = values[own]


def bitonic_with_numba(numba):
    """It visits only the lower element of each pair, and has no branch on the values."""

    def run(x, out):
        for group in numba.prange(x.size // GROUP):
            values = out[group * GROUP : (group + 1) * GROUP]
            for own in range(GROUP):
                values[own] = x[group * GROUP + own]
            length = 2
            while length <= GROUP:
                step = length // 2
                while step > 0:
                    for pair in range(GROUP // 2):
                        own = 2 * pair - (pair & (step - 1))
                        a, b = values[np.uint64(own)], values[np.uint64(own + step)]
                        flip = step if own & length else 0
                        values[np.uint64(own + flip)] = min(a, b)
                        values[np.uint64(own + step - flip)] = max(a, b)
                    step //= 2
                length *= 2

    return run


BITONIC = Source(
    "const float* x, float* out, int n",
    {"i": "n"},
    f"""
    SHARED float values[{GROUP}];
    id own = LOCAL_ID;
    values[own] = x[i];
    BARRIER;
    for (id length = 2; length <= {GROUP}; length *= 2)
        for (id step = length / 2; step > 0; step /= 2) {{
            id other = own ^ step;
            if (other > own) {{
                float a = values[own], b = values[other];
                if ((a > b) == ((own & length) == 0)) values[own] = b, values[other] = a;
            }}
            BARRIER;
        }}
    out[i] = values[own];
    """,
)


def merge_problem(generator, n, length):
    x = uniform(generator, 0, 1, n)
    x.reshape(-1, length).sort()
    return Problem((x, length, blank(n)), *_sorted_pieces(x, 2 * length))


@pk.kernel
def merge_runs(x, length, out):
    i = pk.global_id(0)
    run, value = i // length, x[i]
    first = (run ^ 1) * length
    low, high = first, first + length
    while low < high:
        middle = (low + high) // 2
        if x[middle] < value or (x[middle] == value and run % 2 == 1):
            low = middle + 1
        else:
            high = middle
    out[run // 2 * 2 * length + i % length + low - first] = value


def merge_with_numba(numba):
    def run(x, length, out):
        for own in numba.prange(x.size // length):
            number = np.int64(own)
            values, others = x[number * length :], x[(number ^ 1) * length :]
            merged, is_second = out[number // 2 * 2 * length :], number % 2 == 1
            for i in range(length):
                value, low, high = values[i], 0, np.int64(length)
                while low < high:
                    middle = (low + high) >> 1
                    other = others[np.uint64(middle)]
                    if other < value or (other == value and is_second):
                        low = middle + 1
                    else:
                        high = middle
                merged[np.uint64(i + low)] = value

    return run


MERGE = Source(
    "const float* x, int length, float* out, int n, int unused",
    {"i": "n"},
    """
    int number = (int)i / length, first = (number ^ 1) * length, low = first, high = first + length;
    float value = x[i];
    while (low < high) {
        int middle = (low + high) >> 1;
        if (x[middle] < value || (x[middle] == value && (number & 1))) low = middle + 1;
        else high = middle;
    }
    out[i - (number & 1) * length + low - first] = value;
    """,
)

CASES = [
    case(
        bitonic_sort,
        bitonic_problem,
        bitonic_with_numba,
        BITONIC,
        group=(GROUP,),
        quick=(1024,),
        small=(4096,),
        cpu=(1 << 19,),
        cuda=(1 << 23,),
    ),
    case(
        merge_runs,
        merge_problem,
        merge_with_numba,
        MERGE,
        quick=(600, 50),
        small=(4096, 256),
        cpu=(1 << 20, 1024),
        cuda=(1 << 24, 1024),
    ),
]
