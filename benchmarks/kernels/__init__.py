"""Kernel families. A file holds a problem, its reference, polykern's kernel and the peers' twins of it.

To add one, copy a neighbour such as `saxpy.py` and list it here.
"""

from benchmarks.kernels import (
    black_scholes,
    histogram,
    indirect,
    layer_norm,
    mandelbrot,
    matmul,
    nbody,
    saxpy,
    softmax,
    stencil,
    sums,
)

FAMILIES = (
    saxpy,
    black_scholes,
    mandelbrot,
    nbody,
    stencil,
    softmax,
    layer_norm,
    indirect,
    sums,
    histogram,
    matmul,
)
CASES = [case for family in FAMILIES for case in family.CASES]
