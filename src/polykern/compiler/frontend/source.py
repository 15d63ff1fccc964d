"""Finds the syntax tree of a function as it was imported, whatever has happened to its file since."""

from __future__ import annotations
import __future__

import ast
import bisect
import dis
import functools
import inspect
import io
import linecache
import re
import sys
import tokenize
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple, TypeAlias

from polykern.errors import CompileError, Location

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda

_MOST_VERSIONS = 8
_MOST_TRACED_BACK = 1024
_ERASED = "<dynamic-code>"
_FIXED_PACKAGES = ("polykern", "numpy", "math", "builtins", "ml_dtypes")


class Source(NamedTuple):
    """A function's tree, numbered as in its file, and that file's lines."""

    node: FunctionNode
    file: str
    lines: Sequence[str]

    def locate(self, node: ast.AST, function: str, caller: Location | None) -> Location:
        assert isinstance(node, ast.expr | ast.stmt | ast.arg | ast.keyword)
        text = self.lines[node.lineno - 1].rstrip()
        encoded = text.encode()  # the tree counts columns in bytes
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        start, stop = (len(encoded[:column].decode()) for column in (node.col_offset, end))
        return Location(self.file, node.lineno, function, text, start, stop, caller)


class _Entry:
    __slots__ = ("lines", "source")

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.source: Source | None = None


_entries: dict[int, _Entry] = {}  # by the id of a code object: equal ones may come from different files


def is_fixed(module_name: object) -> bool:
    """Whether a module is one that kernels build on, and that nobody rebinds or edits."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _FIXED_PACKAGES


def is_kernel(object: object) -> bool:
    """Whether it is a `pk.Kernel`, a class that the compiler cannot import."""
    return (type(object).__module__, type(object).__name__) == ("polykern.runtime.kernel", "Kernel")


def remember_source(function: object) -> None:
    """Keep the text of a function's file, and of the files of the helpers that it can already reach."""
    pending = [function]
    while pending:
        found = pending.pop()
        if type(found) is functools.partial:
            pending.append(found.func)
        elif (
            isinstance(found, FunctionType)
            and id(found.__code__) not in _entries
            and not is_fixed(found.__module__)
        ):
            _entry(found.__code__, found.__globals__)
            pending += _reachable(found)


def _reachable(function: FunctionType) -> Iterator[object]:
    names = function.__code__.co_names
    for name in names:
        value = function.__globals__.get(name)
        yield value
        if isinstance(value, ModuleType) and not is_fixed(value.__name__):
            yield from map(vars(value).get, names)


def _entry(code: CodeType, namespace: dict[str, object]) -> _Entry:
    if id(code) not in _entries:
        linecache.checkcache(code.co_filename)
        lines = linecache.getlines(code.co_filename, namespace)
        # A function that is defined further down, or made later by another, is not reachable yet.
        offer(code.co_filename, lines or _command_lines() * (code.co_filename == "<string>"))
        _entries[id(code)] = _Entry(lines)
        weakref.finalize(code, _entries.pop, id(code)).atexit = False
    return _entries[id(code)]


_files: dict[str, deque[list[str]]] = {}  # the texts that each file has had, the latest first


def offer(file: str, lines: list[str], codes: Sequence[CodeType] = ()) -> None:
    """Note one more text that a file has had. It is the first to be tried for these functions."""
    versions = _files.setdefault(file, deque(maxlen=_MOST_VERSIONS))
    if lines not in versions:
        versions.appendleft(lines)
    for code in codes:
        _entry(code, {}).lines = lines


def _command_lines() -> list[str]:
    """The program of `python -c`, which is the last argument that the interpreter took for itself."""
    if sys.argv[:1] != ["-c"] or len(sys.orig_argv) <= len(sys.argv):
        return []
    return io.StringIO(sys.orig_argv[-len(sys.argv)].removeprefix("-c"), newline=None).readlines()


def source_of(function: FunctionType, caller: Location | None) -> Source:
    code = function.__code__
    entry = _entry(code, function.__globals__)
    if entry.source is None and code.co_filename == _ERASED:
        entry.source = _in_any_file(function)
    if entry.source is None:
        for lines in entry.lines, *_files[code.co_filename]:
            if node := _find(code, lines, trusted=is_fixed(function.__module__)):
                entry.source = Source(node, code.co_filename, lines)
                break
        else:
            entry.source = _in_notebook(code, entry.lines) if "IPython" in sys.modules else None
    if entry.source is None:
        raise CompileError(_why_missing(function, entry.lines), caller)
    return entry.source


def _in_notebook(code: CodeType, own: list[str]) -> Source | None:
    """`%%time` and its like compile text that has no file, and `%autoreload` numbers a function from 1."""
    from polykern import notebook

    definition = re.compile(rf"\s*def\s+{re.escape(code.co_name)}\b")
    for lines in [own] if own else notebook.magic_texts():
        for first in code.co_firstlineno, *(n for n, line in enumerate(lines, 1) if definition.match(line)):
            if node := _find(code.replace(co_firstlineno=first), lines, trusted=False):
                return Source(node, code.co_filename, lines)
    return None


