"""Foreign kernels."""

import functools

import numpy as np
from level_zero import offline

MIXED = np.dtype([("tag", "i1"), ("weight", "f8"), ("counts", "i4", 3)], align=True)

_SOURCE = """
typedef struct { char tag; double weight; int counts[3]; } Mixed;
typedef struct __attribute__((packed)) { char tag; long weight; } Packed;
global int launches;
constant short steps[3] = {1, 20, 300};

kernel void saxpy(float a, global const float *x, global float *y) {
    y[get_global_id(0)] += a * x[get_global_id(0)];
}
kernel void by_value(global double *out, Mixed m, uchar small, float3 vector, Packed packed) {
    out[0] = m.tag + m.weight + m.counts[2] + small + vector.z + packed.weight;
}
kernel void reverse(local int *first, global int *x, local int *second) {
    size_t i = get_local_id(0), mirrored = get_local_size(0) - 1 - i;
    first[i] = x[get_global_id(0)];
    second[i] = 100;
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_global_id(0)] = first[mirrored] + second[mirrored];
}
__attribute__((reqd_work_group_size(4, 2, 1))) kernel void fixed(global uint *x) {
    x[get_global_id(1) * get_global_size(0) + get_global_id(0)] = get_local_id(0) + 10 * get_local_id(1);
}
kernel void step_by(int index) { atomic_add(&launches, steps[index]); }
kernel void is_null(global int *out, global int *maybe) { *out = !maybe; }
kernel void nothing(void) {}
"""


@functools.cache
def module():
    return offline.spirv_of(_SOURCE)


def unresolved():
    return offline.spirv_of("int elsewhere(int); kernel void k(global int *x) { *x = elsewhere(*x); }")
