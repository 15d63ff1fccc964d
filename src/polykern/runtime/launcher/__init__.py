"""The generated fast path of `kernel.launch`."""

from __future__ import annotations

from typing import Any


class Table:
    def builtin(self) -> Any:
        return self

    def learn(self, launch: Any, *, repeated: bool) -> None:
        """Nothing is native yet."""

    def forget(self, trace: Any) -> None:
        """Nothing is native yet."""
