"""Structures that Python and generated code share: declared once with ctypes, and used from both sides."""

from __future__ import annotations

import ctypes
from typing import Any, TypeVar

from polykern.native.builder import F64, I32, I64, PTR, Function, Operand, Type, Value, constant

Shared = TypeVar("Shared")

_TYPES: dict[Any, Type] = {ctypes.c_int32: I32, ctypes.c_int64: I64, ctypes.c_double: F64}


def immortal(structure: Shared) -> Shared:
    """Keep a structure for good: native threads may use it while the interpreter clears its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(structure))
    return structure


class Fields:
    """A structure at an address, as generated code sees it: `fields["name"]` loads, and assigning stores.

    A field that is no integer or double counts as a pointer.
    """

    def __init__(self, function: Function, layout: type[ctypes.Structure], base: Value | None = None) -> None:
        """With no `base`, the structure is new, uninitialized and on the stack."""
        self._function = function
        self._layout = layout
        self.base = base or function.allocate(I64, -(-ctypes.sizeof(layout) // 8))

    def address(self, name: str) -> Value:
        return self._function.offset(self.base, getattr(self._layout, name).offset)

    def load(self, name: str, ordering: str = "") -> Value:
        return self._function.load(self._type(name), self.address(name), ordering=ordering)

    def store(self, name: str, value: Operand, ordering: str = "") -> None:
        value = value if isinstance(value, Value) else constant(self._type(name), value)
        self._function.store(value, self.address(name), ordering=ordering)

    def is_set(self, name: str, ordering: str = "") -> Value:
        return self._function.compare("ne", self.load(name, ordering), 0)

    def __getitem__(self, name: str) -> Value:
        return self.load(name)

    def __setitem__(self, name: str, value: Operand) -> None:
        self.store(name, value)

    def _type(self, name: str) -> Type:
        return next(_TYPES.get(field[1], PTR) for field in self._layout._fields_ if field[0] == name)
