"""The image of the python target, and what it asks of the adapter that runs it.

Numbers cross this boundary as NumPy scalars. An access's offset counts numbers of its own type.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from polykern.compiler.plan import Site
    from polykern.compiler.signature import ArrayWords
    from polykern.errors import Error, Location


class Memory(Protocol):
    """The elements of one argument, table, local array or private array."""

    address: int  # of element 0
    layout: tuple[tuple[int, ...], tuple[int, ...]] | None  # the whole array's shape and strides

    def load(self, item: Any, offset: int, dtype: np.dtype[Any], location: Location) -> Any: ...

    def store(self, item: Any, offset: int, value: Any, location: Location) -> None: ...

    def atomic(
        self, item: Any, op: str, offset: int, dtype: np.dtype[Any], location: Location, *operands: Any
    ) -> Any:
        """`op` is an atomic's name without its prefix. Gives what the element held."""

    def view(self, array: Array) -> NDArray[Any]:
        """An array's elements, for a debugger."""


class WorkItem(Protocol):
    """The work-item in `language.intrinsics.RUNNING`. `instance` and `kept` are for the script's own use."""

    instance: Any
    kept: Any
    global_id: tuple[int, ...]
    local_id: tuple[int, ...]
    group_id: tuple[int, ...]
    words: list[int]

    def argument(self, name: str, words: ArrayWords) -> Memory: ...

    def table(self, name: str, content: bytes) -> Memory: ...

    def allocate(self, name: str, nbytes: int, space: str) -> Memory: ...

    def holding(self, tile: NDArray[Any]) -> Memory: ...

    def fence(self) -> None: ...

    def cooperate(self, op: str, how: str | None, *operands: Any) -> Any:
        """A barrier or a group operation, named as in the IR."""

    def fault(self, site: Site, *values: int) -> Error: ...


class Array:
    """What a kernel's variable holds for an array or a record. At a debugger's prompt it acts as NumPy's."""

    __slots__ = ("dtype", "memory", "offset", "shape", "strides")

    def __init__(
        self,
        memory: Memory,
        dtype: np.dtype[Any],
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        self.memory = memory
        self.dtype = dtype
        self.offset = offset  # in bytes, as the strides are
        self.shape = shape
        self.strides = strides
        memory.layout = memory.layout or (shape, strides)  # The first array is all of it.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy, which stays valid when the launch's memory is gone."""
        return np.array(self.memory.view(self), dtype)

    def __getitem__(self, key: Any) -> Any:
        return self.memory.view(self)[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.memory.view(self)[key] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name][()] if name in (self.dtype.names or ()) else getattr(self.__array__(), name)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.dtype.names or ())

    def __repr__(self) -> str:
        return repr(self.memory.view(self))


class Script(NamedTuple):
    """A kernel as instrumented Python. It holds objects of this process, so it is never stored."""

    function: Callable[..., object]
    arguments: Callable[[WorkItem], tuple[object, ...]]  # from the launch's words
    instance: object  # what each work-item's `instance` starts as
    written: frozenset[int]  # the arguments that it may write, each as the index of its first word
    waits: bool  # whether a work-item may need another to run before it can go on
    fences: bool
