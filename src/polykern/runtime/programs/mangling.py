"""C++ symbols, which tell a kernel's name and the types of its parameters."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class Declaration(NamedTuple):
    name: str  # "solver::step<float>"
    parameters: tuple[str, ...] | None  # ("float const*", "int"); None for a symbol that is not mangled

    def __str__(self) -> str:
        return self.name if self.parameters is None else f"{self.name}({', '.join(self.parameters)})"


def declaration_of(symbol: str) -> Declaration:
    text = _demangled(symbol) if symbol.startswith("_Z") else ""
    if not text.endswith(")"):
        return Declaration(symbol, None)
    parameters: list[str] = []
    depth, end = 0, len(text) - 1
    for index in reversed(range(len(text))):
        depth += (text[index] in ")>]}") - (text[index] in "(<[{")
        if depth == 0 or (depth == 1 and text[index] == ","):
            parameters.insert(0, text[index + 1 : end].strip())
            end = index
        if depth == 0:
            break
    return Declaration(text[:end].removeprefix("void "), tuple(filter(None, parameters)))


@cache
def _demangler() -> tuple[Callable[..., int | None], Callable[..., None]]:
    library = ctypes.CDLL("libstdc++.so.6")
    demangle = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 5)(("__cxa_demangle", library))
    return demangle, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


def _demangled(symbol: str) -> str:
    demangle, free = _demangler()
    result = demangle(symbol.encode(), None, None, None)
    text = ctypes.string_at(result).decode(errors="replace") if result else ""
    free(result)
    return text
