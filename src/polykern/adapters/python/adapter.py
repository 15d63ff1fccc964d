"""The device. Its memory, queues and events are those of native_cpu; only its programs differ."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Sequence
from functools import partial

from polykern.adapters.interface import PYTHON_ERROR, Adapter, Context, DeviceInfo, Submitter
from polykern.adapters.native_cpu.adapter import CpuAdapter, CpuContext
from polykern.adapters.python.launch import Launch
from polykern.compiler.plan import Target, Variant
from polykern.errors import DriverError
from polykern.native import routines
from polykern.native.builder import I32, PTR, VOID, Module
from polykern.native.visibility import hidden


def _generate_submit() -> Module:
    """A submit function whose state is a Python callable. Unlike a ctypes callback, it lets errors out."""
    module = Module()
    f = module.function("submit", I32, [PTR, PTR, PTR])
    state, _, words = f.parameters
    address = f.call("PyLong_FromVoidPtr", PTR, words)
    with f.if_(f.compare("eq", address, 0)):
        f.ret(PYTHON_ERROR)
    result = f.call("PyObject_CallOneArg", PTR, state, address)
    for reference in address, result:
        f.call("Py_DecRef", VOID, reference)
    with f.if_(f.compare("eq", result, 0)):
        f.ret(PYTHON_ERROR)
    f.ret(0)
    return module


def _run(variant: Variant, address: int) -> None:
    assert variant.script
    words = list((ctypes.c_int64 * variant.plan.words).from_address(address))
    Launch(variant.plan, variant.script, words).run()


class PythonContext(CpuContext):
    def __init__(self) -> None:
        super().__init__()
        self._scripts: dict[int, object] = {}

    def load(self, variant: Variant) -> int:
        if variant.script is None:
            raise DriverError(f"the python device cannot load a {variant.plan.format.name} image")
        run = hidden(partial(_run, variant))
        self._scripts[id(run)] = run
        return id(run)

    def prepare(self, program: int) -> Submitter:
        return Submitter(
            routines.load("python_submit", _generate_submit, ["submit"], level=0)["submit"], program
        )

    def release_program(self, program: int) -> None:
        del self._scripts[program]


class PythonAdapter(Adapter):
    def devices(self) -> Sequence[DeviceInfo]:
        (host,) = CpuAdapter().devices()
        version = platform.python_version()
        target = Target("python", version, is_source=True)
        return [host._replace(name=f"CPython {version}", target=target, compute_units=1)]

    def open(self, index: int) -> Context:
        return PythonContext()
