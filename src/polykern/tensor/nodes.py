"""The operations of a traced function, with the shape and dtype that NumPy gives each."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from polykern.compiler.signature import named_dtype
from polykern.errors import ArgumentTypeError, ArgumentValueError, Error
from polykern.runtime.layout import Layout, contiguous, integers, strided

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
    REPEAT = auto()  # broadcasts its operand. It may have the `Input`s of an array that it is to be like
    INDICES = auto()  # the integers from 0
    REDUCE = auto()  # "sum", "max" or "min"; the axis, which keeps 1 for each part; a part's length, or 0
    FOLD = auto()  # the same, along a short axis that tiles do not hold: it combines a tile for each index
    JOIN = auto()  # the axis along which its operands, which nothing else uses, are stored side by side
    PRODUCT = auto()  # if it is split, the depth of each part. The parts are then along a new first axis
    ARRANGE = auto()  # for each axis the operand's own, or None for a new one. Those left out have length 1
    RESHAPE = auto()
    INDEX = auto()  # an integer or a slice for each of the operand's axes


class Role(Enum):
    """What `sweeping` has found a node to be."""

    SWEPT = auto()  # a product that is computed a tile at a time, wherever it is needed
    TOTAL = auto()  # a reduction or a product that takes the rows of one


VIEWS = Op.ARRANGE, Op.RESHAPE, Op.INDEX
ELEMENT_WISE = Op.MAP, Op.CAST
REDUCTIONS = Op.REDUCE, Op.FOLD


class NoSuchAxisError(Error, AxisError):
    """An axis that an array lacks."""


class Node:
    __slots__ = ("data", "dtype", "inputs", "op", "role", "serial", "shape")

    def __init__(
        self, op: Op, inputs: Sequence[Node], shape: Iterable[int], dtype: DType, data: Any = None
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = tuple(shape)
        self.dtype = dtype
        self.data = data
        self.serial = next(_serials)
        self.role: Role | None = None

    @property
    def is_packed(self) -> bool:
        return self.op is Op.ARRAY and bool(self.data[1].is_packed)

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


def users_of(results: Sequence[Node]) -> dict[Node, list[Node | None]]:
    """None stands for the function's caller."""
    users: dict[Node, list[Node | None]] = defaultdict(list, {result: [None] for result in results})
    for node in in_order(results):
        for each in node.inputs:
            users[each].append(node)
    return users


def over(node: Node, inputs: Sequence[Node], shape: Shape) -> Node:
    """The same operation on other operands, whose strides may differ."""
    if node.op is Op.ARRANGE:
        return arranged(inputs[0], node.data)
    if node.op is Op.RESHAPE:
        return reshaped(inputs[0], shape)
    made = Node(node.op, inputs, shape, node.dtype, node.data)
    made.role = node.role
    return made


