"""Finds products that need never be stored, however large: such as the scores of attention.

Their rows go through element-wise functions into reductions and narrow products. A work-item then *sweeps*
along a few rows, computing a tile of the product at a time, and keeps only running totals.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from polykern.tensor import nodes
from polykern.tensor.nodes import Node, Op, Role
from polykern.tensor.profiles import Limits

_WIDEST_LAYER = 2048  # A matrix with more columns is no layer's weights.
_MOST_OBLONG = 4  # columns for each row, which then give enough work-items


def marked(results: Sequence[Node], limits: Limits) -> list[Node]:
    """The same, where such products and the totals of their rows have their `role`."""
    users = nodes.users_of(results)
    roles: dict[Node, Role] = {}
    for product in (node for node in nodes.in_order(results) if node.op is Op.PRODUCT):
        totals = _totals(product, users, limits)
        if totals and product not in roles and _pays(product, totals, limits):
            roles |= {product: Role.SWEPT} | dict.fromkeys(totals, Role.TOTAL)

    def mark(old: Node, new: Node) -> Node:
        new.role = roles.get(old)
        return new

    return nodes.rebuilt(results, mark) if roles else list(results)


def _totals(product: Node, users: Mapping[Node, Sequence[Node | None]], limits: Limits) -> set[Node]:
    """The reductions and products in which its rows end; none if anything else needs them."""
    totals, seen, pending = set(), {product}, [product]
    while pending:
        for user in users[node := pending.pop()]:
            if user and user.op in nodes.ELEMENT_WISE and user.shape == product.shape:
                pending += [user] * (user not in seen)
                seen.add(user)
            elif user and user.shape[:-1] == product.shape[:-1] and _is_total(user, node, limits):
                totals.add(user)
            else:
                return set()
    return totals


def _is_total(user: Node, rows: Node, limits: Limits) -> bool:
    if user.op is Op.PRODUCT:
        right = user.inputs[1]
        return right is not rows and not right.is_packed and 0 < right.shape[-1] <= limits.swept_width
    return user.op is Op.REDUCE and user.data[1] == len(rows.shape) - 1


def _pays(product: Node, totals: set[Node], limits: Limits) -> bool:
    """Whether it is larger than the operands around it, and has rows enough to share out.

    A layer is left alone, since its rows are a batch, and a new batch size is not to recompile.
    """
    (*_, rows, columns), depth = product.shape, product.inputs[0].shape[-1]
    is_attention = {total.op for total in totals} == {Op.PRODUCT, Op.REDUCE}
    is_layer = not product.inputs[1].shape[2:] and columns <= _WIDEST_LAYER and not is_attention
    width = max(total.shape[-1] for total in totals)
    is_large = rows * columns > (rows + columns) * (depth + width) / 2
    is_held = columns <= limits.unswept_row and columns * depth <= limits.small_matrix
    is_slow = columns <= limits.stored_row and max(depth, width) > limits.swept_width // 2
    has_rows = rows * _MOST_OBLONG >= columns or math.prod(product.shape[:-1]) >= limits.swept_rows
    return 0 < depth <= limits.swept_width and is_large and has_rows and not (is_held or is_slow or is_layer)
