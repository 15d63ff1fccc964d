"""`pk.Program`."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from polykern.adapters.compilers import Source
from polykern.adapters.interface import Image
from polykern.adapters.slots import Slot
from polykern.errors import ArgumentTypeError, ArgumentValueError, NameNotFoundError
from polykern.runtime import creation, variants
from polykern.runtime.array import Array, over
from polykern.runtime.devices import Device
from polykern.runtime.layout import contiguous
from polykern.runtime.locks import SETUP
from polykern.runtime.pool import Block
from polykern.runtime.programs import builds, formats, signatures
from polykern.runtime.programs.kernels import ForeignDispatcher, ForeignKernel
from polykern.runtime.programs.mangling import declaration_of
from polykern.spec import MemoryKind

_BYTE = np.dtype(np.uint8)


class Program:
    """Kernels and variables in another language, loaded on one device. Nothing checks what they do."""

    def __init__(
        self, data: bytes, device: Device, log: str = "", symbols: Mapping[str, str] | None = None
    ) -> None:
        """Use `from_binary` or `from_source`."""
        self.device = device
        self.log = log
        """What the compiler said, such as warnings."""
        self._binary = binary = formats.recognised(data, device.info.target, device.info.binary_format)
        self._symbols = dict(symbols or {})
        opened = device.open()
        variants.unload_if_due()
        with SETUP:
            self._module = variants.Module(opened, Image(binary.format, binary.data, "the program"))
        self._slots = binary.kernels or {}
        if binary.kernels is None:
            self._slots = {
                symbol: None if told is None else tuple(s if isinstance(s, Slot) else Slot(s) for s in told)
                for symbol, told in opened.context.kernels(self._module.handle).items()
            }
        self._declarations = {symbol: declaration_of(symbol) for symbol in self._slots}
        self._variables: dict[str, Array[Any]] = {}
        self._ordered: tuple[Array[Any], ...] = ()  # the variables that each launch counts as writing
        self._dispatchers: weakref.WeakSet[ForeignDispatcher] = weakref.WeakSet()

    @classmethod
    def from_binary(
        cls, data: bytes | bytearray | memoryview | str | os.PathLike[str], device: Device | str
    ) -> Program:
        """Load a binary of any format that the device takes, given as bytes or as the path of a file."""
        if isinstance(data, str) and "\n" in data:  # PTX
            data = data.encode(errors="replace")
        elif isinstance(data, str | os.PathLike):
            with open(data, "rb") as file:
                data = file.read()
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ArgumentTypeError(f"a binary is bytes or a path, not {type(data).__name__}")
        return cls(bytes(data), creation.device_of(device))

    @classmethod
    def from_source(
        cls,
        text: str,
        device: Device | str,
        language: str | None = None,
        options: Iterable[str] = (),
        *,
        names: Iterable[str] = (),
    ) -> Program:
        """Build source, by default in the device's usual language, and load it; else `BuildError`.

        `options` go to the compiler. `names` lists instances of templates to build, such as "scale<float>".
        """
        home = creation.device_of(device)
        (text,) = _strings([text], "text must be a string")
        source = Source(
            text,
            _strings(options, "options must be a list of strings"),
            _strings(names, "names must be a list of strings"),
            home.info.target,
        )
        built = builds.build(home.open(), language, source)
        return cls(built.data, home, built.log, built.symbols)

    @property
    def binary(self) -> bytes:
        """For `from_binary`: what the driver built, if it gives that out, and else what it was given."""
        return self.device.open().context.binary(self._module.handle) or self._binary.data

    @property
    def kernel_names(self) -> list[str]:
        """The names that `kernel` takes. Those of overloads come with their parameters."""
        counts = Counter(declared.name for declared in self._declarations.values())
        asked = {symbol: name for name, symbol in self._symbols.items()}
        return sorted(
            asked.get(symbol) or (declared.name if counts[declared.name] == 1 else str(declared))
            for symbol, declared in self._declarations.items()
        )

    def kernel(
        self, name: str, signature: Sequence[Any] | None = None, *, cooperative: bool = False
    ) -> ForeignKernel:
        """A kernel, by its name or its symbol. The groups of a `cooperative` one all run at once.

        `signature` has a dtype, `pk.aligned(...)`, `pk.pointer(...)` or `pk.LocalMemory` for each argument.
        """
        symbol = self._kernel_symbol(*_strings([name], "a kernel's name must be a string"))
        declared = self._declarations[symbol]
        items = signatures.settled(
            declared.name, signature, self._slots[symbol], declared.parameters, self._binary.format
        )
        dispatcher = ForeignDispatcher(self, declared.name, symbol, items, bool(cooperative))
        with SETUP:
            self._dispatchers.add(dispatcher)
        return ForeignKernel(dispatcher)

    def _kernel_symbol(self, name: str) -> str:
        if (symbol := self._symbols.get(name, name)) in self._slots:
            return symbol
        wanted = _squeezed(name)
        found = [s for s, d in self._declarations.items() if wanted in (_squeezed(d.name), _squeezed(str(d)))]
        if len(found) > 1:
            overloads = "; ".join(sorted(str(self._declarations[symbol]) for symbol in found))
            raise NameNotFoundError(f"kernel {name!r} is overloaded: name one of {overloads}")
        if not found:
            hint = f" (build a template's instance with from_source(..., names=[{name!r}]))"
            raise NameNotFoundError(
                f"the program has no kernel {name!r}; it has {', '.join(self.kernel_names) or 'none'}"
                + (hint if "<" in name else "")
            )
        return found[0]

    def variable(self, name: str, dtype: DTypeLike, shape: int | tuple[int, ...] = -1) -> Array[Any]:
        """A global variable as an array over its memory, with one dimension unless a shape is given."""
        _strings([name], "a variable's name must be a string")
        element, symbol = creation.dtype_of(dtype), self._symbols.get(name, name)
        whole = self._variables[symbol] if symbol in self._variables else self._share(symbol)
        if whole.size % element.itemsize:
            raise ArgumentValueError(f"variable {name} has {whole.size} bytes, no whole number of {element}")
        return whole._moved(contiguous(element, (whole.size // element.itemsize,))).reshape(shape)

    def _share(self, symbol: str) -> Array[Any]:
        """A variable's bytes. Launches order them from now on, and earlier ones are waited for."""
        opened, known = self.device.open(), self._binary.variables
        told = known.get(symbol) if known else None
        found = opened.context.variable(self._module.handle, symbol) if told or known is None else None
        if not found:
            listed = "" if known is None else f"; it has {', '.join(sorted(known)) or 'none'}"
            raise NameNotFoundError(f"the program has no variable {symbol!r}{listed}")
        memory, nbytes = found[0], told.nbytes if told else found[1] or 0
        block = Block(opened, MemoryKind.DEVICE, memory, nbytes)
        whole = over(block, self._module, contiguous(_BYTE, (nbytes,)), 0, told.writable if told else True)
        with SETUP:
            is_new = self._variables.setdefault(symbol, whole) is whole
            if is_new and whole._writable:
                self._ordered += (whole,)
                for dispatcher in self._dispatchers:
                    dispatcher.forget()
        if self._module.numbers:
            for stream in opened.streams.all():
                stream.flush()
                stream.drain()
        return self._variables[symbol]

    def __reduce__(self) -> tuple[Any, ...]:
        """It is loaded anew, so its variables start again."""
        return Program, (self._binary.data, self.device, self.log, self._symbols)

    def __repr__(self) -> str:
        return f"<pk.Program on {self.device}: {', '.join(self.kernel_names)}>"


def _squeezed(name: str) -> str:
    return "".join(name.split())


def _strings(values: Any, complaint: str) -> tuple[str, ...]:
    """Strings that C can take."""
    strings = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (None,)
    if not all(isinstance(string, str) for string in strings):
        raise ArgumentTypeError(complaint)
    if any("\0" in str(string) for string in strings):
        raise ArgumentValueError(f"{complaint} with no NUL character")
    return tuple(map(str, strings))
