"""Holds a binding table to a vendor's headers. The system's C++ compiler reads them, so nothing is parsed.

Types are compared as the ABI sees them: by size, and by whether they are floats or structures. An address
that a table leaves untyped matches any pointer or 64-bit integer; a typed one must point at the same.
"""

import ctypes
import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import toolkit

DESCRIBER = r"""
#include <cstddef>
#include <cstdio>
#include <string>
#include <type_traits>
#define TEXT_(...) #__VA_ARGS__
#define TEXT(...) TEXT_(__VA_ARGS__)
template <class T, class = void> constexpr bool is_complete = false;
template <class T> constexpr bool is_complete<T, std::void_t<decltype(sizeof(T))>> = true;
template <class T> std::string shape();
template <class R, class... A> std::string prototype(R (*)(A...)) {
    return "(" + (shape<R>() + ... + ("," + shape<A>())) + ")";
}
template <class T> std::string shape() {
    if constexpr (std::is_void_v<T>) return "void";
    else if constexpr (std::is_function_v<T>) return prototype((T*)nullptr);
    else if constexpr (std::is_pointer_v<T>) return "*" + shape<std::remove_pointer_t<T>>();
    else if constexpr (!is_complete<T>) return "void";
    else if constexpr (std::is_floating_point_v<T>) return "float" + std::to_string(8 * sizeof(T));
    else if constexpr (std::is_scalar_v<T>) return "int" + std::to_string(8 * sizeof(T));
    else return "bytes" + std::to_string(sizeof(T));
}
template <class R, class... A> void show(R (*)(A...)) {
    std::printf("[%s]\n", (('"' + shape<R>() + '"') + ... + (",\"" + shape<A>() + '"')).c_str());
}
"""
SCALARS = {
    "void": None,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    **{f"int{bits}": getattr(ctypes, f"c_uint{bits}") for bits in (8, 16, 32, 64)},
}


def _types(prototype):
    """The result's type and then the parameters', from a CFUNCTYPE or from a sequence of them."""
    return (prototype._restype_, *prototype._argtypes_) if hasattr(prototype, "_argtypes_") else prototype


def _shape(kind):
    """A ctypes type, spelled as the describer spells a C type."""
    if kind is None:
        return "void"
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "*void" if kind is ctypes.c_void_p else "*int8"
    if issubclass(kind, ctypes._Pointer):
        return "*" + _shape(kind._type_)
    if issubclass(kind, ctypes._CFuncPtr):
        return f"*({','.join(map(_shape, _types(kind)))})"
    if not issubclass(kind, ctypes._SimpleCData):
        return f"bytes{ctypes.sizeof(kind)}"
    return f"{'float' if kind._type_ in 'fd' else 'int'}{8 * ctypes.sizeof(kind)}"


def _agree(ours, theirs):
    if ours in ("*void", "int64"):
        return theirs.startswith("*") or theirs == "int64"
    if ours.startswith("*(") and theirs.startswith("*("):
        return _all_agree(ours[2:-1].split(","), theirs[2:-1].split(","))
    if ours.startswith("*") and theirs.startswith("*"):
        return theirs == "*void" or _agree(ours[1:], theirs[1:])
    return ours == theirs


def _all_agree(ours, theirs):
    return len(ours) == len(theirs) and all(map(_agree, ours, theirs))


class Headers(NamedTuple):
    """Some headers. `prelude` is the C text that includes them, with any macros that they want first."""

    prelude: str
    folders: tuple[Path, ...] = ()

    def differences(self, functions=(), constants=(), structures=(), declared_as=()):
        """Each way in which a table departs from the headers. A name that they lack fails the test.

        `functions` maps a symbol to a CFUNCTYPE, or to its result's type followed by its parameters'.
        `constants` maps a C expression to its value, and `structures` a C type to a ctypes structure whose
        fields have the header's names. `declared_as` is as in `prototypes`.
        """
        functions, constants, found = dict(functions), dict(constants), []
        for symbol, theirs in self._shapes(functions, declared_as).items():
            if not _all_agree(ours := list(map(_shape, _types(functions[symbol]))), theirs):
                found.append(f"{symbol} is {theirs}, not {ours}")
        for name, value in self.numbers(constants).items():
            if (value - int(constants[name])) % 2**64:
                found.append(f"{name} is {value}, not {int(constants[name])}")
        return found + self._layout_differences(dict(structures))

    def numbers(self, expressions):
        """The value of each C expression."""
        values = self._ask(f'std::printf("%lld\\n", (long long)({each}));' for each in expressions)
        return dict(zip(expressions, values, strict=True))

    def prototypes(self, symbols, declared_as=()):
        """The headers' own CFUNCTYPE of each symbol, for a stand-in. Integers and addresses are unsigned.

        A symbol that a macro renames is refused, unless `declared_as` maps it to the C type of its address.
        """
        return {
            symbol: ctypes.CFUNCTYPE(*(SCALARS["int64" if s.startswith("*") else s] for s in shapes))
            for symbol, shapes in self._shapes(symbols, declared_as).items()
        }

    def _shapes(self, symbols, declared_as):
        types = dict(declared_as)
        shapes = self._ask(
            f"show(({types[symbol]})nullptr);"
            if symbol in types
            else f'static_assert(sizeof TEXT({symbol}) == sizeof "{symbol}", "a macro renames {symbol}");'
            f"show((decltype(&{symbol}))nullptr);"
            for symbol in symbols
        )
        return dict(zip(symbols, shapes, strict=True))

    def _layout_differences(self, structures):
        ours, questions = {}, []
        for name, structure in structures.items():
            ours[name] = ctypes.alignment(structure), _shape(structure)
            questions.append((f"alignof({name})", name))
            for field, kind, *_ in structure._fields_:
                ours[f"{name}.{field}"] = getattr(structure, field).offset, _shape(kind)
                questions.append((f"offsetof({name}, {field})", f"decltype((({name}*)0)->{field})"))
        answers = self._ask(
            f'std::printf("[%zu,\\"%s\\"]\\n", {number}, shape<{kind}>().c_str());'
            for number, kind in questions
        )
        return [
            f"{name} has the offset or alignment and the type {tuple(theirs)}, not {own}"
            for (name, own), theirs in zip(ours.items(), answers, strict=True)
            if own[0] != theirs[0] or not _agree(own[1], theirs[1])
        ]

    def _ask(self, statements):
        """Run C++ statements, each of which prints a line of JSON."""
        body = "\n".join(statements)
        return body and _run(f"{self.prelude}\n{DESCRIBER}\nint main() {{\n{body}\n}}", self.folders)


@functools.cache
def _run(source, folders):
    compiler = shutil.which("c++") or toolkit.missing("no C++ compiler is installed")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "describe")
        command = [compiler, "-std=c++17", "-w", *(f"-I{f}" for f in folders), "-o", program, "-xc++", "-"]
        built = subprocess.run(command, input=source, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        return list(map(json.loads, subprocess.check_output(program, text=True).splitlines()))
