"""Generated host routines, such as the launcher and the thread pool: compiled once, and never unloaded."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable

from polykern import store
from polykern.native import toolchain
from polykern.native.builder import Module
from polykern.native.toolchain import Library

_loaded: dict[tuple[str, str], Library] = {}


def load(name: str, generate: Callable[[], Module], exports: Iterable[str], salt: str = "") -> Library:
    """The routine that `generate` writes, which runs only if the disk cache misses.

    `salt` must hold whatever the code depends on besides polykern's source, Python's ABI and the processor.
    Addresses differ from one process to the next, so the code may hold none.
    """
    if (name, salt) not in _loaded:
        key = ("routine", name, salt, sys.version, sys.abiflags, toolchain.host())
        image = store.read(*key)
        if image is None:
            image = _compile(generate())
            store.write(image, *key)
        library = Library(image, exports)
        # Native threads may still be in the code while the interpreter clears its modules.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        _loaded.setdefault((name, salt), library)
    return _loaded[name, salt]


def _compile(module: Module) -> bytes:
    machine = toolchain.machine(*toolchain.host(), level=1)
    return bytes(machine.emit_object(toolchain.optimized(module, machine)))
