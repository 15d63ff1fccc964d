"""CUDA C++ that the tests build."""

import functools
import struct

import numpy as np

from polykern.adapters import nvrtc
from polykern.adapters.compilers import Source
from polykern.compiler.plan import Target

PAIR = np.dtype([("a", np.float32), ("b", np.float64)], align=True)
KERNELS = """
#define ID(axis) (blockIdx.axis * blockDim.axis + threadIdx.axis)
struct alignas(64) Opaque { unsigned char bytes[128]; };
struct Pair { float a; double b; };
__device__ int counts[3] = {1, 2, 3};
__constant__ int step = 1;

extern "C" __global__ void nothing() {}
extern "C" __global__ void tally() { atomicAdd(counts + 1, step); }
extern "C" __global__ void saxpy(float a, const float* x, float* y) { y[ID(x)] += a * x[ID(x)]; }
extern "C" __global__ void ids(int* out, int width, int height) {
    out[(ID(z) * height + ID(y)) * width + ID(x)] += 1 + ID(x) + 100 * ID(y) + 10000 * ID(z);
}
extern "C" __global__ void by_value(signed char c, Opaque opaque, Pair pair, double* out) {
    out[0] = c, out[1] = opaque.bytes[0], out[2] = opaque.bytes[127], out[3] = pair.a, out[4] = pair.b;
}
extern "C" __global__ void reverse(int* x, int n) {
    extern __shared__ int copy[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) copy[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = copy[n - 1 - i];
}
__global__ void put(int* x) { *x = 1; }
__global__ void put(float* x) { *x = 2; }
namespace maths {
template <class T> __global__ void scale(T a, const T* x, T* y) { y[ID(x)] = a * x[ID(x)]; }
}
"""


@functools.cache
def ptx(architecture):
    return nvrtc.load(13).build(Source(KERNELS, (f"-arch={architecture}",), (), Target("ptx", ""))).data


def fatbin(cubin):
    """A fatbin of one cubin for sm_90."""
    cubin += bytes(-len(cubin) % 8)
    member = struct.pack("<HHIQ8xHHI8xQ16x", 2, 0x101, 64, len(cubin), 8, 1, 90, 0x11) + cubin
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(member)) + member
