"""What the lowering of tiles needs from a kind of device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import barrier
from polykern.compiler.ir.tiles import Shape
from polykern.compiler.tiling.storage import ONE, ZERO, Matrix, Place, Storage, Window, number

if TYPE_CHECKING:
    from polykern.native.builder import Value

LONGEST_RUN = 8  # elements
_CONFLICTING_ROW = 32  # bytes
_MOST_WASTE, _SMALL_BYTES = 16, 1024  # A small tile leaves a large buffer for a large one.


class Tiling(NamedTuple):
    """A kernel whose tiles are being lowered."""

    kernel: ir.Kernel
    builder: ir.Builder
    assumptions: Assumptions
    shapes: Collection[Shape]  # of all its tiles
    written: Collection[ir.Buffer]


class Loop(NamedTuple):
    """How to compute the elements of some tiles, and all that this reads."""

    sources: Sequence[Storage]
    elements: Callable[[Place], Sequence[ir.Value]]


class Multiplication(NamedTuple):
    """The sum of `batches` products over `depth`, in this type."""

    type: ir.Type
    a: Matrix
    b: Matrix
    batches: ir.Value
    depth: ir.Value

    @property
    def shape(self) -> Shape:
        return self.a.length, self.b.length


class MachineCode(Protocol):
    """The `data` of a "machine" instruction."""

    @property
    def written(self) -> Collection[ir.Buffer]: ...

    def emit(self, machine: Any, args: Sequence[Value]) -> None: ...


Body: TypeAlias = Callable[[Sequence[Place]], None]


class Team(ABC):
    """The `size` threads or lanes that run one work-item. Each method leaves its result ready for all."""

    size: int
    has_registers = False  # so that a tile is better kept than loaded twice
    runs_in_step = False  # so that it loads a scalar once for all
    shared_space = "local"

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.builder = tiling.builder
        self.aligned: set[ir.Buffer] = set()
        self.taken: set[ir.Buffer] = set()  # those of the pool that hold something
        self._pool: list[ir.Buffer] = []

    @property
    def thread(self) -> ir.Value:
        return places.local_id(self.tiling.kernel.rank - 1, self.size)

    def meet(self) -> None:
        if self.size > 1:
            barrier(self.builder)

    def is_aligned(self, buffer: ir.Buffer) -> bool:
        """Whether runs of its elements may be moved as vectors."""
        return False

    def row_stride(self, type: ir.Type, columns: int) -> int:
        """Whole runs, and not so many that rows meet in one bank of memory."""
        run = self.run_of(type)
        stride = columns + -columns % run
        return stride + run * (stride * type.bytes % _CONFLICTING_ROW == 0)

    def run_of(self, type: ir.Type) -> int:
        """The most elements of shared memory that a thread moves at once."""
        return LONGEST_RUN

    def shared(self, type: ir.Type, shape: Shape, buffer: ir.Buffer | None = None) -> Window:
        """Memory for a tile. A buffer that is given grows to hold it."""
        rows, columns = shape
        stride = columns if min(shape) == 1 else self.row_stride(type, columns)
        buffer = buffer or self.take(type, rows * stride, self.shared_space)
        buffer.length = max(buffer.length, rows * stride)
        return Window(buffer, shape, (None, None), ZERO, (number(stride), ONE), self.is_aligned(buffer))

    def take(self, type: ir.Type, length: int, space: str) -> ir.Buffer:
        """The free buffer that is nearest in size. All that read it have met since."""
        free = [
            each for each in self._pool if (each.type, each.space) == (type, space) and each not in self.taken
        ]
        free = [each for each in free if each.length <= _MOST_WASTE * length or each.bytes <= _SMALL_BYTES]
        if not free:
            self._pool += (free := [ir.Buffer("tile", type, space=space)])
        self.taken.add(
            buffer := min(free, key=lambda each: (each.length < length, abs(each.length - length)))
        )
        buffer.length = max(buffer.length, length)
        return buffer

    def storage(self, type: ir.Type, shape: Shape, *, is_used_in_place: bool) -> Storage:
        return self.shared(type, shape)

    def fill(self, targets: Sequence[Storage], loop: Loop) -> None:
        """Give each of these tiles, which have one shape, its elements."""
        self.each(targets[0].shape, [*loop.sources, *targets], self.writing(targets, loop), targets[0])
        if any(isinstance(storage, Window) for storage in (*targets, *loop.sources)):
            self.meet()

    def writing(self, targets: Sequence[Storage], loop: Loop) -> Body:
        def write(run: Sequence[Place]) -> None:
            for place, elements in [(place, loop.elements(place)) for place in run]:
                for target, element in zip(targets, elements, strict=True):
                    target.write(self.builder, place, element)

        return write

    def whole_part(self, shape: Shape, used: Sequence[Storage]) -> list[ir.Value]:
        """How many of a loop's rows and columns lie within all that it uses."""
        builder, lengths = self.builder, []
        for axis, length in enumerate(shape):
            limits = (
                builder.binary("mul", limit, length // storage.shape[axis])
                for storage in used
                if (limit := storage.limits[axis])
            )
            lengths.append(reduce(lambda a, b: builder.binary("min", a, b), limits, number(length)))
        return lengths

    @abstractmethod
    def each(self, shape: Shape, used: Sequence[Storage], body: Body, within: Storage | None = None) -> None:
        """Build a body for every place of a shape, or only for those `within` a tile's limits."""

    @abstractmethod
    def reduce(self, op: str, axis: int, shape: Shape, loop: Loop, result: Window) -> None: ...

    @abstractmethod
    def multiply(self, product: Multiplication) -> Storage: ...