_traced_back: dict[CodeType, Source] = {}


def _in_any_file(function: FunctionType) -> Source | None:
    """A function that cloudpickle has sent knows its line, and no longer its file."""
    code, script = function.__code__, function.__globals__.get("__file__", "")
    if code in _traced_back:  # Each task brings another copy.
        return _traced_back[code]
    if len(_traced_back) >= _MOST_TRACED_BACK:
        _traced_back.clear()
    texts = [(file, lines) for file, versions in list(_files.items()) for lines in list(versions)]
    texts += ((file, linecache.getlines(file)) for file in (script, *linecache.cache.copy()))
    for file, lines in texts:
        head = "".join(lines[code.co_firstlineno - 1 :][: 1 if code.co_name == "<lambda>" else 32])
        if code.co_name.strip("<>") in head and (node := _find(code, lines, trusted=False)):
            return _traced_back.setdefault(code, Source(node, file, lines))
    return None


def _why_missing(function: FunctionType, lines: list[str]) -> str:
    name, file = function.__name__, function.__code__.co_filename
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return f"{name}() is async, which is not supported in kernels: make it a plain function"
    if file == _ERASED:
        return (
            f"{name}() was pickled without its source: put it under @pk.kernel in the process that defines "
            "it, and send that kernel, which other kernels can call too"
        )
    if lines:
        return (
            f"the source of {name}() in {file} is not the code that Python is running: "
            "if the file was edited, reload its module or restart Python"
        )
    return (
        f"the source of {name}() is not available ({file}): define it in a file or a notebook cell, "
        "not through exec() or standard input"
    )


def _find(code: CodeType, lines: list[str], *, trusted: bool) -> FunctionNode | None:
    """The node in these lines that compiles to this code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            candidates = _lambdas(code, lines) if code.co_name == "<lambda>" else _definitions(code, lines)
            candidates = [_mangled(node, code) for node in candidates]
            return next((node for node in candidates if trusted or _compiles_to(node, code)), None)
    except (SyntaxError, tokenize.TokenError):
        return None


def _mangled(function: FunctionNode, code: CodeType) -> FunctionNode:
    """Within a class, Python prefixes names such as `__size` with that of the class."""
    classes = re.findall(r"(\w+)\.(?!<locals>)", code.co_qualname)
    if prefix := classes[-1].lstrip("_") if classes else "":
        for node in ast.walk(function):
            field = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}.get(type(node))
            if field and (name := getattr(node, field)).startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{prefix}{name}")
    return function


def _lambdas(code: CodeType, lines: list[str]) -> list[FunctionNode]:
    nodes = ast.walk(ast.parse("".join(lines)))
    return [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]


def _definitions(code: CodeType, lines: list[str]) -> list[FunctionNode]:
    """Parses the function's own lines alone, since its file may be long."""
    first = code.co_firstlineno - 1
    text = "".join(inspect.getblock(lines[first:]))
    indented = text.startswith((" ", "\t"))
    found = ast.parse("\n" * (first - indented) + "if 1:\n" * indented + text).body
    if found and isinstance(found[0], ast.If):
        found = found[0].body
    return [node for node in found[:1] if isinstance(node, ast.FunctionDef) and node.name == code.co_name]


def _compiles_to(node: FunctionNode, code: CodeType) -> bool:
    if "@pytest_ar" in code.co_names:  # pytest has rewritten its asserts
        return True
    wrapper = ast.parse(f"def wrapper({', '.join(code.co_freevars)}): pass")
    outer = wrapper.body[0]
    assert isinstance(outer, ast.FunctionDef)
    outer.body = [ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node]
    if isinstance(node, ast.FunctionDef) and node.name not in code.co_freevars:
        outer.body.insert(0, ast.copy_location(ast.Global([node.name]), node))
    compiled = compile(
        wrapper, "", "exec", code.co_flags & __future__.annotations.compiler_flag, dont_inherit=True
    )
    named = [inner for inner in _nested(compiled) if inner.co_name == code.co_name]
    outermost = min(reversed(named), key=lambda inner: inner.co_qualname.count("."))  # Defaults come first.
    return _fingerprint(outermost) == _fingerprint(code)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _fingerprint(code: CodeType) -> list[object]:
    """A function's bytecode, less how it makes calls: that depends on the imports of the rest of its file."""
    steps = [
        step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")
    ]
    offsets = [step.offset for step in steps]
    described: list[object] = [code.co_varnames]
    for step in steps:
        operand = step.argval
        if isinstance(operand, CodeType):
            operand = _fingerprint(operand)
        elif step.opcode in dis.hasjrel:
            operand = bisect.bisect_left(offsets, operand)
        elif isinstance(operand, frozenset):
            operand = sorted(map(repr, operand))
        described.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(operand)))
    return described
