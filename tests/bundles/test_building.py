"""What is built, for which devices, and what is refused."""

import ml_dtypes
import numpy as np
import pytest
from bundles import shipped
from numpy.typing import NDArray

import polykern as pk
from polykern.compiler.build import named_target
from polykern.compiler.plan import Ability, Target
from polykern.runtime.bundles import targets

LINUX = "x86_64-pc-linux-gnu"
HASWELL = "+cx16,+sahf,+popcnt,+crc32,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt"
HASWELL += ",+movbe,+xsave"
SKYLAKE = HASWELL + ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"


@pytest.mark.parametrize(
    ("device_target", "expected"),
    [
        (Target("cpu", "skylake-avx512", SKYLAKE, LINUX), "avx512"),
        (Target("cpu", "skylake-avx512", SKYLAKE.replace("+avx512cd", "-avx512cd"), LINUX), "avx2"),
        (Target("cpu", "haswell", HASWELL, LINUX), "avx2"),
        (Target("cpu", "haswell", HASWELL.replace("+fma", "-fma"), LINUX), "sse2"),
        (Target("cpu", "x86-64-v3", "+sse3", LINUX), "sse2"),
        (Target("cpu", "haswell", HASWELL, "x86_64-apple-darwin23.1.0"), None),
        (Target("cpu", "neoverse-v1", "+neon,+sve", "aarch64-unknown-linux-gnu"), "neon"),
        (Target("ptx", "sm_70"), None),
        (Target("ptx", "sm_75"), "sm_75"),
        (Target("ptx", "sm_120"), "sm_80"),
        (Target("other", "sm_80"), None),
    ],
)
def test_the_best_image_that_really_runs_is_chosen(device_target, expected):
    built = [named_target(name) for name in ("avx2", "avx512", "sse2", "neon", "sm_80", "sm_75")]
    best = targets.best(built, device_target)
    assert (best and targets.label(best)) == expected


def test_an_image_for_one_processor_runs_on_no_other():
    own, level = Target("cpu", "haswell", HASWELL + ",+aes", LINUX), named_target("avx2")
    assert targets.best([level, own], own) == own
    assert targets.best([level, own], own._replace(processor="znver3")) == level


@pytest.mark.parametrize(
    ("kernel", "is_cpu", "lacking", "expected"),
    [
        (shipped.saxpy, False, Ability.FLOAT64, "opencl"),
        (shipped.mixture, False, Ability.FLOAT64, None),
        (shipped.mixture, False, Ability.WIDE_ATOMICS, "opencl"),
        (shipped.saxpy, False, Ability.EXACT_DIVISION, None),
        (shipped.saxpy, True, Ability.EXACT_DIVISION, "opencl_cpu"),
    ],
)
def test_a_portable_image_asks_only_for_what_its_kernel_needs(bundled, kernel, is_cpu, lacking, expected):
    bundle = bundled(kernel, targets=["opencl", "opencl_cpu", "spirv"])
    device_target = Target.portable("opencl_c", is_cpu, set(Ability) - {lacking})
    best = targets.best(bundle[kernel.__name__]._dispatcher.signatures[0].images, device_target)
    assert (best and targets.label(best)) == expected


def test_the_default_targets_need_no_device_and_build_the_same_bytes_twice(tmp_path):
    for name in "first", "second":
        pk.build_bundle({"saxpy": shipped.saxpy}, tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    listed = (
        "sse2, avx2, avx512, neon, sm_70, sm_80, gfx90a, gfx942, gfx1100, gfx1201, spirv, opencl, opencl_cpu"
    )
    assert f"{listed}, portable IR" in str(pk.load_bundle(tmp_path / "first"))


def untyped(x):
    x[0] = 1


def grouped(x: NDArray[np.int32]):
    x[pk.local_id(0)] = 1


def printing(x: int):
    print(x)


def stopping(x: int):
    breakpoint()


def with_function(x: NDArray[np.int32], function: pk.Const = untyped):
    function(x)


def foreign(x: NDArray[np.float32 | ml_dtypes.float8_e5m2]):
    pass


def mistaken(x: NDArray[np.int32]):
    i, j = pk.global_id()
    x[i, j] = {1: 2}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (untyped, r"no annotation fixes the type or value of 'x'.* untyped.example\("),
        (grouped, r"grouped has no signature.*local_size"),
        (printing, r"cannot be bundled, since it calls print"),
        (stopping, r"cannot be bundled, since it calls breakpoint"),
        (with_function, r"cannot be bundled with the constant or default <function untyped"),
        (foreign, r"cannot be bundled with float8_e5m2"),
        (mistaken, r"(?s)dict.*x\[i, j\] = \{1: 2\}"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_old_file(function, message, tmp_path):
    (tmp_path / "old.pkb").write_text("old")
    with pytest.raises(pk.Error, match=message):
        pk.build_bundle({"kernel": pk.kernel(function)}, tmp_path / "old.pkb", ())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_wrong_arguments_are_refused(tmp_path):
    for kernels in [shipped.saxpy], {"plain": untyped}, "module":
        with pytest.raises(pk.ArgumentTypeError, match="a module, or a mapping"):
            pk.build_bundle(kernels, tmp_path / "k.pkb")
    with pytest.raises(pk.BundleError, match="numpy has no kernels"):
        pk.build_bundle(np, tmp_path / "k.pkb")
    with pytest.raises(pk.ArgumentValueError, match="unknown target 'z80'"):
        pk.build_bundle(shipped, tmp_path / "k.pkb", ["z80"])
    (listed := pk.kernel(untyped)).example(1, [0])
    with pytest.raises(pk.ArgumentTypeError, match="in an example of kernel untyped: argument 'x' is list"):
        pk.build_bundle({"listed": listed}, tmp_path / "k.pkb")
    with pytest.raises(pk.ArgumentTypeError, match="takes a path"):
        pk.load_bundle(3)
