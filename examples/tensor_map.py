"""Copy tiles of a matrix with the tensor memory accelerator (TMA) of a Hopper or later GPU.

polykern has no call for tensor maps. NVIDIA's bindings build one from an array's address, and the kernel
takes its 128 bytes by value. Needs `pip install 'polykern[cuda13]' cuda-bindings`.
"""

import ctypes

import numpy as np
from cuda.bindings import driver

import polykern as pk

TILE = 32
TENSOR_MAP = np.dtype([("opaque", np.uint64, 16)])

SOURCE = r"""
struct alignas(64) TensorMap { unsigned long long opaque[16]; };

// Each group has the TMA fetch one tile into shared memory, and writes it out transposed.
extern "C" __global__ void transpose(const __grid_constant__ TensorMap map, float* out, int rows) {
    __shared__ alignas(128) float tile[TILE][TILE];
    __shared__ unsigned long long arrival;
    unsigned barrier = __cvta_generic_to_shared(&arrival), destination = __cvta_generic_to_shared(tile);
    int column = blockIdx.x * TILE, row = blockIdx.y * TILE;

    if (threadIdx.x == 0 && threadIdx.y == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(barrier) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(barrier), "n"(sizeof(tile)) : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];"
                     :: "r"(destination), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
    }
    __syncthreads();
    for (unsigned done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
                     " selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(barrier) : "memory");

    out[(column + threadIdx.y) * rows + row + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
"""


def checked(result):
    """The bindings give a status, and then any value."""
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status)
    return values[0] if values else None


def tensor_map(matrix):
    """Describe a float32 matrix's tiles. The map holds an address, and does not keep the matrix alive."""
    rows, columns = matrix.shape
    checked(driver.cuCtxPushCurrent(checked(driver.cuDevicePrimaryCtxRetain(matrix.device.index))))
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        2,
        matrix.native,
        [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
        [driver.cuuint64_t(matrix.strides[0])],
        [driver.cuuint32_t(TILE)] * 2,
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    checked(driver.cuCtxPopCurrent())
    return np.frombuffer(ctypes.string_at(checked(encoded).getPtr(), TENSOR_MAP.itemsize), TENSOR_MAP)[0]


def main():
    gpu = pk.device("cuda")
    program = pk.Program.from_source(SOURCE, gpu, "cuda", options=[f"-DTILE={TILE}"])
    transpose = program.kernel("transpose", [pk.aligned(TENSOR_MAP, 64), pk.pointer(np.float32), np.int32])

    rows, columns = 512, 1024
    values = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
    matrix, out = pk.asarray(values, device=gpu), pk.empty((columns, rows), np.float32, device=gpu)
    transpose.launch((columns, rows), tensor_map(matrix), out, rows, local_size=(TILE, TILE))

    np.testing.assert_array_equal(out.numpy(), values.T)
    print(f"{gpu.name}: the TMA copied {rows * columns // TILE**2} tiles, and the transpose is right")


if __name__ == "__main__":
    main()
