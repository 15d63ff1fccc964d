"""`pk.load_bundle`. A bundled kernel is a kernel whose traces and variants come from a file."""

from __future__ import annotations

import hashlib
import json
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.compiler import ir, permission
from polykern.compiler.ir import serial_reader
from polykern.compiler.ir.nodes import written_arrays
from polykern.compiler.plan import Plan, Target, Variant
from polykern.compiler.signature import ArgumentType, Options, Signature
from polykern.compiler.trace import Trace
from polykern.errors import ArgumentTypeError, CompileError, NameNotFoundError
from polykern.runtime.bundles import container, demands, targets
from polykern.runtime.bundles.values import NoIdentityError, describe, load_value, store_type
from polykern.runtime.dispatcher import Dispatcher
from polykern.runtime.kernel import Kernel
from polykern.runtime.parameters import Parameter, rule_of
from polykern.runtime.variants import Family, family_of
from polykern.spec import IMAGE_ABI, MAX_RANK

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

    from polykern.compiler.guards import Condition


class _UnknownKernelError(NameNotFoundError, AttributeError):
    """A bundle has no kernel of some name."""


class _File(NamedTuple):
    data: bytes
    name: str
    sections: Sequence[bytes]


class _Stored(NamedTuple):
    """One signature of a kernel."""

    rank: int
    arguments: list[Any]
    local_size: tuple[int, ...] | None
    ir: bytes
    images: dict[Target, Any]  # empty if they are of another ABI
    text: str


def load_bundle(path: str | os.PathLike[str] | Traversable) -> Bundle:
    """Open a file that `polykern build` wrote. It holds machine code: trust it as you would a library."""
    if not isinstance(path, str | os.PathLike) and not hasattr(path, "read_bytes"):
        raise ArgumentTypeError(f"load_bundle takes a path, not {type(path).__name__}")
    with open(path, "rb") if isinstance(path, str | os.PathLike) else path.open("rb") as file:
        data = file.read(len(container.MAGIC))
        return Bundle(data + file.read() if data == container.MAGIC else data, str(path))


class Bundle:
    """Kernels that were compiled ahead of time. They are its attributes and items; it iterates names."""

    def __init__(self, data: bytes, name: str) -> None:
        self.__file = file = _File(data, name, container.unpack(data, name))
        with container.reading(name):
            index = json.loads(file.sections[0])
            self.__writer, self.__has_images = str(index["writer"]), index["abi"] == IMAGE_ABI
            self.__kernels = {
                attribute: BundledKernel(_BundledDispatcher(file, attribute, stored, self.__has_images))
                for attribute, stored in index["kernels"].items()
            }
        vars(self).update({n: k for n, k in self.__kernels.items() if not n.startswith(("__", "_Bundle__"))})

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.__kernels:
            raise _UnknownKernelError(f"{self.__file.name} has no kernel {name!r}: it has {', '.join(self)}")
        return self.__kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith(("__", "_Bundle__")):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__kernels)

    def __len__(self) -> int:
        return len(self.__kernels)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self.__file[:2]

    def __repr__(self) -> str:
        return f"<pk.Bundle {self.__file.name}: {', '.join(self)}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        """All that it holds."""
        lines = [f"{self.__file.name}: {len(self.__file.data):,} bytes, built by polykern {self.__writer}"]
        if not self.__has_images:
            lines.append("Its images are for another release, so its IR is compiled instead.")
        for name, kernel in self.__kernels.items():
            lines.append(name)
            for stored in kernel._dispatcher.signatures:
                lines += (
                    f"  {stored.text}",
                    f"    {', '.join([*map(targets.label, stored.images), 'portable IR'])}",
                )
        return "\n".join(lines)


@lru_cache(maxsize=8)
def _unpickled(data: bytes, name: str) -> Bundle:
    """A pickle holds the whole file, which the other process may lack. Each of its tasks finds it loaded."""
    return Bundle(data, name)


def _unpickled_kernel(data: bytes, name: str, attribute: str) -> Kernel:
    return _unpickled(data, name)[attribute]


class BundledKernel(Kernel):
    """A kernel that has no source."""

    _dispatcher: _BundledDispatcher

    def __init__(self, dispatcher: _BundledDispatcher) -> None:
        self.__name__ = self.__qualname__ = dispatcher.function.__name__
        self._dispatcher = dispatcher
        self._examples = []
        self.launch = dispatcher.builtin()

    def __repr__(self) -> str:
        return f"<pk.Kernel {self.__name__} of {self._dispatcher.file.name}>"


def _no_source() -> None:
    """Its code stands in for a bundled kernel's, and never runs."""


