"""The operations of a traced function, with the shape and dtype that NumPy gives each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np

from polykern.compiler.signature import named_dtype
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime.layout import Layout, contiguous, strided

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
_serials = itertools.count()


class Op(Enum):
    """What a node is, and what its `data` holds."""

    ARRAY = auto()  # its number among the call's inputs, and its `Input`
    NUMBER = auto()  # its number among the call's inputs; and its class, if it is Python's
    LITERAL = auto()  # a Python number that is compiled in
    LENGTH = auto()  # a Python float that follows from the shapes
    MAP = auto()  # an element-wise function's name in a kernel, and the dtypes in which it takes its operands
    CAST = auto()  # whether it must round, where a 16-bit float could stay a float32
    REDUCE = (
        auto()
    )  # "sum", "max" or "min", the axis, and whether that is split. It stays, 1 long for each part
    PRODUCT = auto()
    ARRANGE = auto()  # for each axis the operand's own, or None for a new one. Those left out have length 1
    RESHAPE = auto()
    INDEX = auto()  # a tuple of integers and slices


VIEWS = Op.ARRANGE, Op.RESHAPE, Op.INDEX


class Node:
    __slots__ = ("data", "dtype", "inputs", "op", "serial", "shape")

    def __init__(
        self, op: Op, inputs: Sequence[Node], shape: Iterable[int], dtype: DType, data: Any = None
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = tuple(shape)
        self.dtype = dtype
        self.data = data
        self.serial = next(_serials)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def python_class(self) -> type | None:
        """That of a Python number, which takes the type of the array that it meets."""
        if self.op in (Op.LITERAL, Op.LENGTH):
            return type(self.data)
        return self.data[1] if self.op is Op.NUMBER else None


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Every node that these need, each after its inputs."""
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.inputs
    return sorted(found, key=lambda node: node.serial)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_narrow(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def computed(dtype: DType) -> DType:
    """The dtype in which a kernel holds such values."""
    return FLOAT32 if is_narrow(dtype) else dtype


def supported(dtype: DType, what: str) -> DType:
    if not (dtype.isnative and dtype.itemsize <= 8 and (is_float(dtype) or dtype.kind in "biu")):
        raise ArgumentTypeError(
            f"{what} is {dtype}: a fused function takes bools, integers and floats of 16 to 64 bits"
        )
    return dtype


def resolved(function: np.ufunc, operands: Sequence[Node]) -> list[DType]:
    """The dtypes of a ufunc's operands and result. bfloat16 promotes as float16 does, as in a kernel."""
    names = {operand.dtype.name for operand in operands if not operand.python_class}
    stand_in = FLOAT32 if "float16" in names else np.dtype(np.float16)
    given: list[Any] = [
        operand.python_class
        if operand.python_class in (int, float)
        else stand_in
        if operand.dtype.name == "bfloat16"
        else operand.dtype
        for operand in operands
    ]
    try:
        dtypes = function.resolve_dtypes((*given, None))
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None
    narrow = (
        named_dtype("bfloat16") if "bfloat16" in names and "float16" not in names else np.dtype(np.float16)
    )
    return [narrow if dtype == np.float16 else dtype for dtype in dtypes]


def broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " ".join(str(shape).replace(" ", "") for shape in shapes)
        raise ArgumentValueError(f"operands could not be broadcast together with shapes {shown}") from None


def mapped(name: str, operands: Sequence[Node], dtypes: Sequence[DType]) -> Node:
    return Node(
        Op.MAP, operands, broadcast([o.shape for o in operands]), dtypes[-1], (name, tuple(dtypes[:-1]))
    )


def cast(operand: Node, dtype: DType, *, rounds: bool = True) -> Node:
    if dtype == operand.dtype and not (rounds and is_narrow(dtype)):
        return operand
    return Node(Op.CAST, [operand], operand.shape, dtype, rounds)


def copied(operand: Node) -> Node:
    return Node(Op.CAST, [operand], operand.shape, operand.dtype, False)


def base_of(node: Node) -> Node:
    """What a node is a view of."""
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def viewed(node: Node, base: Layout | None = None) -> tuple[Layout, int]:
    """A view's layout, and its offset in bytes. A base that is computed is contiguous unless one is given."""
    if node.op not in VIEWS:
        return node.data[1].layout if node.op is Op.ARRAY else base or contiguous(node.dtype, node.shape), 0
    layout, offset = viewed(node.inputs[0], base)
    if node.op is Op.INDEX:
        layout, more = layout.indexed(node.data)
        return layout, offset + more
    if node.op is Op.RESHAPE:
        return layout.reshaped(node.shape), offset
    return strided(
        node.dtype, node.shape, (0 if axis is None else layout.strides[axis] for axis in node.data)
    ), offset


def arranged(operand: Node, axes: Sequence[int | None]) -> Node:
    if operand.op is Op.ARRANGE:
        operand, axes = operand.inputs[0], [None if axis is None else operand.data[axis] for axis in axes]
    if list(axes) == list(range(len(operand.shape))):
        return operand
    shape = (1 if axis is None else operand.shape[axis] for axis in axes)
    return Node(Op.ARRANGE, [operand], shape, operand.dtype, tuple(axes))


def reshaped(operand: Node, shape: Shape) -> Node:
    """One that only adds or drops axes of length 1 can be fused."""
    if [n for n in shape if n != 1] != [n for n in operand.shape if n != 1]:
        try:
            viewed(operand)[0].reshaped(shape)
        except ArgumentValueError:
            operand = copied(operand)
        return Node(Op.RESHAPE, [operand], shape, operand.dtype)
    own = list(enumerate(operand.shape))
    axes: list[int | None] = []
    for length in shape:
        while length != 1 and own[0][1] == 1:
            del own[0]
        axes.append(own.pop(0)[0] if own and own[0][1] == length else None)
    return arranged(operand, axes)


def product(a: Node, b: Node) -> Node:
    """`a @ b`, where a vector counts as a matrix of one row or column."""
    for side, operand in enumerate((a, b)):
        if not operand.shape:
            raise ArgumentValueError(
                f"matmul: Input operand {side} does not have enough dimensions (has 0, requires 1)"
            )
    dtype = resolved(np.multiply, (a, b))[-1]
    if not is_float(dtype):
        raise ArgumentTypeError(f"a fused matrix product takes floats, not {a.dtype} and {b.dtype}")
    left = a if a.shape[1:] else arranged(a, (None, 0))
    right = b if b.shape[1:] else arranged(b, (0, None))
    if left.shape[-1] != right.shape[-2]:
        raise ArgumentValueError(
            "matmul: Input operand 1 has a mismatch in its core dimension 0 "
            f"(size {right.shape[-2]} is different from {left.shape[-1]}): "
            f"the shapes are {a.shape} and {b.shape}"
        )
    shape = *broadcast([left.shape[:-2], right.shape[:-2]]), left.shape[-2], right.shape[-1]
    made = Node(Op.PRODUCT, [_factor(left, dtype), _factor(right, dtype)], shape, dtype)
    dropped = [len(shape) - 2] * (left is not a) + [len(shape) - 1] * (right is not b)
    return arranged(made, [axis for axis in range(len(shape)) if axis not in dropped])


def _factor(operand: Node, dtype: DType) -> Node:
    """A product widens floats itself, unless that is what makes its sums float64."""
    if operand.op is Op.CAST and operand.dtype == FLOAT32 and operand.inputs[0].op is Op.ARRAY:
        operand = operand.inputs[0] if is_narrow(operand.inputs[0].dtype) else operand
    return operand if is_float(operand.dtype) else cast(operand, dtype)


LONGEST_UNSPLIT = 1 << 16  # of a last axis


def part_length(*, is_last: bool) -> int:
    """Of a split axis."""
    return 1 << 15 if is_last else 256


def reduced(name: str, operand: Node, axis: int) -> Node:
    """A long axis goes in parts, side by side. So does the first, whose length may be a batch's."""
    shape, length, is_last = list(operand.shape), operand.shape[axis], axis == len(operand.shape) - 1
    if not length and name != "sum":
        raise ArgumentValueError(f"zero-size array to reduction operation {name}imum which has no identity")
    if axis == 0 or length > LONGEST_UNSPLIT:
        shape[axis] = max(-(-length // part_length(is_last=is_last)), 1)
        operand = Node(Op.REDUCE, [operand], shape, operand.dtype, (name, axis, True))
    shape[axis] = 1
    return Node(Op.REDUCE, [operand], shape, operand.dtype, (name, axis, False))
