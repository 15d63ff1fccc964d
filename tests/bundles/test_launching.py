"""A bundled kernel behaves as the decorated one does, with no source and no compiler."""

import math
import os
import pickle
import subprocess
import sys
import zipfile
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from bundles import shipped
from bundles.bundling import check_shipped, target_of
from numpy.typing import NDArray

import polykern as pk
from polykern.compiler.guards import ALWAYS
from polykern.runtime.dispatcher import Dispatcher

F32 = NDArray[np.float32]


def test_every_kind_of_kernel_runs_from_its_images(device, tmp_path, cold):
    pk.build_bundle(shipped, tmp_path / "new" / "all.pkb", target_of(device))
    bundle = pk.load_bundle(tmp_path / "new" / "all.pkb")
    assert list(bundle) == [name for name, value in vars(shipped).items() if isinstance(value, pk.Kernel)]
    with pk.forbid_compiling():
        check_shipped(bundle, device)


def test_the_ir_is_compiled_once_through_the_cache(device, bundled, cold):
    x, y = pk.full(9, 3, np.float32, device=device), pk.zeros(9, np.float32, device=device)
    first, second = (bundled(shipped.saxpy, targets=()) for _ in range(2))
    with (
        pk.forbid_compiling(),
        pytest.raises(pk.CompileError, match=r"saxpy of .* has no image for .*: none"),
    ):
        first.saxpy.launch(9, x, y)
    first.saxpy.launch(9, x, y)
    pk.runtime.variants._families.clear()
    with pk.forbid_compiling():
        second.saxpy.launch(9, x, y)
    assert y.numpy().tolist() == [12] * 9


def test_a_repeated_launch_is_native(device, bundled, monkeypatch):
    saxpy = bundled(shipped.saxpy, targets=[target_of(device)]).saxpy
    x, y = pk.full(9, 3, np.float32, device=device), pk.zeros(9, np.float32, device=device)
    for _ in range(3):
        saxpy.launch(9, x, y, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "_launch", None)
        saxpy.launch(9, x, y, 2.0)
    assert y.numpy().tolist() == [15] * 9


def variant_run(kernel, size, *args):
    """The position of the variant that a launch gets, and the guards of all."""
    kernel.launch(size, *args)
    ((_, families),) = kernel._dispatcher._traces.values()
    (family,), arguments = families.values(), kernel._dispatcher._bind(args)
    arguments.set_size(size)
    return family.find(arguments.words), [variant.plan.guard for variant in family.variants]


@pytest.mark.parametrize("order", "CF")
def test_launches_like_the_example_get_the_best_variant_and_all_others_one(bundled, order):
    @pk.kernel
    def differences(x, out):
        i, j = pk.global_id()
        if j < 7:
            out[i, j] = x[i, j] * 2
            out[i, j] -= x[i, j] / 2

    same = np.empty((2, 2), order=order)
    differences.example((2, 2), same, same)
    kernel = bundled(differences).differences
    x, out = np.ones((50, 7), order=order), np.zeros((50, 7), order=order)
    with pk.forbid_compiling():
        best, guards = variant_run(kernel, (50, 7), x, out)
        assert (out == 1.5).all()
        in_place, _ = variant_run(kernel, (50, 7), out, out)
        assert (out == 1.5).all()
        strided, _ = variant_run(kernel, (25, 4), x[::2, ::2] * 0 + 2, out[::2, ::2])
        assert (out[::2, ::2] == 3).all() and (out[1::2] == 1.5).all()
    assert best == 0 and in_place < strided == len(guards) - 1
    assert guards[-1] == ALWAYS


def outcome(kernel, *args):
    out = np.zeros(3)
    try:
        kernel.launch(1, out, *args)
    except pk.Error as error:
        return type(error), str(error)
    return out.tolist()


def test_annotations_convert_and_refuse_as_the_source_does(bundled):
    @pk.kernel
    def convert(
        out: np.ndarray[tuple[int], np.dtype[np.float64]],
        small: np.int8,
        pair: tuple[float, ml_dtypes.bfloat16],
        either: np.uint8 | float = 0.1,
    ):
        out[0], out[1], out[2] = small + small, pair[0] / 3 + pair[1], either + either

    stored = bundled(convert).convert
    cases = [(100, (1, 2)), (1, (True, 0.3), 200), (1, (1, 2), np.float32(3)), (300, (1, 2)), (1.5, (1, 2))]
    cases += [(1, (1,)), (1, 2), (np.int16(1), (1, 2)), (1,), (1, (1, 2), "x")]
    results = [outcome(convert, *args) for args in cases]
    assert [outcome(stored, *args) for args in cases] == results
    assert [isinstance(result, list) for result in results] == [True] * 3 + [False] * 7
    with pytest.raises(TypeError, match="annotated as a 1-dimensional array"):
        stored.launch(1, np.zeros((3, 3)), 1, (1, 2))
    with pytest.raises(ValueError, match="'out' is read-only"):
        stored.launch(1, np.broadcast_to(0.0, 3), 1, (1, 2))


def test_annotations_give_each_dtype_and_the_fewest_dimensions(bundled):
    @pk.kernel
    def outer(x: NDArray[np.float32 | np.int64], out: F32):
        i, j = pk.global_id()
        out[i, j] = x[i] * x[j]

    kernel = bundled(outer).outer
    for dtype in np.float32, np.int64:
        kernel.launch((3, 3), x := np.arange(3, dtype=dtype), out := np.zeros((3, 3), np.float32))
        np.testing.assert_array_equal(out, np.outer(x, x))
    assert "x: 1-d array of int64" in kernel.explain(np.arange(3), out)


class Pair(NamedTuple):
    first: int
    second: int


