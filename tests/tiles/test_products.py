"""Matrix products. Their operands are small integers, so every order of summing gives the same."""

import numpy as np
import pytest

import polykern as pk
from tests.tiles.tiling import BFLOAT16, Part, check, grid, numbers, packed

large = pytest.mark.compiled_only("it takes too long")


def multiply(out, a, b, shape: pk.Const, row=0, column=0):
    i, j = pk.global_id(0) * shape[0], pk.global_id(1) * shape[1]
    pk.tile_store(out, (i, j), pk.tile_matmul(a, b, (row + i, column + j), shape))


def transposed(matrix):
    return Part(np.ascontiguousarray(matrix.swapaxes(-1, -2)), lambda x: x.T)


def misaligned(matrix):
    return Part(np.pad(matrix, ((0, 0), (1, 2)), constant_values=np.nan), lambda x: x[:, 1:-2])


def stepped(matrix):
    return Part(np.repeat(matrix[::-1], 2, 1), lambda x: x[::-1, ::2])


def plain(matrix):
    return matrix


def check_product(device, tile, sizes, dtypes, forms=(plain, plain), origin=(0, 0)):
    """The output is larger than the product, so the padding shows."""
    rows, depth, columns = sizes
    a, b = numbers((rows, depth), dtypes[0]), numbers((depth, columns), dtypes[-1], 1)
    out = np.full((rows + 1, columns + 3), 9, np.float32)
    check(device, multiply, grid(out.shape, tile), out, forms[0](a), forms[1](b), tile, *origin)


@large
@pytest.mark.parametrize("tile", [(1, 1), (1, 40), (9, 1), (5, 7), (32, 32), (48, 80)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=str)
def test_any_shape(device, tile, dtype):
    for sizes in (50, 33, 70), (32, 64, 64), (3, 600, 18), (2, 0, 3):
        check_product(device, tile, sizes, [dtype])


@large
@pytest.mark.parametrize(
    "forms",
    [(plain, transposed), (transposed, plain), (misaligned, misaligned), (stepped, stepped), (plain, packed)],
    ids=lambda forms: "-".join(form.__name__ for form in forms),
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64], ids=str)
def test_any_layout_and_origin(device, forms, dtype):
    for sizes, origin in ((40, 300, 64), (0, 0)), ((37, 45, 51), (3, 5)), ((20, 16, 40), (2**40, 16)):
        check_product(device, (16, 32), sizes, [dtype], forms, origin)


@pytest.mark.parametrize(
    "dtypes", [("f2", "f4"), ("f4", BFLOAT16), (BFLOAT16, "f2"), ("f8", "f2"), ("f4", "f8")], ids=str
)
@pytest.mark.parametrize("form", [plain, packed])
def test_mixed_types(device, dtypes, form):
    check_product(device, (4, 24), (5, 19, 21), dtypes, (plain, form))


@large
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=str)
@pytest.mark.parametrize("form", [plain, packed])
def test_padding_stays_zero_beside_nan_and_infinity(device, dtype, form):
    a, b = numbers((40, 24), dtype), numbers((24, 40), dtype)
    a[39, 23], a[2, 0], b[23, 39], b[0, 1] = np.nan, np.inf, -np.inf, np.nan
    check(device, multiply, (1, 1), np.ones((64, 64), np.float32), a, form(b), (64, 64))


def test_narrow_floats_are_summed_in_float32(device):
    a = np.full((2, 70), 255, np.float16)
    (out, *_) = check(device, multiply, (1, 1), np.zeros((2, 2), np.float32), a, a.T.copy(), (2, 2))
    assert out[0, 0] == 70 * 255 * 255


def test_float32_keeps_all_its_bits(device):
    a = (1 + np.arange(16 * 16).reshape(16, 16) * 2.0**-23).astype(np.float32)
    check(device, multiply, (1, 1), np.zeros_like(a), a, np.eye(16, dtype=np.float32), (16, 16))


@pytest.mark.parametrize("dtype", [np.float32, np.float16], ids=str)
def test_tiles_as_operands(device, dtype):
    def kernel(out, a, b):
        left, right = pk.tile_load(a, (0, 0), (8, 16)), pk.tile_load(b, (0, 0), (16, 12))
        pk.tile_store(out[0], (0, 0), left @ right + (right.T @ left.T).T)
        pk.tile_store(out[1], (0, 0), pk.tile_matmul(left + 1, b, (0, 2), (8, 12)))
        pk.tile_store(out[2], (0, 0), pk.tile_matmul(a, np.where(right == 0, 5, right), (1, 0), (8, 12)))
        pk.tile_store(out[3], (0, 0), pk.tile_full((8, 16), 2, a.dtype) @ right)

    check(
        device, kernel, 1, np.ones((4, 8, 12), np.float32), numbers((7, 13), dtype), numbers((13, 11), dtype)
    )


