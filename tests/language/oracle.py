"""What a kernel means: CPython and NumPy run its function, unchanged, once for each work-item."""

import itertools
import linecache
import textwrap
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import polykern as pk

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float32, np.float64]
TYPES = [np.bool_, *INTEGERS, *FLOATS]
PRELUDE = "import math\nimport numpy as np\nimport polykern as pk\n"

_cells = itertools.count()
_other_targets, _compiled = [], set()


@contextmanager
def quiet():
    """NumPy warns of wrapping and of IEEE's special results; kernels do not."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def faults_of(function, size, *arguments, local_size=None):
    """Run every work-item, and give the exception of each that raised, by its ids."""
    size = (size,) if isinstance(size, int) else size
    group = (local_size,) if isinstance(local_size, int) else local_size or size
    geometry = {"global_size": size, "local_size": group}
    geometry["group_count"] = tuple(whole // part for whole, part in zip(size, group, strict=True))

    def answer(self, dimension=None):
        return geometry[self.__name__] if dimension is None else geometry[self.__name__][dimension]

    faults = {}
    with mock.patch.object(type(pk.global_id), "__call__", answer), quiet():
        for ids in itertools.product(*map(range, size)):
            geometry["global_id"] = ids
            geometry["group_id"], geometry["local_id"] = zip(*map(divmod, ids, group), strict=True)
            try:
                function(*arguments)
            except (IndexError, ArithmeticError, ValueError, AssertionError) as error:
                faults[ids] = error
    return faults


@pytest.fixture
def compiled_for_gpus():
    """Each kernel that is launched on the CPU must also compile for every kind of GPU."""
    _other_targets[:] = "cuda", "gfx942", "opencl", "spirv"
    yield
    _other_targets.clear()
    _compiled.clear()


def launch(device, kernel, size, *arguments, **keywords):
    """Launch on a device, whatever the arguments are, and wait for any fault."""
    if _other_targets and device.backend == "native_cpu" and kernel not in _compiled:
        _compiled.add(kernel)
        for target in _other_targets:
            kernel.explain(*arguments, target=target, global_size=size, **keywords)
    kernel.launch(size, *arguments, queue=device.default_queue, **keywords)
    device.wait()


def differing(actual, expected):
    """Where two arrays differ in their bits. All NaNs count as one."""
    bits = f"u{actual.itemsize}"
    return (actual.view(bits) != expected.view(bits)) & ((actual == actual) | (expected == expected))


def check(device, function, size, *arguments, local_size=None, **options):
    """Require the device to leave in every array what the oracle leaves there."""
    expected = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    for error in faults_of(function, size, *expected, local_size=local_size).values():
        raise error
    kernel = pk.kernel(function, strict=True, **options)
    launch(device, kernel, size, *arguments, local_size=local_size)
    for got, wanted in zip(arguments, expected, strict=True):
        if isinstance(got, np.ndarray):
            wrong = differing(got, wanted)
            assert not wrong.any(), (
                f"at {np.argwhere(wrong)[:5].tolist()}: {got[wrong][:5]}, not {wanted[wrong][:5]}"
            )


def define(source, name="kernel", **names):
    """A function from its text, which is kept as a notebook keeps a cell's. It sees math, np and pk."""
    file, text = f"<cell {next(_cells)}>", textwrap.dedent(source).lstrip("\n") + "\n"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names["__name__"] = "cell"
    exec(PRELUDE, names)
    with quiet():
        exec(compile(text, file, "exec"), names)
    return names[name]


def edge_values(type):
    """The values of a NumPy type at which operations go wrong."""
    if type is np.bool_:
        return np.array([False, True])
    if type in FLOATS:
        limits = np.finfo(type)
        sizes = [0, limits.smallest_subnormal, 0.1, 1, 2.5, 7, 2.0**31, 2.0**63, limits.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], type)
    low, high, bits = np.iinfo(type).min, np.iinfo(type).max, np.iinfo(type).bits
    values = {low, low + 1, -7, -2, -1, 0, 1, 2, 7, bits - 1, bits, high // 2 + 1, high // 3, high - 1, high}
    return np.array(sorted(value for value in values if value >= low), type)