class _BundledDispatcher(Dispatcher):
    def __init__(self, file: _File, attribute: str, stored: Any, has_images: bool) -> None:
        defaults = tuple(map(load_value, stored["defaults"]))
        super().__init__(types.FunctionType(_no_source.__code__, {}, stored["name"], defaults), Options())
        self.file = file
        self.attribute = attribute
        self._parameters = tuple(
            Parameter(str(name), rule_of(demands.load(data), {})) for name, data in stored["parameters"]
        )
        self.signatures = [self._stored(data, has_images) for data in stored["signatures"]]

    def reduced(self, kernel: Kernel | None) -> tuple[Any, ...]:
        return self.contents()

    def contents(self) -> tuple[Any, ...]:
        return _unpickled_kernel, (self.file.data, self.file.name, self.attribute)

    def _stored(self, data: Any, has_images: bool) -> _Stored:
        rank, arguments, local_size = data["rank"], data["arguments"], data["local_size"]
        if rank not in range(1, MAX_RANK + 1):
            raise ValueError(f"a launch cannot have {rank} dimensions")
        local_size = None if local_size is None else tuple(local_size)
        images = {
            Target._make((*map(str, i["target"]), False)): i["variants"] for i in data["images"] if has_images
        }
        text = self._text(rank, list(map(describe, arguments)), local_size)
        return _Stored(rank, arguments, local_size, self.file.sections[data["ir"]], images, text)

    def _text(self, rank: int, types: Sequence[str], local_size: tuple[int, ...] | None) -> str:
        arguments = [f"{p.name}: {type}" for p, type in zip(self.parameters(), types, strict=True)]
        return ", ".join([f"{rank}-d launch", *arguments, *[f"local_size={local_size}"] * bool(local_size)])

    def _taking(self, arguments: Sequence[ArgumentType]) -> list[_Stored]:
        types = list(map(_identity, arguments))
        return [stored for stored in self.signatures if stored.arguments == types]

    def _find(self, signature: Signature) -> _Stored:
        for stored in self._taking(signature.arguments):
            if stored.rank == signature.rank and stored.local_size in (None, signature.local_size):
                return stored
        types = [
            describe(t) if t else "something that no bundle takes"
            for t in map(_identity, signature.arguments)
        ]
        raise ArgumentTypeError(
            f"kernel {self.function.__name__} of {self.file.name} was not built for\n"
            f"  {self._text(signature.rank, types, signature.local_size)}\nIt was built for"
            + "".join(f"\n  {stored.text}" for stored in self.signatures)
        )

    def _ranks(self, arguments: tuple[ArgumentType, ...]) -> Sequence[int]:
        return [min((stored.rank for stored in self._taking(arguments)), default=1)]

    def _read(self, signature: Signature) -> Trace:
        stored = self._find(signature)
        signature = signature._replace(local_size=stored.local_size and signature.local_size)
        with container.reading(self.file.name):
            kernel = serial_reader.read(json.loads(stored.ir), signature)
        head = container.encoded(["bundle", stored.rank, stored.arguments, stored.local_size])
        return Trace(
            kernel=kernel,
            signature=signature,
            options=kernel.options,
            digest=hashlib.sha256(head + stored.ir).hexdigest(),
            watches=(),
            written=written_arrays(kernel.body),
            uses_groups=bool(stored.local_size),
            parameters=tuple(parameter.name for parameter in self.parameters()),
            locations={},
            function=self.function,
            breakpoint=None,
        )

    def _family(self, trace: Trace, target: Target) -> Family:
        """The stored variants if any run on the target, else those that are compiled from the IR."""
        name = f"kernel {self.function.__name__} of {self.file.name}"
        if target.is_source:
            raise CompileError(f"{name} cannot run on this device, which needs its source")
        images = self._find(trace.signature).images
        with container.reading(self.file.name):
            if best := targets.best(images, target):
                variants = [_variant(self.file.sections, trace.kernel, *each) for each in images[best]]
                return Family(trace.digest, target, variants)
        family = family_of(trace, target)
        if not family.variants and (cause := permission.forbidden_by()):
            raise CompileError(
                f"{name} has no image for {targets.label(target)}, and {cause} forbids compiling its IR. "
                f"Its images for this release: {', '.join(map(targets.label, images)) or 'none'}"
            )
        return family


def _identity(argument: ArgumentType) -> Any:
    try:
        return store_type(argument)
    except NoIdentityError:
        return None


def _variant(sections: Sequence[bytes], kernel: ir.Kernel, plan_section: int, image_section: int) -> Variant:
    fields: Mapping[str, Any] = json.loads(sections[plan_section])
    plan = Plan.from_json(Plan(**fields))
    if (plan.rank, plan.words) != (kernel.rank, kernel.words) or not _is_sound(plan.guard, plan.words):
        raise ValueError("a plan does not suit its kernel")
    return Variant(sections[image_section], plan)


def _is_sound(guard: Condition, words: int) -> bool:
    """Whether it holds only integers, and reads only the launch's words."""
    factors = [word for _, each in guard.terms for word in each]
    return (
        guard.kind in (("sum",) if guard.terms else ("all", "any"))
        and all(type(n) is int for n in (guard.modulus, *factors, *(c for c, _ in guard.terms)))
        and all(0 <= word < words for word in factors)
        and all(_is_sound(part, words) for part in guard.parts)
    )
