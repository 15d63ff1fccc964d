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


def load(
    name: str, generate: Callable[[], Module], exports: Iterable[str], salt: str = "", *, level: int = 1
) -> Library:
    """The routine that `generate` writes, which runs only if the disk cache misses.

    `salt` must hold whatever the code depends on besides polykern's source, Python's ABI and the processor.
    Addresses differ from one process to the next, so the code may hold none. `level` is the code generator's:
    0 compiles about four times as fast as 1, and keeps few values in registers.
    """
    if (name, salt) not in _loaded:
        key = ("routine", name, salt, level, sys.version, sys.abiflags, toolchain.host())
        image = store.read(*key)
        if image is None:
            machine = toolchain.machine(*toolchain.host(), level=level)
            image = bytes(machine.emit_object(toolchain.optimized(generate(), machine)))
            store.write(image, *key)
        library = Library(image, exports)
        # Native threads may still be in the code while the interpreter clears its modules.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        _loaded.setdefault((name, salt), library)
    return _loaded[name, salt]
