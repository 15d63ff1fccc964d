"""What a running kernel raises: the class, the message, the work-item and the line."""

import contextlib

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import check, define, launch

SIZE, CULPRIT = 70, 41
TOO_LARGE = "needs more than 64 bits"

# In each statement `k` is 1 for one work-item, and 0 for the others. x has 70 elements, and m is 3 by 4.
FAULTS = [
    ("out[i] = x[i + 29 * k]", IndexError, "index 70 is out of bounds for array x with shape (70,)"),
    ("out[i] = x[-k]", IndexError, "index -1 is out of bounds for array x"),
    ("out[i + 29 * k] = 1", IndexError, "index 70 is out of bounds for array out"),
    ("out[i] = x[-71] if k else x[-70]", IndexError, "index -71 is out of bounds"),
    ("out[i] = m[0, 4 * k]", IndexError, "index (0, 4) is out of bounds for array m with shape (3, 4)"),
    ("out[i] = m[3 * k][0]", IndexError, "index 3 is out of bounds for array m with shape (3, 4)"),
    ("out[i] = x[2:5][3 * k]", IndexError, "index 3 is out of bounds for a view of x with shape (3,)"),
    ("out[i] = x[k << 32]", IndexError, "index 4294967296 is out"),
    ("out[i] = m[k << 62, 0]", IndexError, "index (4611686018427387904, 0) is out"),
    ("out[i] = x[np.uint64(k) << 63]", IndexError, "index 9223372036854775808 is out"),
    ("out[i] = x[k * 2**63]", IndexError, "index 9223372036854775808 is out"),
    ("out[i] = x[np.int8(k) * -128]", IndexError, "index -128 is out"),
    ("out[i] = x[2**64] if k else 0", IndexError, "index 18446744073709551616 is out"),
    ("unused = x[70 * k]", IndexError, "index 70 is out"),
    ("out[i] = (1, 2)[2 * k]", IndexError, "index 2 is out of bounds for a tuple of 2"),
    ("out[i] = (1, 2)[-k]", IndexError, "index -1 is out of bounds for a tuple of 2"),
    ("out[i] = 5 // (1 - k)", ZeroDivisionError, "by zero"),
    ("out[i] = x[i] % np.int32(1 - k)", ZeroDivisionError, "by zero"),
    ("out[i] = 5 / (1 - k)", ZeroDivisionError, "by zero"),
    ("out[i] = 1 // 0 if k else 0", ZeroDivisionError, "by zero"),
    ("out[i] = (1 - k) ** -1", ZeroDivisionError, "by zero"),
    ("out[i] = (2**63 - 1 + k) // 2", OverflowError, TOO_LARGE),
    ("out[i] = (-(2**63) - k) // 2", OverflowError, TOO_LARGE),
    ("out[i] = (k << 32) * (k << 32)", OverflowError, TOO_LARGE),
    ("out[i] = (k << 32) * (k << 32) % 7", OverflowError, TOO_LARGE),
    ("out[i] = (k << 32) * (k << 32) >> 60 & 255", OverflowError, TOO_LARGE),
    ("out[i] = x[(k << 32) * (k << 32)]", OverflowError, TOO_LARGE),
    ("out[i] = np.int32((k << 32) * (k << 32))", OverflowError, TOO_LARGE),
    ("out[i] = 1 << 64 * k", OverflowError, TOO_LARGE),
    ("out[i] = 3 ** (41 * k)", OverflowError, TOO_LARGE),
    ("out[i] = (2**64 - 1 + k) >> 8", OverflowError, TOO_LARGE),
    ("out[i] = abs(-(2**63) + 1 - k)", OverflowError, TOO_LARGE),
    ("out[i] = -(2**63) // (1 - 2 * k)", OverflowError, TOO_LARGE),
    ("out[i] = math.factorial(20 + k)", OverflowError, TOO_LARGE),
    ("out[i] = m[0, 0] * 10**400 if k else 0", OverflowError, "large"),
    ("out[i] = x[i] + (k << 31)", OverflowError, "2147483648 does not fit in int32"),
    ("out[i] = np.uint8(-k)", OverflowError, "-1 does not fit in uint8"),
    ("out[i] = np.uint64(i) + -k", OverflowError, "-1 does not fit in uint64"),
    ("x[i] = k << 31", OverflowError, "2147483648 does not fit in int32"),
    ("x[i] = np.int64(k) << 31", OverflowError, "2147483648 does not fit in int32"),
    ("out[i] = i << 40 if k else x[i]", OverflowError, "does not fit in int32"),
    ("out[i] = int(1 / (1.0 - k))", OverflowError, "cannot convert"),
    ("out[i] = round(k * 1e30)", OverflowError, TOO_LARGE),
    ("out[i] = math.floor(math.sqrt(-k))", ValueError, "cannot convert float NaN to integer"),
    ("out[i] = 1 >> -k", ValueError, "negative shift count -1"),
    ("out[i] = x[i] ** -k", ValueError, "negative power -1"),
    ("out[i] = len(range(0, 5, 1 - k))", ValueError, "step must not be zero"),
    ("out[i] = len(x[:: 1 - k])", ValueError, "step cannot be zero"),
    ("out[i] = math.isqrt(-k)", ValueError, "not negative"),
    ("a, b = x[: 2 + k]", ValueError, "length 2, not 3"),
    ("for a, b in zip(x[k:], x, strict=True): pass", ValueError, "differ in length"),
    ("assert not k", AssertionError, "not k"),
    ("assert k == 0, 'the {odd} one'", AssertionError, "the {odd} one"),
]


