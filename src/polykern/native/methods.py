"""Makes a native `METH_FASTCALL` function callable from Python."""

from __future__ import annotations

import ctypes
from typing import Any

_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Method(ctypes.Structure):
    """A `PyMethodDef`. It is never freed, since its built-ins may outlive every module at exit."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )

    def __init__(self, name: bytes, function: int | None, documentation: bytes | None = None) -> None:
        super().__init__(name, function, _FASTCALL_WITH_KEYWORDS, documentation)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def bound(self, owner: object) -> Any:
        """A built-in that calls the function with `owner` as its `self`."""
        return _new_builtin(ctypes.addressof(self), owner, None)
