"""NumPy's products on nodes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError
from polykern.tensor import nodes, views
from polykern.tensor.elementwise import ufunc
from polykern.tensor.nodes import (
    FLOAT32,
    DType,
    Node,
    Op,
    arranged,
    broadcast,
    cast,
    is_float,
    is_narrow,
    is_transposed,
    resolved,
)
from polykern.tensor.reductions import summed

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def matmul(a: Node, b: Node) -> Node:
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
    if right is not b and not is_transposed(a):  # A product's tiles would be mostly padding.
        return _sum_of_products(a, b, [len(a.shape) - 1])
    shape = *broadcast([left.shape[:-2], right.shape[:-2]]), left.shape[-2], right.shape[-1]
    made = Node(Op.PRODUCT, [_factor(left, dtype), _factor(right, dtype)], shape, dtype)
    dropped = [len(shape) - 2] * (left is not a) + [len(shape) - 1] * (right is not b)
    return arranged(made, [axis for axis in range(len(shape)) if axis not in dropped])


def _factor(operand: Node, dtype: DType) -> Node:
    """A product widens floats itself, unless that is what makes its sums float64."""
    inner = operand.inputs[0] if operand.op is Op.ARRANGE else operand
    if inner.op is Op.CAST and inner.dtype == FLOAT32:
        (narrow,) = inner.inputs
        if is_narrow(narrow.dtype) and nodes.base_of(narrow).op is Op.ARRAY:
            return narrow if inner is operand else arranged(narrow, operand.data)
    return operand if is_float(operand.dtype) else cast(operand, dtype)


def _sum_of_products(a: Node, b: Node, axes: Sequence[int]) -> Node:
    dtype = nodes.promoted((a, b))
    wide = nodes.computed(dtype)
    return summed(ufunc(np.multiply, cast(a, wide), cast(b, wide)), tuple(axes), dtype)


def dot(a: Node, b: Node) -> Node:
    if not (a.shape and b.shape):
        return ufunc(np.multiply, *(cast(each, each.dtype, rounds=False) for each in (a, b)))
    if b.shape[2:]:
        raise CompileError("np.dot with a stack of matrices is not supported in a fused function: use @")
    return matmul(a, b)


def outer(a: Node, b: Node) -> Node:
    return ufunc(np.multiply, views.reshape(a, (a.size, 1)), views.ravel(b))


def einsum(subscripts: str, /, *operands: Node, optimize: object = None) -> Node:
    if not isinstance(subscripts, str) or len(operands) > 2:
        raise CompileError("a fused function's np.einsum takes a string and one or two arrays")
    given, output = _labels(subscripts.replace(" ", ""), operands)
    if len(operands) == 1:
        (a,), (own,) = operands, given
        kept = [label for label in own if label in output]
        lost = tuple(n for n, label in enumerate(own) if label not in output)
        return _ordered(summed(a, lost, a.dtype) if lost else a, kept, output)
    (a, b), (left, right) = operands, given
    inner = [label for label in dict.fromkeys(left + right) if label not in output]
    rows, columns = ([label for label in output if label not in other] for other in (right, left))
    depths = [
        _ordered(each, own, output + inner).shape[len(output) :] for each, own in ((a, left), (b, right))
    ]
    if not (rows and columns and inner and depths[0] == depths[1] and is_float(nodes.promoted(operands))):
        a, b = _ordered(a, left, output + inner), _ordered(b, right, output + inner)
        return _sum_of_products(a, b, range(len(output), len(output) + len(inner)))
    batch = [label for label in output if label not in (rows[-1], columns[-1])]
    a, b = _ordered(a, left, [*batch, rows[-1], *inner]), _ordered(b, right, [*batch, *inner, columns[-1]])
    if inner[1:]:
        a = nodes.reshaped(a, (*a.shape[: len(batch) + 1], math.prod(depths[0])))
        b = nodes.reshaped(b, (*b.shape[: len(batch)], math.prod(depths[0]), b.shape[-1]))
    if not any(label in right for label in batch):  # It stays a matrix, which may be packed.
        b = arranged(b, (len(batch), len(batch) + 1))
    return _ordered(matmul(a, b), [*batch, rows[-1], columns[-1]], output)


def _ordered(a: Node, own: Sequence[str], wanted: Sequence[str]) -> Node:
    return arranged(a, [own.index(label) if label in own else None for label in wanted])


def _labels(subscripts: str, operands: Sequence[Node]) -> tuple[list[list[str]], list[str]]:
    """Those of each operand's axes and of the result's. An ellipsis becomes numbers, counted from its end."""

    def expanded(text: str, count: int) -> list[str]:
        before, _, after = text.partition("...")
        return [*before, *map(str, range(count, 0, -1)), *after]

    inputs, arrow, result = subscripts.partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands) or not all(map(_SUBSCRIPTS.fullmatch, (*texts, result))):
        raise ArgumentValueError(f"{subscripts!r} are not subscripts for {len(operands)} operands")
    given, most = [], 0
    for text, operand in zip(texts, operands, strict=True):
        spare = len(operand.shape) - len(text.replace("...", ""))
        if spare < 0 or (spare and "..." not in text):
            raise ArgumentValueError(f"the subscripts {text!r} do not fit an array of shape {operand.shape}")
        given.append(expanded(text, spare))
        most = max(most, spare)
        if len(set(given[-1])) < len(given[-1]):
            raise CompileError("a fused function's np.einsum cannot take a diagonal")
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        )
    output, known = expanded(result, most), {label for own in given for label in own}
    if len(set(output)) < len(output) or set(output) - known or (most and "..." not in result):
        raise ArgumentValueError(f"the output of {subscripts!r} does not follow from its inputs")
    return given, output
