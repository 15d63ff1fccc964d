"""What an adapter supplies for each source language that it offers. Caching is the runtime's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from polykern.compiler.plan import Target


class Source(NamedTuple):
    """What to build."""

    text: str
    options: tuple[str, ...]
    names: tuple[str, ...]  # expressions that name kernels, such as instances of templates
    target: Target


class Built(NamedTuple):
    """A binary, which is then loaded as any other is."""

    data: bytes
    log: str
    symbols: dict[str, str]  # of the source's `names`


class Compiler(ABC):
    """Creating one loads the compiler; `DriverError` says what to install."""

    @abstractmethod
    def identity(self, source: Source) -> object | None:
        """All else that a build depends on, such as versions and headers; None if that cannot be told."""

    @abstractmethod
    def build(self, source: Source) -> Built:
        """Compile, else `BuildError`. It may be called from many threads at once."""