def test_a_product_in_place(device):
    def kernel(x):
        for _ in range(2):
            product = pk.tile_matmul(x, x, (0, 0), (12, 12))
            x[0, 0] = 1
            pk.tile_store(x, (0, 0), product - pk.tile_matmul(x, x.T, (0, 0), (12, 12)))

    check(device, kernel, 1, numbers((10, 10)))


def test_operands_that_do_not_fit_are_a_fault(device):
    def launch(a, b):
        arrays = (pk.zeros(shape, np.float32, device=device) for shape in ((4, 4), a, b))
        pk.kernel(multiply).launch((1, 1), *arrays, (4, 4))
        device.wait()

    with pytest.raises(ValueError, match="5 columns, and the right one 6 rows"):
        launch((4, 5), (6, 4))
    with pytest.raises(ValueError, match="2 matrices, and the right one 3"):
        launch((2, 4, 5), (3, 5, 4))


# On Hopper, these take wgmma.

GROUPED = [(64, 16), (64, 96), (64, 256), (128, 128), (128, 256), (256, 48), (256, 128)]


@large
@pytest.mark.parametrize("tile", GROUPED, ids=str)
def test_large_tiles_of_narrow_floats(device, tile):
    dtype, form = (BFLOAT16, plain) if tile[1] % 32 == 0 else (np.float16, transposed)
    for sizes in (256, 64, 256), (200, 1096, 136), (1, 8, 8):
        check_product(device, tile, sizes, [dtype], (plain, form))


@large
@pytest.mark.parametrize("left", [plain, transposed])
@pytest.mark.parametrize("right", [plain, transposed, packed, misaligned])
def test_large_tiles_in_every_orientation(device, left, right):
    for origin in (0, 0), (8, 24), (3, 5), (2**33, 0):
        check_product(device, (128, 64), (136, 200, 72), [np.float16], (left, right), origin)


@large
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=str)
def test_batches_and_stacks(device, dtype):
    def kernel(out, a, b, c):
        n, head = pk.global_id()
        one = pk.tile_matmul(a[n, head], b[head], (0, 0), (64, 64))
        pk.tile_store(out[n, head], (0, 0), one + pk.tile_matmul(a[n], b, (0, 0), (64, 64)))
        pk.tile_store(out[n, head], (64, 0), pk.tile_matmul(a[1, head], c[n, :, head].T, (0, 0), (64, 64)))

    a, b, c = numbers((2, 3, 60, 72), dtype), numbers((3, 72, 56), dtype), numbers((2, 50, 3, 72), dtype)
    check(device, kernel, (2, 3), np.ones((2, 3, 128, 64), dtype), a, b, c)


@pytest.mark.parametrize("sizes", [(3, 0, 5), (3, 5, 0), (0, 5, 3)], ids=str)
def test_an_empty_packed_product(device, sizes):
    check_product(device, (4, 8), sizes, [np.float32], (plain, packed))


@large
def test_an_empty_stack(device):
    a, b = np.zeros((0, 8, 8), np.float16), np.zeros((0, 8, 8), np.float16)
    check(device, multiply, (1, 1), np.ones((8, 8), np.float32), a, b, (64, 64))


@large
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=str)
def test_products_in_a_loop_and_of_products(device, dtype):
    def kernel(out, sums, x, first, second, bias):
        row = pk.global_id(0) * 64
        total = pk.tile_full((64, 32), 0, np.float32)
        for start in range(0, first.shape[1], 64):
            hidden = pk.tile_matmul(x, first, (row, start), (64, 64)) + pk.tile_load(bias, start, 64)
            hidden = np.clip(hidden, 0, 8).astype(x.dtype)
            total += pk.tile_matmul(hidden, second[start : start + 64], (0, 0), (64, 32))
        pk.tile_store(out, (row, 0), total)
        pk.tile_store(sums, row, total.sum(1))

    shapes = (100, 40), (40, 152), (152, 24), 152
    arrays = (numbers(shape, dtype) for shape in shapes)
    check(device, kernel, 2, np.ones((100, 24), dtype), np.ones(100, np.float32), *arrays)
