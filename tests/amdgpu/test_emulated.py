"""Kernels through the runtime, the target, comgr and the adapter, run by the emulator."""

import runpy
from ctypes import byref, c_void_p

import numpy as np
import pytest
from adapters.stand_in_graphs import GLOBAL
from amdgpu.emulator import object_of

import polykern as pk
from benchmarks.kernels import long
from polykern import conformance
from polykern.conformance import programs
from polykern.conformance.fixtures import LENGTH, full, increment
from polykern.conformance.language import EXAMPLES, cooperation, faults

# The suite's foreign program. It builds that with hipRTC, which gives the emulator no IR.
ADD = """
@count = protected addrspace(1) global i32 0
define protected amdgpu_kernel void @add(i32 %value, ptr addrspace(1) %x) {
  %hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
  %place = getelementptr i8, ptr addrspace(4) %hidden, i32 12
  %short = load i16, ptr addrspace(4) %place
  %size = zext i16 %short to i32
  %group = call i32 @llvm.amdgcn.workgroup.id.x()
  %item = call i32 @llvm.amdgcn.workitem.id.x()
  %first = mul i32 %group, %size
  %i = add i32 %first, %item
  %element = getelementptr i32, ptr addrspace(1) %x, i32 %i
  atomicrmw add ptr addrspace(1) %element, i32 %value monotonic
  atomicrmw add ptr addrspace(1) @count, i32 1 monotonic
  ret void
}
"""


@pytest.mark.parametrize("name", EXAMPLES)
def test_waves_of_64(stand_in_gpu, name):
    EXAMPLES[name]().check(stand_in_gpu)


@pytest.mark.parametrize("driver", ["gfx1100"], indirect=True)
@pytest.mark.parametrize("name", cooperation.EXAMPLES | faults.EXAMPLES)
def test_waves_of_32(stand_in_gpu, name):
    EXAMPLES[name]().check(stand_in_gpu)


@pytest.mark.parametrize("kind", ["gathers", "returns", "loops"])
def test_a_long_kernel_runs_in_pieces(stand_in_gpu, in_pieces, tmp_path, kind):
    (path := tmp_path / "long.py").write_text(long.source(kind, 16))
    kernel, (x, out) = runpy.run_path(str(path))["long"], long.arguments(16)
    assert "s_swappc_b64" in kernel.explain(x, out, target="gfx942")
    long.launch(kernel, kind, x, out, queue=stand_in_gpu.default_queue)
    np.testing.assert_allclose(out, long.expected(kernel, kind, 16), rtol=1e-5)
    if kind == "gathers":
        x[5, 7] = 1000
        with pytest.raises(IndexError, match=r"index \(8000, 7\).*work-item 5"):
            long.launch(kernel, kind, x, out, queue=stand_in_gpu.default_queue)


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in conformance.cases()
        if c.name.startswith(("programs", "bundles", "graphs")) and "source" not in c.name
    ],
    ids=lambda case: case.name,
)
def test_programs_bundles_and_graphs(stand_in_gpu, linker, monkeypatch, case):
    monkeypatch.setattr(programs, "_binary", lambda _: linker.link(object_of(ADD, "gfx942"), "gfx942", ""))
    assert conformance.run(case, stand_in_gpu) == (conformance.Outcome.PASSED, "")


def test_another_library_captures_what_is_given_its_stream(stand_in_gpu, driver):
    context, symbols, x = stand_in_gpu.open().context, driver.api.graphs, full(stand_in_gpu, 0)
    context.call(symbols.begin_capture, stream := context.make_queue(), GLOBAL)
    x.fill(5, queue=(queue := pk.Queue.from_native(stream, stand_in_gpu)))
    for _ in range(3):
        increment.launch(LENGTH, x, queue=queue)
    context.call(symbols.end_capture, stream, byref(graph := c_void_p()))
    assert not x.numpy().any()
    assert not driver._run(driver.graphs[graph.value], stream)
    assert (x.numpy() == 8).all()
