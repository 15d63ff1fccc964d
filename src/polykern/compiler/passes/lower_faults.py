"""Replaces checks by plain code, for targets on which every work-item of a group must reach each barrier.

A work-item that faults notes what it will report. If no barrier lies ahead it then leaves. Otherwise it skips
to the group's next meeting, where a flag in local memory makes the whole group leave together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from polykern.compiler import ir
from polykern.compiler.analysis.meetings import Meetings
from polykern.compiler.analysis.variance import WITHIN_GROUP, Variance
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import barrier, load, store, when
from polykern.compiler.ir.nodes import escapes, exits, operands_of, word
from polykern.compiler.ir.operations import OPERATIONS, SYSTEM_WIDE, Effect
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.plan import Site
from polykern.compiler.signature import ArrayWords
from polykern.spec import Record, Word


def lower_faults(kernel: ir.Kernel) -> tuple[ir.Kernel, tuple[Site, ...]]:
    if not _checks(kernel.body):
        return kernel, ()
    lowering = _Lowering(kernel)
    return kernel._replace(body=lowering.lowered()), tuple(lowering.sites)


def _checks(block: Sequence[ir.Statement]) -> list[ir.Value]:
    return [value for value in ir.instructions(block) if value.op == "check"]


def _index(number: int) -> ir.Value:
    return ir.constant(ir.I64, number)


def _nothing(merges: Sequence[ir.Value]) -> list[ir.Value]:
    return [ir.constant(merge.type, 0) for merge in merges]


def _uses(block: Sequence[ir.Statement]) -> Counter[ir.Value]:
    return Counter(operand for statement in ir.walk(block) for operand in operands_of(statement))


def _is_barrier(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Value) and statement.op == "barrier"


def _at_word(name: str, type: ir.Type, index: int) -> ir.Buffer:
    return ir.Buffer(name, type, ArrayWords(index, index, index, range(0), range(0)))


class _Lowering(Rewriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__()
        self.sites: dict[Site, int] = {}
        self._kernel = kernel
        self._meetings = Meetings(kernel.body)
        self._variance = Variance(kernel) if self._meetings.places else None
        self._uses = _uses(kernel.body)
        self._site = ir.Buffer("fault site", ir.I32, space="private", length=1)
        shown = kernel.rank + max(len(check.args) - 1 for check in _checks(kernel.body))
        self._shown = ir.Buffer("fault values", ir.I64, space="private", length=shown)
        self._flags = ir.Buffer("group has faulted", ir.I32, space="local")
        self._leave = ir.Scope()
        self._on_fault: tuple[ir.Scope, Sequence[ir.Value]] = self._leave, ()
        self._is_unsettled = False  # a work-item may be here that has faulted, unknown to the others
        self._unsettled: set[ir.Scope] = set()  # the same for the ends of scopes

    def lowered(self) -> ir.Block:
        builder, end = self.builder, ir.Scope()
        with builder.nested() as whole:
            with builder.nested() as body:
                self.block(self._kernel.body)
                if not builder.terminated:
                    builder.jump(self._leave if self._meetings.places else end)
            builder.close(self._leave, body, [])
            if not builder.terminated:
                if self._meetings.places:  # Or PoCL sends the whole group the way of its first work-item.
                    barrier(builder)
                self._report()
                builder.jump(end)
        for buffer in self._site, self._shown:
            self._clear(buffer)
        if self._flags.length:
            own = places.local_index(builder, self._kernel.local_size or (), ir.I32)
            with when(builder, builder.compare("eq", own, 0)):
                self._clear(self._flags)
            barrier(builder)
        builder.close(end, whole, [])
        return builder.block

    def _clear(self, buffer: ir.Buffer) -> None:
        for offset in range(buffer.length):
            store(self.builder, buffer, _index(offset), ir.constant(buffer.type, 0))

    def _has_faulted(self) -> ir.Value:
        builder = self.builder
        return builder.unary("rarely", builder.compare("ne", load(builder, self._site, _index(0)), 0))

    def _report(self) -> None:
        """The first work-item to get here fills the record."""
        builder, rank = self.builder, self._kernel.rank
        claim = _at_word("fault claim", ir.I32, Word.FAULT_CLAIM)
        record = _at_word("fault record", ir.I64, Word.FAULT_RECORD)
        with when(builder, self._has_faulted()):
            earlier = builder.emit("atomic_exchange", ir.I32, (_index(0), ir.constant(ir.I32, 1)), claim)
            with when(builder, builder.compare("eq", earlier, 0)):
                fields: dict[int, ir.Value] = {Record.TAG: word(ir.I64, Word.TAG)}
                for n in range(self._shown.length):
                    place = Record.WORK_ITEM + n if n < rank else Record.VALUES + n - rank
                    fields[place] = load(builder, self._shown, _index(n))
                for place, value in fields.items():
                    store(builder, record, _index(place), value)
                site = builder.cast(load(builder, self._site, _index(0)), ir.I64)
                builder.emit("fence", ir.VOID, (), SYSTEM_WIDE)
                store(builder, record, _index(Record.SITE), site)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op != "check":
            return super().instruction(old, args)
        builder = self.builder
        number = self.sites.setdefault(old.data, len(self.sites)) + 1
        with when(builder, builder.unary("rarely", builder.not_(args[0]))):
            store(builder, self._site, _index(0), ir.constant(ir.I32, number))
            ids = (
                places.group_id(dimension, 1) if self._kernel.is_team else places.global_id(dimension)
                for dimension in range(self._kernel.rank)
            )
            for n, value in enumerate([*ids, *args[1:]]):
                store(builder, self._shown, _index(n), builder.cast(value, ir.I64))
            builder.jump(*self._on_fault)
        return old

    # Between meetings

    def block(self, block: ir.Block) -> None:
        if self._on_fault[0] is not self._leave:
            return self._copy(block)
        for meets, group in groupby(block, self._meetings.around.__contains__):
            statements = list(group)
            if not meets:
                self._stretch(statements)
            for statement in statements if meets else ():
                if not self.builder.terminated:
                    self._meeting(statement, block)
            if self.builder.terminated:
                break
        return None

    def _copy(self, statements: ir.Block) -> None:
        """A check that always fails ends its block."""
        for statement in statements:
            if not self.builder.terminated:
                super().block([statement])

    def _may_part_the_group(self, statement: ir.Statement) -> bool:
        if not (variance := self._variance) or self._meetings.ahead[statement] is None:
            return False
        return any(
            (variance.control[check] | variance.of(check.args[0])) & WITHIN_GROUP
            for check in _checks([statement])
        )

    def _stretch(self, statements: ir.Block) -> None:
        """Code without a meeting, which a work-item that has faulted skips."""
        risky = (n for n, s in enumerate(statements) if self._is_unsettled or self._may_part_the_group(s))
        start = next(risky, len(statements))
        self._copy(statements[:start])
        if (rest := statements[start:]) and not self.builder.terminated:
            ending = rest[-1:] if isinstance(rest[-1], ir.Jump) else []
            self._skippable(self._without_independent(rest[: len(rest) - len(ending)]))
            self._is_unsettled = True
            self._unsettled.update(exits(rest))
            self._copy(ending)

    def _without_independent(self, statements: ir.Block) -> ir.Block:
        """Build what needs no skipping first, so that a driver can still see that it is uniform."""
        left: ir.Block = []
        inside: set[ir.Statement] = set()
        for statement in statements:
            is_pure = isinstance(statement, ir.Value) and OPERATIONS[statement.op].effect is Effect.PURE
            if is_pure and inside.isdisjoint(operands_of(statement)):
                self._copy([statement])
            else:
                left.append(statement)
                inside.update(statement.results if isinstance(statement, ir.Scope) else [statement])
        return left

    def _skippable(self, statements: ir.Block) -> None:
        builder, end, inside = self.builder, ir.Scope(), _uses(statements)
        defined = (v for s in statements for v in (s.results if isinstance(s, ir.Scope) else [s]))
        needed = [v for v in defined if isinstance(v, ir.Value) and self._uses[v] > inside[v]]
        self._on_fault = end, _nothing(needed)
        with builder.nested() as body:
            if self._is_unsettled and statements:
                with when(builder, self._has_faulted()):
                    builder.jump(*self._on_fault)
            self._copy(statements)
            if not builder.terminated:
                builder.jump(end, list(map(self.value, needed)))
        self._on_fault = self._leave, ()
        results = builder.close(end, body, [ir.Value("merge", value.type) for value in needed])
        self.replacements.update(zip(needed, results, strict=True))
        if ir.terminates(statements) and not builder.terminated:
            way_out = next(exits(statements), None)  # Any leads to the same meeting.
            builder.jump(*((self.scopes[way_out], _nothing(way_out.results)) if way_out else self._on_fault))

    # At meetings

    def _meeting(self, statement: ir.Statement, block: ir.Block) -> None:
        if self._is_unsettled and statement in self._meetings.places:
            self._settle(_has_partner(statement, block))
            if _is_barrier(statement):
                return
        if isinstance(statement, ir.If):
            arms = []
            for arm in statement.then, statement.otherwise:
                self._is_unsettled = False
                arms.append((self.nested(arm), self._is_unsettled))
            self.builder.branch(self.value(statement.condition), arms[0][0], arms[1][0])
            self._is_unsettled = any(unsettled and not ir.terminates(arm) for arm, unsettled in arms)
        elif isinstance(statement, ir.Loop):
            self._loop_with_meetings(statement)
        else:
            self._copy([statement])
            self._is_unsettled = statement in self._unsettled

    def _loop_with_meetings(self, old: ir.Loop) -> None:
        builder = self.builder
        parameters = [ir.Value("merge", parameter.type) for parameter in old.parameters]
        following = initial = list(map(self.value, old.initial))
        self.replacements.update(zip(old.parameters, parameters, strict=True))
        self.loop_depth += 1
        with builder.nested(repeats=True) as body:
            self.block(old.body)
            if not builder.terminated:
                if self._is_unsettled:
                    self._settle(any(map(_is_barrier, old.body)))
                following = list(map(self.value, old.following))
        self.loop_depth -= 1
        builder.loop(parameters, initial, body, following)

    def _settle(self, has_partner: bool) -> None:
        """A barrier behind which all leave if any has faulted. Each has its own flag, and another barrier
        must come between two of its turns, or a quick work-item could set it before a slow one had looked."""
        builder, flag = self.builder, _index(self._flags.length)
        self._flags.length += 1
        with when(builder, self._has_faulted()):
            builder.emit("atomic_store", ir.VOID, (flag, ir.constant(ir.I32, 1)), self._flags)
        barrier(builder)
        stops = builder.compare("ne", load(builder, self._flags, flag), 0)
        if self.loop_depth and not has_partner:
            barrier(builder)
        with when(builder, builder.unary("rarely", stops)):
            builder.jump(self._leave)
        self._is_unsettled = False


def _has_partner(statement: ir.Statement, block: ir.Block) -> bool:
    """Whether another barrier runs each time that a statement does."""
    position = block.index(statement)
    if any(map(_is_barrier, block[:position])):
        return True
    later = next((n for n in range(position + 1, len(block)) if _is_barrier(block[n])), None)
    return later is not None and not escapes(block[position:later])
