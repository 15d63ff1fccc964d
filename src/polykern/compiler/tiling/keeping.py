"""Which tiles are computed where they stand and kept, and which again in each loop that uses them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.ir.tiles import Product, Shape, stated_shape
from polykern.compiler.plan import Site
from polykern.compiler.tiling.shapes import Shapes, results_of

_MOST_REPEATED = 10  # instructions


class Use(NamedTuple):
    """A loop that needs a tile. `loop` is anything that tells it from the others."""

    loop: object
    shape: Shape
    depth: int  # the kernel's own loops around it
    is_turned: bool = False


def operand_shapes(product: ir.Value) -> tuple[Shape, Shape]:
    """Those that a product's operands have if they are tiles."""
    (rows, columns), depth = stated_shape(product), Product(*product.args).tile_depth.data
    return (rows, depth), (depth, columns)


class Keeping:
    """`kept` are steps. The results of reductions, products and merges are always kept."""

    def __init__(
        self,
        body: ir.Block,
        shapes: Shapes,
        aliasing: Aliasing,
        written: Collection[ir.Buffer],
        *,
        keeps_loads: bool,
    ) -> None:
        self._shapes = shapes
        self._roots = list(self._find_roots(body, 0))
        needed = {step for step in shapes.steps if _must_keep(step, aliasing, written)}
        shared = self._follow(lambda step, uses: step in needed or self._is_repeated(step, uses))
        self.kept = set(needed)
        costs: dict[ir.Statement | None, int] = {}
        for step in shapes.steps:
            cost = ir.cost([step])
            if keeps_loads and isinstance(step, ir.Value) and step.op == "tile_load":
                cost += _MOST_REPEATED * (min(shapes.of(step)) > 1)
            cost += sum(costs.get(shapes.makers.get(value), 0) for value in shapes.inputs[step])
            if step in shared and cost > _MOST_REPEATED:
                self.kept.add(step)
            costs[step] = 0 if step in self.kept else cost
        self._follow(lambda step, _: step in self.kept)

    def is_used_in_place(self, value: ir.Value) -> bool:
        """Whether each element is only used at its own place in loops of its shape, so by one thread."""
        shape = self._shapes.of(value)
        return shape[1] > 1 and all(use.shape == shape and not use.is_turned for use in self._uses[value])

    def _is_repeated(self, step: ir.Statement, uses: set[Use]) -> bool:
        shape, depth = self._shapes.of_step(step), self._shapes.steps[step]
        return len(uses) > 1 or any(
            use.depth > depth or use.shape != (shape[::-1] if use.is_turned else shape) for use in uses
        )

    def _follow(self, keeps: Callable[[ir.Statement, set[Use]], bool]) -> set[ir.Statement]:
        """Find the uses of every tile, from the last step to the first. Gives the steps that are kept."""
        shapes, kept = self._shapes, set()
        self._uses: defaultdict[ir.Value, set[Use]] = defaultdict(set)
        for value, use in self._roots:
            self._uses[value].add(use)
        for step, depth in reversed(shapes.steps.items()):
            uses = {use for result in results_of(step) for use in self._uses[result]}
            if keeps(step, uses):
                kept.add(step)
                uses = {Use(step, shapes.of_step(step), depth)}
            if isinstance(step, ir.Value) and step.op == "tile_transpose":
                uses = {use._replace(is_turned=not use.is_turned) for use in uses}
            for value in shapes.inputs[step]:
                self._uses[value] |= uses
        return kept

    def _find_roots(self, block: ir.Block, depth: int) -> Iterator[tuple[ir.Value, Use]]:
        of = self._shapes.of
        for statement in block:
            match statement:
                case _ if statement in self._shapes.steps:
                    continue
                case ir.Value(op="tile_store" | "tile_reduce"):
                    yield statement.args[0], Use(statement, stated_shape(statement), depth)
                case ir.Value(op="tile_product"):
                    for side, shape in enumerate(operand_shapes(statement)):
                        yield statement.args[side], Use((statement, side), shape, depth)
                case ir.Jump():
                    for merge, value in zip(statement.scope.results, statement.values, strict=True):
                        yield value, Use((statement, merge), of(merge), depth)
                case ir.Loop():
                    for merge, *values in zip(
                        statement.parameters, statement.initial, statement.following, strict=True
                    ):
                        for trip, value in enumerate(values):
                            yield value, Use((trip, merge), of(merge), depth + trip)
            for inner in ir.nodes.blocks_of(statement):
                yield from self._find_roots(inner, depth + isinstance(statement, ir.Loop))


def _must_keep(step: ir.Statement, aliasing: Aliasing, written: Collection[ir.Buffer]) -> bool:
    """A fault happens where it is written, and a load sees memory as it is there."""
    return can_fault(step) or any(
        value.op == "tile_load" and not aliasing.apart(value.data, written)
        for value in ir.instructions([step])
    )


def can_fault(step: ir.Statement) -> bool:
    return any(isinstance(value.data, Site) for value in ir.instructions([step]))
