"""The first step of a parallel prefix sum: an inclusive scan within each group."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, Twin, blank, sample
from benchmarks.kernels.wide.twins import Source, case

GROUP = 256


def problem(generator, n):
    x = generator.integers(0, 128, n, np.int8).astype(np.int32)
    where = sample(n // GROUP, 64)[:, None] * GROUP + np.arange(GROUP)
    return Problem((x, blank(n, dtype=np.int32)), x[where].cumsum(1), 0, where)


@pk.kernel
def block_scan(x, out):
    i = pk.global_id(0)
    out[i] = pk.group_scan(x[i])


def with_numba(numba):
    def run(x, out):
        for group in numba.prange(x.size // GROUP):
            values, sums, total = x[group * GROUP :], out[group * GROUP :], np.int32(0)
            for own in range(GROUP):
                total = np.int32(total + values[own])
                sums[own] = total

    return run


PARAMETERS = "const int* x, int* out, int n"
DOUBLING = Source(
    PARAMETERS,
    {"i": "n"},
    f"""
    SHARED int sums[2][{GROUP}];
    id own = LOCAL_ID;
    int total = x[i];
    for (int step = 1, side = 0; step < {GROUP}; step *= 2, side ^= 1) {{
        sums[side][own] = total;
        BARRIER;
        if (own >= step) total += sums[side][own - step];
    }}
    out[i] = total;
    """,
)

SERIAL = Source(
    PARAMETERS,
    {"group": f"n / {GROUP}"},
    f"""
    int total = 0;
    for (id i = group * {GROUP}; i < (group + 1) * {GROUP}; i++) out[i] = total += x[i];
    """,
)

SHUFFLES = Source(
    PARAMETERS,
    {"i": "n"},
    f"""
    SHARED int totals[{GROUP} / 32];
    int lane = LOCAL_ID % 32, warp = LOCAL_ID / 32, total = x[i];
    for (int step = 1; step < 32; step *= 2) {{
        int lower = __shfl_up_sync(~0u, total, step);
        if (lane >= step) total += lower;
    }}
    if (lane == 31) totals[warp] = total;
    BARRIER;
    for (int other = 0; other < {GROUP} / 32 - 1; other++)
        if (other < warp) total += totals[other];
    out[i] = total;
    """,
)

CASES = [
    case(
        block_scan,
        problem,
        with_numba,
        DOUBLING,
        Twin("opencl", SERIAL.opencl(), None, lambda n: (n // GROUP,), "serial"),
        Twin("cuda", SHUFFLES.cuda(whole_blocks=True), (GROUP,), style="shuffles"),
        group=(GROUP,),
        quick=(1024,),
        small=(1 << 15,),
        cpu=(1 << 23,),
        cuda=(1 << 25,),
    )
]
