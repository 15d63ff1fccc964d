"""Kernels of many kinds, each written the plain way, beside peers that use the same algorithm."""

from benchmarks.kernels.wide import (
    fields,
    hashing,
    images,
    layouts,
    particles,
    rays,
    scans,
    sorting,
    traversal,
)

FAMILIES = (particles, fields, rays, sorting, scans, images, hashing, traversal, layouts)
CASES = [case for family in FAMILIES for case in family.CASES]
