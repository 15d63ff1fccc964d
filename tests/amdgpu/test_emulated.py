"""Kernels through the runtime, the target, comgr and the adapter, run by the emulator."""

import pytest

from polykern.conformance.language import EXAMPLES, cooperation, faults


@pytest.mark.parametrize("name", EXAMPLES)
def test_waves_of_64(stand_in_gpu, name):
    EXAMPLES[name]().check(stand_in_gpu)


@pytest.mark.parametrize("driver", ["gfx1100"], indirect=True)
@pytest.mark.parametrize("name", cooperation.EXAMPLES | faults.EXAMPLES)
def test_waves_of_32(stand_in_gpu, name):
    EXAMPLES[name]().check(stand_in_gpu)
