"""What stands for an array while a fused function runs. NumPy hands it every operation that it is part of.

The function runs at each call, so it may depend on anything. An operation that it has made before, on such
operands, is found in a table, and the same results then lead to the same plan.
"""

from __future__ import annotations

import inspect
import linecache
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from polykern.errors import ArgumentTypeError, CompileError, Error, Location
from polykern.tensor import elementwise, functions, inputs, nodes, views
from polykern.tensor.borrowing import Borrowed
from polykern.tensor.nodes import Node, Op

_LIBRARIES = "polykern", "numpy", "scipy", "torch"
_POWERS = np.power, np.float_power
_CHEAP_EXPONENTS = {-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4}
_OF_SHAPES_AND_DTYPES = np.shape, np.ndim, np.size, np.result_type


def user_location() -> Location | None:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    found = inspect.getframeinfo(frame, 0)
    text, span = linecache.getline(found.filename, found.lineno, frame.f_globals).rstrip(), found.positions
    ends = (
        (span.col_offset, span.end_col_offset if span.end_lineno == span.lineno else None)
        if span
        else (0, None)
    )
    start, end = (len(text.encode()[:column].decode(errors="ignore")) for column in ends)
    return Location(found.filename, found.lineno, found.function, text, start, end)


def refuse(message: str) -> NoReturn:
    raise CompileError(message, user_location())


class _Running(threading.local):
    call: Call | None = None


class Call:
    """One run of a function, within a `with`. `inputs` are the arrays and numbers that it has met."""

    __slots__ = ("_arrays", "_borrowed", "inputs", "is_over", "known")
    running = _Running()

    def __init__(self, known: dict[Any, Node]) -> None:
        self.known = known
        self.inputs: list[Any] = []
        self.is_over = False
        self._arrays: dict[int, tuple[object, Node]] = {}
        self._borrowed: dict[Node, Borrowed] = {}

    def __enter__(self) -> Call:
        self.running.call = self
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.running.call, self.is_over = None, True
        if self._borrowed and not error:
            if any(each.has_changed() for each in self._borrowed.values()):
                refuse(
                    "a fused function changed an array after using it: give each value an array of its own"
                )
            self.known.update({node: node for node in self._borrowed})  # A call has left these alone.

    def traced(self, value: Any) -> Any:
        """An argument as the function gets it."""
        node = type(value) is not Traced and self.array(value)
        return Traced(self, node) if node else value

    def array(self, value: Any) -> Node | None:
        """The node for a value, if it is an array."""
        if seen := self._arrays.get(id(value)):
            return seen[1]
        if not (found := inputs.identify(value)):
            return None
        key = number, _ = len(self.inputs), found[1]
        if not (node := self.known.get(key)):
            described = inputs.describe(found[0], f"array {number}")
            node = self.known[key] = Node(
                Op.ARRAY, (), described.layout.shape, described.layout.dtype, (number, described)
            )
        self.inputs.append(found[0])
        self._arrays[id(value)] = value, node
        return node

    def operand(self, value: Any) -> Node:
        kind = type(value)
        if kind is Traced:
            if value.call is not self or self.is_over:
                refuse("this value is left from another call of a fused function, and holds no data")
            return value.node  # type: ignore[no-any-return]
        if kind is float or kind is int or kind is bool or isinstance(value, np.generic):
            key = len(self.inputs), kind
            if not (node := self.known.get(key)):
                dtype = nodes.supported(np.dtype(kind), "a number")
                data = key[0], None if isinstance(value, np.generic) else kind
                node = self.known[key] = Node(Op.NUMBER, (), (), dtype, data)
            self.inputs.append(value)
            return node
        if node := self.array(np.asarray(value) if isinstance(value, list) or kind is tuple else value):
            if node not in self._borrowed and (borrowed := Borrowed.of(value, is_trusted=node in self.known)):
                self._borrowed[node] = borrowed
            return node
        raise ArgumentTypeError(f"a fused function cannot compute with {value!r:.80}")

    def apply(self, function: Callable[..., Node], *arguments: Any, **keywords: Any) -> Traced:
        key = function, arguments, *keywords.items()
        if not (node := self.known.get(key)):
            try:
                node = self.known[key] = function(*arguments, **keywords)
            except CompileError as error:
                refuse(error.message)
            except Error as error:
                raise error.with_traceback(None) from None
        return Traced(self, node)

    def results(self, values: Iterable[Traced]) -> list[Node]:
        """Equal expressions are one node, but each is to be an array of its own."""
        found: list[Node] = []
        owners: dict[Node, object] = {}
        for value in values:
            base, owner = nodes.base_of(node := self.operand(value)), value.memory or value
            if base.op is not Op.ARRAY and owners.setdefault(base, owner) is not owner:
                node = self.apply(_copy, node, len(found)).node
            found.append(node)
        return found

    def ufunc(self, function: np.ufunc, first: Any, second: Any = None) -> Traced:
        """The usual exponents are compiled in, since a square is far cheaper than a power."""
        if function in _POWERS and type(second) in (int, float) and second in _CHEAP_EXPONENTS:
            second = self.apply(_literal, type(second), second)
        operands = (
            (self.operand(first),) if function.nin == 1 else (self.operand(first), self.operand(second))
        )
        if not (node := self.known.get(key := (function, operands))):
            node = self.known[key] = self.apply(functions.ufunc, function, *operands).node
        return Traced(self, node)


