"""The source that travels with pickled functions: their files, less each statement that defines none."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import NamedTuple

from polykern.compiler.frontend import source
from polykern.errors import CompileError
from polykern.runtime.pickling.contents import methods_in

_STANDARD = os.path.dirname(os.__file__) + os.sep
_GENERATED = {"__new__", "__init__", "__eq__", "__hash__", "__repr__", "__setattr__", "__delattr__"}
_shown: set[str] = set()  # the files that tracebacks find here


class Text(NamedTuple):
    file: str
    compressed: bytes
    functions: tuple[int, ...]  # those of the parcel that it defines


def collect(functions: Sequence[FunctionType]) -> tuple[Text, ...]:
    """Their texts, and those of the rest of a script or notebook, which may come later as arguments."""
    texts: dict[tuple[str, bytes], list[int]] = {}
    for number, function in enumerate(functions):
        if found := _source(function):
            texts.setdefault((found.file, _packed("".join(found.lines))), []).append(number)
    main = next((f.__globals__ for f in functions if f.__globals__.get("__name__") == "__main__"), {})
    for found in filter(None, map(_source, _functions_in(main))):
        texts.setdefault((found.file, _packed("".join(found.lines))), [])
    return tuple(Text(*key, tuple(numbers)) for key, numbers in texts.items())


def _source(function: FunctionType) -> source.Source | None:
    """A launch reports one that is missing, if it is called at all."""
    code = function.__code__
    is_generated = code.co_filename.startswith("<") and code.co_qualname != function.__qualname__
    is_standard = code.co_filename.startswith(_STANDARD) and "-packages" not in code.co_filename
    if is_standard or (is_generated and function.__name__ in _GENERATED):
        return None
    with suppress(CompileError):
        return source.source_of(function, None)
    return None


def _functions_in(namespace: dict[str, object]) -> Iterator[FunctionType]:
    for value in list(namespace.values()):
        is_class = issubclass(type(value), type) and value.__module__ == "__main__"
        for attribute in list(vars(value).values()) if is_class else [value] * (type(value) is FunctionType):
            yield from (method for method in methods_in(attribute) if method.__module__ == "__main__")


@functools.lru_cache(maxsize=256)
def _packed(text: str) -> bytes:
    lines = text.split("\n")
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        kept = [""] * len(lines)
        for statement in ast.parse(text).body:
            if any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in ast.walk(statement)):
                first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
                kept[first - 1 : statement.end_lineno] = lines[first - 1 : statement.end_lineno]
        lines = kept
    return zlib.compress("\n".join(lines).rstrip().encode(errors="surrogatepass"))


@functools.lru_cache(maxsize=256)
def _lines(compressed: bytes) -> list[str]:
    return [f"{line}\n" for line in zlib.decompress(compressed).decode(errors="surrogatepass").split("\n")]


def deliver(texts: Sequence[Text], functions: Sequence[FunctionType]) -> None:
    """Let the compiler find the texts, and tracebacks too where the file is missing."""
    for file, compressed, numbers in texts:
        lines = _lines(compressed)
        source.offer(file, lines, [functions[number].__code__ for number in numbers if functions])
        if (
            file != "<string>"
            and not os.path.exists(file)
            and (file not in linecache.cache or file in _shown)
        ):
            linecache.cache[file] = 0, None, lines, file
            _shown.add(file)