def arguments():
    return np.zeros(SIZE), np.ones(SIZE, np.int32), np.ones((3, 4))


def kernel_with(statement, **options):
    lines = ["def kernel(out, x, m, culprit):", "i = pk.global_id(0)", "k = int(i == culprit)", statement]
    return pk.kernel(define("\n    ".join(lines)), **options)


@pytest.mark.parametrize(("statement", "error", "message"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_faults(device, statement, error, message):
    kernel = kernel_with(statement)
    with pytest.raises(error) as caught:
        launch(device, kernel, SIZE, *arguments(), CULPRIT)
    assert isinstance(caught.value, pk.Error)
    for part in message, f"work-item {CULPRIT})", "line 4, in kernel", statement, "^":
        assert part in str(caught.value)
    launch(device, kernel, SIZE, *arguments(), -1)


def test_a_fault_shows_the_calls_that_led_to_it(device):
    source = """
        def fetch(table, row):
            return 1 + table[row, 0]

        def kernel(values, out):
            out[pk.global_id()] = fetch(values, sum(pk.global_id()))
    """
    function = define(source)
    with pytest.raises(IndexError) as caught:
        launch(device, pk.kernel(function), (2, 3, 4), np.zeros((6, 1)), np.zeros((2, 3, 4)))
    assert str(caught.value).replace(function.__code__.co_filename, "cell").splitlines() == [
        "index (6, 0) is out of bounds for array values with shape (6, 1) "
        "(kernel kernel, work-item (1, 2, 3))",
        '  File "cell", line 5, in kernel',
        "    out[pk.global_id()] = fetch(values, sum(pk.global_id()))",
        "                          ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        '  File "cell", line 2, in fetch',
        "    return 1 + table[row, 0]",
        "               ^^^^^^^^^^^^^",
    ]


@pytest.mark.parametrize(
    "fault", ["x[i + 29 * k]", "1 // (1 - k)", "(k << 32) * (k << 32)", "np.int8(k << 7)"]
)
def test_a_faulting_work_item_stores_nothing_more_and_leaves_its_loops(device, fault):
    kernel = kernel_with(f"while True:\n        out[i] = 1 + {fault}\n        if not k: break")
    out, x, m = (pk.asarray(array, device=device) for array in arguments())
    with pytest.raises(pk.Error, match=f"work-item {CULPRIT}"):
        launch(device, kernel, SIZE, out, x, m, CULPRIT)
    assert out.numpy()[CULPRIT] == 0


def test_a_store_out_of_bounds_touches_nothing(device):
    @pk.kernel
    def kernel(out, shift):
        out[pk.global_id(0) + shift] = 1

    whole = pk.zeros(120, np.int8, device=device)
    launch(device, kernel, 40, whole[40:80], 0)
    for shift in 1, -1, 2**32, -(2**32), 2**62:
        with pytest.raises(IndexError):
            launch(device, kernel, 40, whole[40:80], shift)
    assert whole.numpy().tolist() == [0] * 40 + [1] * 40 + [0] * 40


def test_what_does_not_run_does_not_fault(device):
    def kernel(out, x, zero, far):
        i = pk.global_id(0)
        for _ in range(zero):
            out[i] += x[far] + 1 // zero
        for j in range(i):
            if j > 100:
                out[i] += x[far] + far * far
            out[i] += 1
        for j in range(i + 1):
            if j == 0:
                break
            out[i] += x[far]
        if i > 100:
            out[i] = x[far] % zero + np.int8(300)
        out[i] += 7 // i if i else 0

    check(device, kernel, SIZE, np.zeros(SIZE), np.ones(3, int), 0, 2**40)


def test_the_first_fault_of_a_work_item_is_the_one_raised(device):
    @pk.kernel
    def kernel(out, x, zero, trips):
        for j in range(trips):
            out[j] = x[j + 5] + 1 // zero

    with pytest.raises(IndexError):
        launch(device, kernel, 1, np.zeros(3), np.zeros(3), 0, 3)


@pytest.mark.parametrize(("use", "value"), [("table[k]", 2**40), ("100 // (7 - k)", 7), ("x[k]", 2**40)])
def test_nothing_is_moved_above_the_check_that_makes_it_safe(device, use, value):
    source = f"""
        def kernel(out, x, keys, trips):
            i = pk.global_id(0)
            k = keys[0]
            assert k >= 0
            for j in range(min(trips, 5)):
                assert k <= j, "too large"
                out[i] += {use}
    """
    table = np.arange(8)
    table.flags.writeable = False
    with pytest.raises(AssertionError, match="too large"):
        launch(
            device, pk.kernel(define(source, table=table)), 1, np.zeros(1), np.ones(8), np.array([value]), 3
        )


@pytest.mark.parametrize(
    "text",
    [
        "a * a < 2**63",
        "a * a > 2**63 - 1",
        "a * a >= 2**64",
        "min(a * a, 2**63 - 1) == a * a",
        "a * a >> 63",
        "a * a // 2**62 < 2",
        "(a * a >> 70) & 1",
        "a * 2**63 < 2**64",
        "a * a < 1e19",
        "a * a <= np.int64(2**63 - 1)",
    ],
)
def test_a_test_for_overflow_is_right_or_raises(device, text):
    function = define(f"def kernel(out, a): out[0] = {text}")
    with contextlib.suppress(OverflowError):
        check(device, function, 1, np.zeros(1), 2**35)


def test_a_sum_that_overflows_in_a_loop(device):
    @pk.kernel
    def kernel(out, x):
        s = 0
        for value in x:
            s += int(value)
        out[0] = s

    out = np.zeros(1)
    launch(device, kernel, 1, out, np.full(3, 2**61))
    assert out[0] == 3 * 2**61
    with pytest.raises(OverflowError):
        launch(device, kernel, 1, out, np.full(8, 2**61))


@pytest.mark.compiled_only("the python device always checks indices")
def test_boundscheck_false_removes_the_index_checks_and_only_those(device):
    whole = pk.asarray(np.arange(SIZE + 1, dtype=np.int32), device=device)
    out, _, m = arguments()
    launch(device, kernel_with("out[i] = x[i + 1]", boundscheck=False), SIZE, out, whole[:SIZE], m, CULPRIT)
    assert out[-1] == SIZE
    for statement, error in [
        ("out[i] = 1 // (1 - k)", ZeroDivisionError),
        ("x[i] = k << 31", OverflowError),
        ("assert not k", AssertionError),
    ]:
        with pytest.raises(error):
            launch(device, kernel_with(statement, boundscheck=False), SIZE, *arguments(), CULPRIT)


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("out[0, 0] += x[i]", 4),
        ("out[0, 0] += 1", 4),
        ("out[0, 0] = max(out[0, 0], x[i])", 4),
        ("out[-1, -1] -= x[i]", 4),
        ("for j in range(len(x)): out[0, j] += x[i]", 4),
        ("out[i, 0] += x[pk.global_id(1)]", (4, 4)),
    ],
)
def test_a_provable_race_is_refused(device, body, size):
    kernel = pk.kernel(define(f"def kernel(out, x):\n    i = pk.global_id(0)\n    {body}"))
    with pytest.raises(pk.CompileError, match=r"(?s)race.*line 3"):
        launch(device, kernel, size, np.zeros((4, 4)), np.ones(4))


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("if i == 2: out[0, 0] += x[i]", 4),
        ("for j in range(len(x)): out[0, 0] += x[j]", 1),
        ("out[0, 0] = 1", 4),
        ("if i: return\n    out[0, 0] += x[i]", 4),
    ],
)
def test_what_is_no_race_is_not_refused(device, body, size):
    function = define(f"def kernel(out, x):\n    i = pk.global_id(0)\n    {body}")
    check(device, function, size, np.zeros((4, 4)), np.ones(4))
