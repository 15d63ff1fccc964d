"""Every kernel of the conformance suite is valid SPIR-V, and Intel's compiler takes it for real GPUs."""

import numpy as np
import pytest
from level_zero import offline

import polykern as pk
from polykern.adapters.level_zero.modules import build_flags
from polykern.compiler import build
from polykern.compiler.plan import Ability, Target
from polykern.conformance import fixtures, spirv_program
from polykern.conformance.language import EXAMPLES, Example
from polykern.runtime import by_kernel
from polykern.runtime.programs import formats
from polykern.spec import Feature, ImageFormat

PVC = Target.portable("spirv", False, Ability)
ACM = Target.portable("spirv", False, set(Ability) - {Ability.FLOAT64})

WORDS, REALS = np.zeros(64, np.int32), np.zeros(64, np.float32)
FIXTURES = {
    "saxpy": (fixtures.saxpy, 2.0, REALS, REALS.copy()),
    "assign": (fixtures.assign, WORDS, WORDS.copy()),
    "store": (fixtures.store, WORDS, 1),
    "increment": (fixtures.increment, WORDS),
    "gather": (fixtures.gather, WORDS, WORDS.copy(), 1),
    "slow_assign": (fixtures._slow_assign, WORDS, WORDS.copy(), 1),
    "copy_elements": (by_kernel.copy_elements, WORDS.view("u1")[::-1], WORDS.copy().view("u1")),
    "fill_elements": (by_kernel.fill_elements, WORDS.view("u2"), np.uint16(1)),
}
LAUNCHES = EXAMPLES | {
    f"fixture_{name}": lambda given=given: Example(given[0], (64,), given[1:])
    for name, given in FIXTURES.items()
}


def images(monkeypatch, example, target):
    """The variant for the example's launch, and the one for any launch."""

    def both(trace, _, words):
        return [build.build(trace, target, known).image for known in (words, None)]

    monkeypatch.setattr(build, "explain", both)
    sizes = {"global_size": example.global_size, "local_size": example.local_size}
    return example.kernel.explain(*example.arguments, target="spirv", **sizes)


def test_every_fixture_is_listed():
    kernels = {each for each in vars(fixtures).values() if isinstance(each, pk.Kernel)}
    assert kernels <= {kernel for kernel, *_ in FIXTURES.values()}


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_kernel_compiles(monkeypatch, name):
    example = LAUNCHES[name]()
    special, general = images(monkeypatch, example, PVC)
    for image in special, general:
        offline.validate(image)
    assert offline.native(special, "pvc", build_flags(PVC))
    if Feature.FLOAT64 in example.features:
        with pytest.raises(pk.CompileError, match="float64"):
            images(monkeypatch, example, ACM)
    else:
        assert offline.native(images(monkeypatch, example, ACM)[1], "acm-g10", build_flags(ACM))


def test_a_real_native_binary_reaches_the_driver_only_if_whole():
    offline.validate(module := spirv_program.binary())
    binary, own = offline.native(module, "pvc"), ImageFormat.LEVEL_ZERO_NATIVE
    assert formats.recognised(binary, PVC, own).format is own
    with pytest.raises(pk.BinaryError, match="truncated"):
        formats.recognised(binary[: len(binary) // 2], PVC, own)