def rebuilt(results: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """`change` takes each operation and its copy over the new operands, and gives what is to stand for it."""
    new: dict[Node, Node] = {}
    for node in in_order(results):
        operands = [new[each] for each in node.inputs]
        new[node] = change(node, over(node, operands, node.shape)) if operands else node
    return [new[result] for result in results]


def arrays_of(roots: Iterable[Node]) -> list[Any]:
    """The `Input`s that say where these are to be computed."""
    found = in_order(roots)
    likes = (each for node in found if node.op is Op.REPEAT for each in node.data)
    return [*(node.data[1] for node in found if node.op is Op.ARRAY), *dict.fromkeys(likes)]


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


def dtype_named(dtype: Any) -> DType:
    """NumPy's or PyTorch's."""
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        return supported(named_dtype(name), "the dtype")
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None


def axes_of(axis: Any, rank: int) -> list[int]:
    """Those that an `axis` argument names."""
    axes = list(range(rank)) if axis is None else list(integers(axis, "axis"))
    for each in axes:
        if not -rank <= each < rank:
            raise NoSuchAxisError(each, rank)
    if len({each % rank for each in axes}) < len(axes):
        raise ArgumentValueError("duplicate value in 'axis'")
    return [each % rank for each in axes]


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


def promoted(operands: Sequence[Node]) -> DType:
    """The dtype that holds them all."""
    widest, *others = sorted(operands, key=lambda each: (bool(each.python_class), not is_float(each.dtype)))
    for other in others:  # Floats come first, since int8 and uint8 fit a float16 and their int16 does not.
        widest = Node(Op.CAST, (), (), resolved(np.maximum, (widest, other))[-1])
    return widest.dtype


def broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " ".join(str(shape).replace(" ", "") for shape in shapes)
        raise ArgumentValueError(f"operands could not be broadcast together with shapes {shown}") from None


def mapped(name: str, operands: Sequence[Node], dtypes: Sequence[DType]) -> Node:
    shape = broadcast([operand.shape for operand in operands])
    return Node(Op.MAP, operands, shape, dtypes[-1], (name, tuple(dtypes[:-1])))


def literal(number: float) -> Node:
    return Node(Op.LITERAL, (), (), np.dtype(type(number)), number)


def cast(operand: Node, dtype: DType, *, rounds: bool = True) -> Node:
    if dtype == operand.dtype and not ((rounds and is_narrow(dtype)) or operand.python_class):
        return operand
    return Node(Op.CAST, [operand], operand.shape, dtype, rounds)


def copied(operand: Node) -> Node:
    return Node(Op.CAST, [operand], operand.shape, operand.dtype, False)


def apart(result: Node, operand: Node) -> Node:
    """A function's result, where NumPy's would be a new array even if it had nothing to do."""
    return copied(result) if base_of(result) is base_of(operand) else result


def base_of(node: Node) -> Node:
    """What a node is a view of."""
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def viewed(node: Node, base: Layout | None = None) -> tuple[Layout, int]:
    """A view's layout, and its offset in bytes. A base that is computed is contiguous unless one is given."""
    views, offset = [], 0
    while node.op in VIEWS:
        views.append(node)
        node = node.inputs[0]
    layout = node.data[1].layout if node.op is Op.ARRAY else base or contiguous(node.dtype, node.shape)
    for view in reversed(views):
        if view.op is Op.INDEX:
            layout, more = layout.indexed(view.data)
            offset += more
        elif view.op is Op.RESHAPE:
            layout = layout.reshaped(view.shape)
        else:
            strides = [0 if axis is None else layout.strides[axis] for axis in view.data]
            layout = strided(view.dtype, view.shape, strides)
    return layout, offset if layout.size else 0


def has_view(operand: Node, shape: Shape) -> bool:
    """Whether its strides let it take another shape."""
    try:
        viewed(operand)[0].reshaped(shape)
    except ArgumentValueError:
        return False
    return True


def arranged(operand: Node, axes: Sequence[int | None]) -> Node:
    if operand.op is Op.ARRANGE:
        operand, axes = operand.inputs[0], [None if axis is None else operand.data[axis] for axis in axes]
    if list(axes) == list(range(len(operand.shape))):
        return operand
    shape = (1 if axis is None else operand.shape[axis] for axis in axes)
    return Node(Op.ARRANGE, [operand], shape, operand.dtype, tuple(axes))


def reshaped(operand: Node, shape: Shape) -> Node:
    """One that only adds or drops axes of length 1 can be fused, but a batch of 1 is to go as others do."""
    is_batch = min(len(shape), len(operand.shape)) > 1 and (shape[0] == 1) != (operand.shape[0] == 1)
    is_batch = is_batch and base_of(operand).op is not Op.ARRAY
    if is_batch or [n for n in shape if n != 1] != [n for n in operand.shape if n != 1]:
        return Node(
            Op.RESHAPE, [operand if has_view(operand, shape) else copied(operand)], shape, operand.dtype
        )
    own = list(enumerate(operand.shape))
    axes: list[int | None] = []
    for length in shape:
        while length != 1 and own[0][1] == 1:
            del own[0]
        axes.append(own.pop(0)[0] if own and own[0][1] == length else None)
    return arranged(operand, axes)


def reduced(name: str, operand: Node, axis: int, part: int = 0) -> Node:
    shape = list(operand.shape)
    if not shape[axis] and name != "sum":
        raise ArgumentValueError(f"zero-size array to reduction operation {name}imum which has no identity")
    shape[axis] = max(-(-shape[axis] // part), 1) if part else 1
    return Node(Op.REDUCE, [operand], shape, operand.dtype, (name, axis, part))


def is_transposed(matrix: Node) -> bool:
    """As it is written, through element-wise functions."""
    while matrix.op in ELEMENT_WISE:
        matrix = max(matrix.inputs, key=lambda each: (len(each.shape), each.size))
    return matrix.op is Op.ARRANGE and matrix.data == (1, 0)
