"""Pickles the user's functions, classes and modules by value, and the same bytes in every process.

cloudpickle alone would name whatever can be imported here, give each class a random id, and overwrite a
class's methods when its pickle came back.
"""

from __future__ import annotations

import dis
import enum
import functools
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from polykern.compiler.frontend.source import is_fixed

_PLAIN_MARSHAL = 2  # the last version that does not depend on which constants are shared
_FUNCTION_FIELDS = "__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__doc__"
_MADE_BY_PYTHON = {"__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl", "__module__"}
_LAZY_ANNOTATIONS = {"__annotate_func__", "__annotations_cache__", "__classdictcell__"}


def find(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def named(module: str | None, name: str) -> Any:
    """What an imported module has under a qualified name, if anything."""
    with suppress(KeyError, AttributeError):
        return functools.reduce(getattr, name.split("."), sys.modules[module or ""])
    return None


def is_installed(module: str | None) -> bool:
    """Whether a module came with Python or a package, so that other processes can be expected to have it."""
    package = (module or "").partition(".")[0]
    if package in ("__main__", "__mp_main__") or module not in sys.modules:
        return False
    namespace = vars(sys.modules[module])
    if is_fixed(module) or not (
        place := namespace.get("__file__") or next(iter(namespace.get("__path__", ())), "")
    ):
        return is_fixed(module) or namespace.get("__spec__") is not None
    path = PurePath(place)
    return (
        path.suffix not in (".py", ".pyc", "")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or (package in sys.stdlib_module_names and path.is_relative_to(PurePath(enum.__file__).parent))
    )


class Writer(cloudpickle.Pickler):  # type: ignore[misc]
    """`functions` and `classes` are those that went by value, as all do in the `own` package."""

    def __init__(self, file: io.BytesIO, own: str, attributes: frozenset[str]) -> None:
        super().__init__(file, protocol=5)
        self.functions: list[FunctionType] = []
        self.classes: list[type] = []
        self.has_modules = False
        self._own = None if is_fixed(own) else own.partition(".")[0]
        self._attributes = attributes

    def persistent_id(self, value: object) -> bytes | None:
        """Pickle's memo would tell equal strings apart by their identity."""
        return value.encode(errors="surrogatepass") if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and self._goes_by_value(value):
            return self._function(value)
        if isinstance(value, type) and value.__module__ != "builtins" and self._goes_by_value(value):
            return self._class(value)
        if isinstance(value, ModuleType) and self._is_users(value.__name__):
            self.has_modules = True
            used = {name: vars(value)[name] for name in sorted(self._attributes & vars(value).keys())}
            return ModuleType, (value.__name__,), used, None, None, _set_attributes
        if isinstance(value, TypeVar) and self._is_users(value.__module__):
            return TypeVar, (value.__name__,)
        if type(value) in (np.ndarray, np.recarray) and not value.flags.writeable:
            return _read_only, (value.copy(),)
        if not isinstance(value, type) and hasattr(type(value), "_polykern_contents"):
            return value._polykern_contents()
        return super().reducer_override(value)

    def _is_users(self, module: str | None) -> bool:
        return not is_installed(module) or (module or "").partition(".")[0] == self._own

    def _goes_by_value(self, value: FunctionType | type) -> bool:
        return self._is_users(value.__module__) or named(value.__module__, value.__qualname__) is not value

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        self.functions.append(function)
        code, namespace = function.__code__, function.__globals__
        used = {name: namespace[name] for name in sorted(names_in(code)[0]) if name in namespace}
        used |= {"__name__": _module(namespace.get("__name__")), "__package__": namespace.get("__package__")}
        cells = {}
        for number, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # It is empty.
                cells[number] = cell.cell_contents
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        fields["__module__"] = _module(function.__module__)
        state = used, cells, fields | dict(sorted(vars(function).items()))
        marshalled = marshal.dumps(_in_file(code, ""), _PLAIN_MARSHAL)
        return _new_function, (marshalled,), state, None, None, _fill_function

    def _class(self, cls: type) -> tuple[Any, ...]:
        self.classes.append(cls)
        body = {"__module__": _module(cls.__module__), "__qualname__": cls.__qualname__}
        own = {
            name: value
            for name, value in sorted(vars(cls).items())
            if name not in _MADE_BY_PYTHON | _LAZY_ANNOTATIONS
            and type(value) is not types.MemberDescriptorType
        }
        if "__orig_bases__" in own:  # `Generic` reads it as the class is made.
            body["__orig_bases__"] = own.pop("__orig_bases__")
        if issubclass(cls, tuple):  # A generic NamedTuple's does not pickle, and a tuple's will do.
            own.pop("__class_getitem__", None)
        if issubclass(cls, enum.Enum):
            body |= {name: member.value for name, member in cls.__members__.items()}
            own = {name: value for name, value in own.items() if any(methods_in(value))}
        elif "__slots__" in vars(cls):
            body["__slots__"] = vars(cls)["__slots__"]
        return _new_class, (cls.__name__, cls.__bases__, type(cls), body), own, None, None, _set_attributes


def methods_in(attribute: object) -> Iterator[FunctionType]:
    """The function behind an attribute of a class, unless a library put it there."""
    function = attribute.fget if isinstance(attribute, property) else attribute
    function = function.__func__ if isinstance(function, classmethod | staticmethod) else function
    if isinstance(function, FunctionType) and not is_installed(function.__globals__.get("__name__")):
        yield function


def _in_file(code: CodeType, file: str) -> CodeType:
    """A cell's file has another name in each session, so names travel apart from the code."""
    constants = (_in_file(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(constants))


def _module(name: Any) -> Any:
    """multiprocessing runs the main script under another name."""
    return "__main__" if name == "__mp_main__" else name


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that some code reads."""
    steps = list(dis.get_instructions(code))
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    outside = frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    attributes = frozenset(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return outside.union(*(each[0] for each in inner)), attributes.union(*(each[1] for each in inner))


def write(value: object, own: str = "") -> tuple[bytes, Writer]:
    """A module takes along only the attributes that the code names, so it may take several tries."""
    attributes: frozenset[str] = frozenset()
    while True:
        writer = Writer(file := io.BytesIO(), own, attributes)
        writer.dump(value)
        read = {name for function in writer.functions for name in names_in(function.__code__)[1]}
        wanted = {name for name in read if not name.startswith("__")}
        if not writer.has_modules or wanted <= attributes:
            writer.dump((writer.functions, writer.classes))
            return file.getvalue(), writer
        attributes |= wanted


class _Reader(pickle.Unpickler):
    def persistent_load(self, text: bytes) -> str:
        return sys.intern(text.decode(errors="surrogatepass"))


def read(data: bytes, files: Sequence[str]) -> tuple[Any, list[FunctionType], list[type]]:
    """The value, and the functions and classes that were made for it. Each function has one of `files`."""
    reader = _Reader(io.BytesIO(data))
    value, (functions, classes) = reader.load(), reader.load()
    for function, file in zip(functions, files, strict=True):
        function.__code__ = _in_file(function.__code__, file)
    return value, functions, classes


def _new_function(marshalled: bytes) -> FunctionType:
    code = marshal.loads(marshalled)
    return FunctionType(code, {}, closure=tuple(types.CellType() for _ in code.co_freevars))


def _fill_function(
    function: FunctionType, state: tuple[dict[str, Any], dict[int, Any], dict[str, Any]]
) -> None:
    used, cells, fields = state
    function.__globals__.update(used)
    for number, value in cells.items():
        (function.__closure__ or ())[number].cell_contents = value
    _set_attributes(function, fields)


def _new_class(name: str, bases: tuple[type, ...], metaclass: type, body: dict[str, Any]) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        for key, value in body.items():  # An Enum's namespace must see each.
            namespace[key] = value

    return types.new_class(name, bases, {"metaclass": metaclass}, fill)


def _set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Only an array that nothing can write is compiled in."""
    frozen: np.ndarray[Any, Any] = np.ndarray.__new__(type(array), array.shape, array.dtype)
    frozen[...] = array
    frozen.flags.writeable = False
    return frozen