def _literal(_: type, number: float) -> Node:
    return nodes.literal(number)


def _copy(a: Node, _: int) -> Node:
    return nodes.copied(a)


def _subscript(a: Node, *parts: Any) -> Node:
    return views.subscript(a, *(slice(*part) if type(part) is tuple else part for part in parts))


def _frozen(value: Any) -> Any:
    if isinstance(value, Traced):
        refuse("a shape, an axis or an index cannot depend on data in a fused function")
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple, range)) else value


def _operator(function: np.ufunc, *, is_reflected: bool = False) -> Callable[..., Traced]:
    if is_reflected:
        return lambda self, other: self.call.ufunc(function, other, self)
    return lambda self, other=None: self.call.ufunc(function, self, other)


def _in_place(function: np.ufunc) -> Callable[[Traced, Any], Traced]:
    def update(self: Traced, other: Any) -> Traced:
        if not self.shape and self.node.op is not Op.ARRAY:  # NumPy's would be a scalar, which never changes.
            return self.call.ufunc(function, self, other)
        if self.node.op is Op.ARRAY or self.memory:
            refuse(
                "a fused function cannot change its arguments, or an array that has views: write x = x + y"
            )
        result = self.call.ufunc(function, self, other)
        self.node = self.call.apply(elementwise.assigned, self.node, result.node).node
        return self

    return update


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *given, **keywords: self.__array_function__(function, (), (self, *given), keywords)