def test_constants_and_defaults_are_told_apart_by_their_data(bundled):
    @pk.kernel
    def apply(out, value: pk.Const, function: pk.Const = np.float32, pair=Pair(1, 2)):  # noqa: B008
        out[0], out[1] = function(value), pair.second

    values = [0.0, -0.0, 1, 1.0, True, np.float16(0.1), math.inf]
    for value in values:
        apply.example(1, np.empty(3), value)
    apply.example(1, np.empty(3), 2, np.sqrt)
    kernel = bundled(apply).apply
    for args in [*zip(values), (2, np.sqrt), (1, np.float32, Pair(5, 6))]:
        assert repr(outcome(kernel, *args)) == repr(outcome(apply, *args))
    Swapped = NamedTuple("Pair", [("second", int), ("first", int)])  # noqa: UP014
    for args in (
        (2,),
        (2, math.sqrt),
        (2, lambda x: x),
        (1, np.float32, (5, 6)),
        (1, np.float32, Swapped(5, 6)),
    ):
        assert outcome(kernel, *args)[0] is pk.ArgumentTypeError


def test_a_launch_that_fits_no_signature_lists_them(bundled):
    bundle, x = bundled(shipped.reversed_sums, targets=()), np.zeros(16, np.int32)
    stored = r"\nIt was built for\n  1-d launch, x: 1-d array of int32, .*local_size=\(8,\)"
    with pytest.raises(TypeError, match=rf"not built for\n  1-d launch, x: 1-d array of float64.*{stored}"):
        bundle.reversed_sums.launch(16, np.zeros(16), x, x, local_size=8)
    for size, local_size in (16, 4), (16, None), ((2, 8), (1, 8)):
        with pytest.raises(TypeError, match=stored):
            bundle.reversed_sums.launch(size, x, x, x, local_size=local_size)
    with pytest.raises(pk.CompileError, match="needs its source"):
        bundle.reversed_sums.launch(16, x, x, x, local_size=8, queue=pk.device("python").default_queue)
    with pytest.raises(pk.Error, match="has no kernel 'sums': it has reversed_sums"):
        _ = bundle.sums
    assert not hasattr(bundle, "sums")
    assert bundle["reversed_sums"] is bundle.reversed_sums


def test_bundles_and_their_kernels_pickle_without_the_file(tmp_path):
    pk.build_bundle({"axpy": shipped.saxpy}, tmp_path / "gone.pkb", ["cpu"])
    bundle = pk.load_bundle(tmp_path / "gone.pkb")
    (tmp_path / "gone.pkb").unlink()
    whole, kernel, launch = pickle.loads(pickle.dumps((bundle, bundle.axpy, bundle.axpy.launch)))
    x, y = np.ones(4, np.float32), np.zeros(4, np.float32)
    for each in whole.axpy.launch, kernel.launch, launch:
        each(4, x, y)
    assert y.tolist() == [6] * 4


def test_a_wheel_without_the_source_runs_without_the_compiler(tmp_path):
    package = tmp_path / "tree" / "scaling"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "factors.py").write_text("FACTOR = 3")
    (package / "source.py").write_text(
        "import numpy as np, polykern as pk\nfrom .factors import FACTOR\n"
        "@pk.kernel\ndef scale(x):\n    x[pk.global_id(0)] *= FACTOR\nscale.example(4, np.empty(4))\n"
    )
    command = [sys.executable, "-m", "polykern", "build", package / "source.py", "-t", "cpu", "-o", "k.pkb"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert str(tmp_path).encode() not in (tmp_path / "k.pkb").read_bytes()
    with zipfile.ZipFile(tmp_path / "scaling.whl", "w") as wheel:
        wheel.write(tmp_path / "k.pkb", "scaling/k.pkb")
        wheel.writestr(
            "scaling/__init__.py",
            "import importlib.resources, polykern as pk\n"
            "kernels = pk.load_bundle(importlib.resources.files(__name__) / 'k.pkb')\n",
        )
    (package / "source.py").unlink()
    program = (
        "import sys; sys.path.insert(0, 'scaling.whl'); import numpy as np; from scaling import kernels\n"
        "x = np.ones(5); kernels.scale.launch(5, x); print(x.sum())\n"
        "print([m for m in sys.modules if m.endswith(('compiler.frontend', 'compiler.passes', 'typer'))])\n"
        "kernels.scale.launch(6, x)"
    )
    environment = os.environ | {"POLYKERN_FORBID_COMPILING": "1"}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["15.0", "[]"]
    assert 'File "scaling/source.py", line 5, in scale\n    x[pk.global_id(0)] *= FACTOR' in result.stderr


def test_the_mode_forbids_compiling_but_not_fills_and_copies(device, cold, monkeypatch):
    @pk.kernel
    def double(x):
        x[pk.global_id(0)] *= 2

    monkeypatch.setenv("POLYKERN_FORBID_COMPILING", "1")
    x = pk.full(6, 3, np.int16, device=device)
    pk.copy(x[::2], pk.zeros(3, np.int16, device=device))
    for compiles in lambda: double.launch(6, x), lambda: double.explain(x):
        with pytest.raises(pk.CompileError, match=r"double would have to be .* POLYKERN_FORBID_COMPILING=1"):
            compiles()
    with pk.forbid_compiling(False):
        double.launch(6, x)
    double.launch(6, x)
    assert x.numpy().tolist() == [0, 12] * 3
    monkeypatch.setenv("POLYKERN_FORBID_COMPILING", "maybe")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        double.explain(x)


def test_the_runtimes_own_kernels_are_exempt(cold):
    from polykern.runtime.by_kernel import fill_elements

    with pk.forbid_compiling():
        fill_elements.launch((2, 1, 2), x := np.zeros((2, 1, 2), np.int8), np.int8(7))
    assert (x == 7).all()
