"""The device. Its memory, queues and events are those of native_cpu; only its programs differ."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Sequence
from functools import partial

from polykern.adapters.interface import PYTHON_ERROR, Adapter, Context, DeviceInfo, Image, Submitter
from polykern.adapters.native_cpu.adapter import CpuAdapter, CpuContext
from polykern.adapters.python.launch import Launch
from polykern.compiler.plan import Plan, Target
from polykern.compiler.script import Script
from polykern.errors import BinaryError
from polykern.native import routines
from polykern.native.builder import I32, PTR, VOID, Module
from polykern.native.visibility import hidden
from polykern.spec import Feature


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


def _run(plan: Plan, script: Script, address: int) -> None:
    Launch(plan, script, list((ctypes.c_int64 * plan.words).from_address(address))).run()


class PythonContext(CpuContext):
    def __init__(self) -> None:
        super().__init__()
        self._scripts: dict[int, tuple[Script, list[object]]] = {}  # and what was prepared

    def load(self, image: Image) -> int:
        if image.script is None:
            raise BinaryError(f"the python device cannot load a {image.format.name} image")
        kept: list[object] = []
        self._scripts[id(kept)] = image.script, kept
        return id(kept)

    def prepare(self, program: int, plan: Plan) -> Submitter:
        script, kept = self._scripts[program]
        kept.append(run := hidden(partial(_run, plan, script)))
        return Submitter(
            routines.load("python_submit", _generate_submit, ["submit"], level=0)["submit"], id(run)
        )

    def release_program(self, program: int) -> None:
        del self._scripts[program]


class PythonAdapter(Adapter):
    def devices(self) -> Sequence[DeviceInfo]:
        (host,) = CpuAdapter().devices()
        version = platform.python_version()
        target = Target("python", version, is_source=True)
        features = host.features & ~Feature.CONCURRENT_QUEUES  # A debugger needs the caller's thread.
        return [host._replace(name=f"CPython {version}", target=target, compute_units=1, features=features)]

    def open(self, index: int) -> Context:
        return PythonContext()