def _no_data(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(
        f"{what} depends on data, which a fused function does not have yet: use np.where, or return the array"
    )


class Traced:
    __slots__ = ("call", "memory", "node")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, call: Call, node: Node) -> None:
        self.call = call
        self.node = node
        self.memory: object = None  # what it has in common with its views, if it is one or has any

    shape = property(lambda self: self.node.shape)
    dtype = property(lambda self: self.node.dtype)
    ndim = property(lambda self: len(self.node.shape))
    size = property(lambda self: self.node.size)
    itemsize = property(lambda self: self.node.dtype.itemsize)
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))

    def __array_ufunc__(self, function: np.ufunc, method: str, /, *operands: Any, **keywords: Any) -> Traced:
        if keywords or method != "__call__":
            what = f" with {next(iter(keywords))}=" if method == "__call__" else f".{method}"
            advice = ": write x = x + y" * ("out" in keywords)
            refuse(f"{function.__name__}{what} is not supported in a fused function{advice}")
        if function.nin > 2 or function.nout > 1:
            refuse(f"{function.__name__}() is not supported in a fused function")
        return self.call.ufunc(function, *operands)

    def __array_function__(
        self, function: Any, _: object, given: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if not (handler := functions.HANDLERS.get(function)):
            return self._without_handler(function, given, keywords)
        call = self.call
        taken = (lambda each: tuple(map(call.operand, each))) if handler.takes_sequence else call.operand
        if function is np.einsum and given[3:]:
            refuse("a fused function's np.einsum takes a string and one or two arrays")
        arguments = [
            taken(each) if n in handler.arrays and each is not None else _frozen(each)
            for n, each in enumerate(given)
        ]
        named = keywords and {
            key: call.operand(each) if key in functions.ARRAY_KEYWORDS else _frozen(each)
            for key, each in keywords.items()
            if each is not None or key == "axis"
        }
        try:
            result = call.apply(handler.function, *arguments, **named)
        except TypeError as error:
            if isinstance(error, Error):
                raise
            reason = str(error).rpartition("() ")[2]
            refuse(f"np.{function.__name__}() is not supported in this form in a fused function: {reason}")
        if function in functions.MAY_GIVE_VIEWS or (function is np.einsum and not given[2:]):
            return self._viewed(result)
        if function is np.astype and not named.get("copy", True) and result.dtype == self.dtype:
            self.node = result.node  # It is the same array, now rounded.
            return self
        return result

    def _without_handler(self, function: Any, given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if function in _OF_SHAPES_AND_DTYPES:
            hollow = (
                np.broadcast_to(np.zeros((), e.dtype), e.shape) if type(e) is Traced else e for e in given
            )
            return function(*hollow, **keywords)
        if function is not np.split:
            refuse(f"np.{function.__name__}() is not supported in a fused function")
        named = {key: _frozen(each) for key, each in keywords.items()}
        return [self[part] for part in views.parts_of_split(self.shape, *map(_frozen, given[1:]), **named)]

    def _viewed(self, view: Traced) -> Traced:
        self.memory = view.memory = self.memory or object()
        return view

    def __getitem__(self, key: Any) -> Traced:
        parts = key if type(key) is tuple else (key,)
        if any(isinstance(part, _NOT_INDICES) for part in parts):
            refuse("a fused function can index only with integers, slices, ... and None")
        frozen = (
            _frozen((part.start, part.stop, part.step)) if type(part) is slice else part for part in parts
        )
        return self._viewed(self.call.apply(_subscript, self.call.operand(self), *frozen))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        refuse("a fused function cannot assign to part of an array: use np.where")

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array in a fused function has no attribute {name!r}")
        refuse(f".{name} is not supported in a fused function")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return self.__array_function__(
            np.reshape, (), (self, shape[0] if len(shape) == 1 else shape), keywords
        )

    def transpose(self, *axes: Any) -> Any:
        return self.__array_function__(
            np.transpose, (), (self, axes[0] if len(axes) == 1 else axes or None), {}
        )

    def flatten(self, *given: Any, **keywords: Any) -> Any:
        return Traced(self.call, self.copy().ravel(*given, **keywords).node)

    __bool__ = _no_data("this condition")
    __int__ = __round__ = __float__ = __index__ = __complex__ = item = _no_data("this number")
    __array__ = tolist = _no_data("a conversion, as by np.asarray,")
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __divmod__ = __rdivmod__ = _operator(np.divmod)
    __eq__, __ne__, __lt__ = map(_operator, (np.equal, np.not_equal, np.less))  # type: ignore[assignment]
    __le__, __gt__, __ge__ = map(_operator, (np.less_equal, np.greater, np.greater_equal))
    astype, clip, copy, dot, ravel = map(_method, (np.astype, np.clip, np.copy, np.dot, np.ravel))
    sum, mean, var, std, max, min = map(_method, (np.sum, np.mean, np.var, np.std, np.max, np.min))
    any, all, round, squeeze, swapaxes = map(_method, (np.any, np.all, np.round, np.squeeze, np.swapaxes))


_NOT_INDICES = Traced, np.ndarray, list, tuple, bool, float, np.floating
_OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "matmul": np.matmul},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "lshift": np.left_shift},
    **{"rshift": np.right_shift, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
for _name, _function in _OPERATORS.items():
    setattr(Traced, f"__{_name}__", _operator(_function))
    setattr(Traced, f"__r{_name}__", _operator(_function, is_reflected=True))
    setattr(Traced, f"__i{_name}__", _in_place(_function))
