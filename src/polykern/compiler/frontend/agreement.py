"""The rules on what work-items do together: barriers are reached by all, and no race can be proved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.variance import WITHIN_GROUP, Variance, across_groups, within_group
from polykern.compiler.frontend.functions.groups import MAX_BYTES
from polykern.compiler.ir.nodes import inputs_of_merges, insert_before
from polykern.compiler.ir.operations import COLLECTIVES, TILE_OPERATIONS
from polykern.compiler.ir.places import global_size
from polykern.compiler.plan import Site
from polykern.errors import CompileError, Location
from polykern.spec import FaultKind


def check_agreement(kernel: ir.Kernel, locations: Mapping[ir.Value, Location]) -> None:
    """The IR has not been optimized yet, so the verdict depends on the source alone."""
    variance = Variance(kernel)
    inputs = inputs_of_merges(kernel.body)
    checks: dict[ir.Statement, ir.Block] = {}
    may_be_locked = False
    used = dict.fromkeys(MAX_BYTES, 0)
    for value in ir.instructions(kernel.body):
        if value.op in TILE_OPERATIONS and kernel.local_size:
            message = "a kernel has either tiles or groups: with tiles, one work-item takes a group's place"
            raise CompileError(message, locations.get(value))
        if value.op in COLLECTIVES or (value.op == "allocate" and value.data.space == "local"):
            _require_uniform(value, variance, locations[value])
        if value.op == "allocate":
            space = value.data.space
            used[space] += value.data.bytes
            if used[space] > MAX_BYTES[space]:
                message = f"the {space} arrays take {used[space]} bytes, and the limit is {MAX_BYTES[space]}"
                raise CompileError(message, locations[value])
        elif value.op == "fence":  # from here on, a lock may keep the work-items apart
            may_be_locked = True
        elif value.op == "store" and value.data.space != "private" and not may_be_locked:
            checks[value] = _race_checks(kernel, value, variance, inputs, locations[value])
    if any(checks.values()):
        insert_before(kernel.body, checks)


def _require_uniform(value: ir.Value, variance: Variance, location: Location) -> None:
    if variance.control[value] & WITHIN_GROUP:
        what = {"barrier": "a barrier", "allocate": "pk.local_array"}.get(value.op, "a group operation")
        raise CompileError(
            f"{what} must be reached by all of a group's work-items or by none, but here that depends on the "
            "work-item: move it out of the `if` or loop, and ahead of any `return`, `break` or `continue` "
            "that only some of them take",
            location,
        )
    if value.op == "group_broadcast" and variance.of(value.args[1]) & WITHIN_GROUP:
        raise CompileError(
            "the local index of pk.group_broadcast must be the same in the whole group", location
        )


def _race_checks(
    kernel: ir.Kernel,
    store: ir.Value,
    variance: Variance,
    inputs: Mapping[ir.Value, Sequence[ir.Value]],
    location: Location,
) -> ir.Block:
    """An update that does not depend on the work-item is right if only one makes it: the launch decides."""
    offset, value = store.args
    apart = variance.of(offset) | variance.control[store]
    builder = ir.Builder()
    for dimension, length in enumerate(kernel.local_size or (1,) * kernel.rank):
        in_group = length > 1 and not apart & within_group(dimension)
        in_launch = store.data.space == "argument" and not apart & across_groups(dimension)
        if not (in_group or in_launch) or not _reads_back(store, inputs):
            continue
        message = (
            f"work-items along dimension {dimension} update the same element of {store.data.name}, which is "
            "a race: use pk.atomic_add or pk.group_sum, or give each work-item its own element"
        )
        if in_group or (length == 1 and variance.of(value) & across_groups(dimension)):
            raise CompileError(message, location)
        alone = builder.compare("le", global_size(dimension), length)
        builder.emit("check", ir.VOID, (alone,), Site(FaultKind.RACE, (message,), location))
    return builder.block


def _reads_back(store: ir.Value, inputs: Mapping[ir.Value, Sequence[ir.Value]]) -> bool:
    """Whether what is stored is computed from the same element."""
    offset, value = store.args
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        if value.op == "load" and value.data is store.data and value.args[0] is offset:
            return True
        unseen = set(inputs.get(value, value.args)) - seen
        seen |= unseen
        pending += unseen
    return False
