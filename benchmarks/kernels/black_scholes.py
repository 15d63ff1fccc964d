"""Prices of European calls and puts: bound by log, exp and erf."""

import math

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, sample, uniform
from benchmarks.rows import faster


def problem(generator, n):
    rate, volatility = 0.02, 0.3
    arrays = uniform(generator, 5, 30, n), uniform(generator, 1, 100, n), uniform(generator, 0.25, 10, n)
    chosen = sample(n, 1 << 16)
    spot, strike, years = (array[chosen].astype(np.float64) for array in arrays)
    normal = np.vectorize(lambda d: math.erfc(-d / math.sqrt(2)) / 2)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / (volatility * np.sqrt(years))
    d2 = d1 - volatility * np.sqrt(years)
    owed = strike * np.exp(-rate * years)
    prices = [spot * normal(d1) - owed * normal(d2), owed * normal(-d2) - spot * normal(-d1)]
    return Problem((rate, volatility, *arrays, blank(2, n)), np.array(prices), 1e-6, np.s_[:, chosen])


def normal_cdf(d):
    return 0.5 + 0.5 * math.erf(d * 0.7071067811865476)


@pk.kernel
def black_scholes(rate, volatility, spot, strike, years, out):
    i = pk.global_id(0)
    spread = volatility * math.sqrt(years[i])
    d1 = (math.log(spot[i] / strike[i]) + (rate + 0.5 * volatility * volatility) * years[i]) / spread
    owed = strike[i] * math.exp(-rate * years[i])
    call = spot[i] * normal_cdf(d1) - owed * normal_cdf(d1 - spread)
    out[0, i] = call
    out[1, i] = call + owed - spot[i]


def with_numba(numba):
    half, root_half = np.float32(0.5), np.float32(0.7071067811865476)

    def run(rate, volatility, spot, strike, years, out):
        for i in numba.prange(spot.size):
            spread = volatility * math.sqrt(years[i])
            d1 = (math.log(spot[i] / strike[i]) + (rate + half * volatility * volatility) * years[i]) / spread
            owed = strike[i] * math.exp(-rate * years[i])
            first, second = math.erf(d1 * root_half), math.erf((d1 - spread) * root_half)
            call = spot[i] * (half + half * first) - owed * (half + half * second)
            out[0, i] = call
            out[1, i] = call + owed - spot[i]

    return run


OPENCL = """
float normal_cdf(float d) { return 0.5f + 0.5f * erf(d * 0.70710678f); }

kernel void run(float rate, float volatility, global const float* restrict spot,
                global const float* restrict strike, global const float* restrict years,
                global float* restrict out, int n) {
    size_t i = get_global_id(0);
    float spread = volatility * sqrt(years[i]);
    float d1 = (log(spot[i] / strike[i]) + (rate + 0.5f * volatility * volatility) * years[i]) / spread;
    float owed = strike[i] * exp(-rate * years[i]);
    float call = spot[i] * normal_cdf(d1) - owed * normal_cdf(d1 - spread);
    out[i] = call;
    out[n + i] = call + owed - spot[i];
}"""

CUDA = """
__device__ float normal_cdf(float d) { return 0.5f + 0.5f * erff(d * 0.70710678f); }

__global__ void run(float rate, float volatility, const float* __restrict__ spot,
                    const float* __restrict__ strike, const float* __restrict__ years,
                    float* __restrict__ out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float spread = volatility * sqrtf(years[i]);
    float d1 = (logf(spot[i] / strike[i]) + (rate + 0.5f * volatility * volatility) * years[i]) / spread;
    float owed = strike[i] * expf(-rate * years[i]);
    float call = spot[i] * normal_cdf(d1) - owed * normal_cdf(d1 - spread);
    out[i] = call;
    out[n + i] = call + owed - spot[i];
}"""

CASES = [
    Case(
        "black_scholes",
        problem,
        {"quick": (1001,), "small": (1 << 14,), "cpu": (1 << 22,), "cuda": (1 << 25,)},
        [
            Twin("polykern", black_scholes),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL),
            Twin("cuda", CUDA, (256,)),
        ],
        {"cpu": [faster(1.5, "intel")], "cuda": [faster(1, "cuda c")]},
    )
]
