"""Where every arm of an `if` ends by storing to the same element, stores once behind it.

One whole store is much faster than two masked ones, and the arms can often become a select.
"""

from __future__ import annotations

from collections.abc import Iterator

from polykern.compiler import ir
from polykern.compiler.ir.nodes import escapes
from polykern.compiler.ir.operations import OPERATIONS, Effect
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def merge_stores(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    has_arms = any(isinstance(statement, ir.If) and statement.otherwise for statement in ir.walk(kernel.body))
    return _Merging().rewrite(kernel) if has_arms else kernel


def _last_stores(block: ir.Block) -> Iterator[ir.Value | None]:
    """The store that ends each path through a block; None for a path that ends otherwise."""
    last = block[-1] if block else None
    if isinstance(last, ir.If):
        yield from _last_stores(last.then)
        yield from _last_stores(last.otherwise)
    else:
        yield last if isinstance(last, ir.Value) and last.op == "store" else None


def _equal(first: ir.Value, second: ir.Value, depth: int = 8) -> bool:
    """Whether two values, perhaps of different arms, are computed alike from values visible in both."""
    if first is second:
        return True
    if not (depth and first.args and OPERATIONS[first.op].effect is Effect.PURE):
        return False
    alike = (first.op, first.type, first.data, len(first.args)) == (
        second.op,
        second.type,
        second.data,
        len(second.args),
    )
    return alike and all(_equal(*pair, depth - 1) for pair in zip(first.args, second.args, strict=True))


class _Merging(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._ends: dict[ir.Value, ir.Scope] = {}  # the stores that become jumps

    def if_(self, old: ir.If) -> None:
        stores = [store for store in _last_stores([old]) if store and store not in self._ends]
        if len(stores) < len(list(_last_stores([old]))) or escapes([old]):
            return super().if_(old)
        first, last = stores[0], stores[-1]
        if not all(store.data is first.data and _equal(store.args[0], first.args[0]) for store in stores):
            return super().if_(old)
        scope = ir.Scope()
        self._ends |= dict.fromkeys(stores, scope)
        with self.builder.nested() as body:
            super().if_(old)
        (value,) = self.builder.close(scope, body, [ir.Value("merge", first.args[1].type)])
        if not self.builder.terminated:
            self.builder.emit("store", ir.VOID, (self._again(first.args[0], last.args[0]), value), first.data)
        return None

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old in self._ends:
            self.builder.jump(self._ends[old], args[1:])
            return old
        return super().instruction(old, args)

    def _again(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """Compute anew, behind the `If`, what its first and last arms each computed."""
        if first is second:
            return self.value(first)
        args = tuple(self._again(*pair) for pair in zip(first.args, second.args, strict=True))
        return self.builder.emit(first.op, first.type, args, first.data)
