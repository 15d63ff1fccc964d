"""A foreign kernel. Its signature stands in for annotations and a trace; the launch is every kernel's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.adapters.groups import check_demand
from polykern.compiler.guards import Condition, all_of, any_of, at_least_zero, is_address, is_multiple
from polykern.compiler.plan import Call, Passed, Plan, Variant
from polykern.compiler.signature import ArrayType, ArrayWords, Signature, placed, total_words
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime import ordering, variants
from polykern.runtime.arguments import Arguments
from polykern.runtime.launch import BaseDispatcher, Launch
from polykern.runtime.locks import SETUP
from polykern.runtime.parameters import Parameter
from polykern.runtime.programs.rules import rule_of
from polykern.runtime.programs.signatures import Item, Pointer, passing_of
from polykern.spec import OPAQUE, Passing

if TYPE_CHECKING:
    from polykern.compiler.plan import Target
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.kernel import LaunchMethod
    from polykern.runtime.programs.program import Program
    from polykern.runtime.streams import Stream

_COST = 40  # a guess at a work-item's instructions, until the CPU has timed some


class ForeignKernel:
    """A kernel of a `pk.Program`, which `program.kernel` gives."""

    launch: LaunchMethod
    """`launch(global_size, *args, local_size=None, queue=None)` runs the kernel. Dimension 0 is x."""

    def __init__(self, dispatcher: ForeignDispatcher) -> None:
        self.program = dispatcher.program
        self.name = dispatcher.name
        self.signature = dispatcher.items
        self.launch = dispatcher.builtin()
        self._dispatcher = dispatcher

    def __reduce__(self) -> tuple[Any, ...]:
        return self._dispatcher.__reduce__()

    def __repr__(self) -> str:
        return f"<pk.ForeignKernel {self.name} on {self.program.device}>"


class _Effects(NamedTuple):
    written: frozenset[int]
    watches: tuple[()] = ()
    prints: tuple[()] = ()


class _Family(variants.Family):
    """One entry of a loaded module. Its guard tells the native launcher what the rules have checked."""

    is_foreign = True

    def __init__(self, module: variants.Module, plan: Plan) -> None:
        self.module = module
        self.variants = [Variant(b"", plan)]
        self.programs = {}
        self._holds = variants.tester(plan.guard)

    def admits(self, words: Sequence[int]) -> bool:
        return self._holds(words)

    def find(self, words: Sequence[int]) -> int:
        return 0

    def load(self, trace: object, opened: OpenDevice, words: Sequence[int]) -> variants.Program:
        with SETUP:
            if not self.programs:
                self.programs[opened, 0] = variants.Program(opened, self.variants[0], self.module)
        return self.programs[opened, 0]


class ForeignDispatcher(BaseDispatcher):
    """The variables that the program has handed out follow the arguments, so that launches order them."""

    x_is_first = True

    def __init__(
        self, program: Program, name: str, symbol: str, items: tuple[Item, ...], cooperative: bool
    ) -> None:
        super().__init__(name)
        self.program = program
        self.items = items
        self._symbol = symbol
        self._cooperative = cooperative
        limit = program.device.info.local_memory_bytes
        self._parameters = tuple(Parameter(f"#{n}", rule_of(item, limit)) for n, item in enumerate(items))
        self._forms: dict[Signature, tuple[_Effects, dict[Target, variants.Family]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.program, self._symbol, self.items, self._cooperative)

    def parameters(self) -> tuple[Parameter, ...]:
        return self._parameters

    def _bind(self, given: tuple[Any, ...]) -> Arguments:
        if len(given) != len(self.items):
            raise ArgumentTypeError(
                f"kernel {self.name} takes {len(self.items)} arguments after the global size, "
                f"and got {len(given)}"
            )
        variables = self.program._ordered
        parameters = self._parameters + (Parameter("variable", None),) * len(variables)
        return Arguments(self.name, parameters, variables, given)

    def _choose_stream(self, arguments: Arguments, given: Stream | None) -> Stream:
        named, home = arguments.named_views(), self.program.device
        device = ordering.common_device(named, given)
        if device not in (None, home):
            raise ArgumentValueError(
                f"kernel {self.name} is loaded on {home}, and its queue or arrays are on {device}"
            )
        return ordering.choose_stream(named, given) if device else home.open().streams.default

    def _run(self, launch: Launch) -> tuple[bool, bool]:
        """An array that starts where no pointer into its buffer can goes by way of a copy."""
        arguments, alignment = launch.arguments, self.program.device.info.opaque_alignment
        odd = [first for first, v in arguments.views.items() if v.address >= OPAQUE and v.address % alignment]
        if not odd:
            return super()._run(launch)

        from polykern.runtime import staging

        with staging.realigned(launch.stream, arguments, odd, launch.trace.written, alignment):
            repeated, _ = super()._run(launch)
        return repeated, True

    def _trace(self, signature: Signature) -> tuple[_Effects, dict[Target, variants.Family]]:
        if signature not in self._forms:
            arguments = list(placed(signature.arguments))
            read = {n for n, item in enumerate(self.items) if isinstance(item, Pointer) and item.read_only}
            written = frozenset(
                word
                for n, (type, word) in enumerate(arguments)
                if isinstance(type, ArrayType) and n not in read
            )
            family = _Family(self.program._module, self._plan(signature))
            self._forms.setdefault(signature, (_Effects(written), {self.program.device.info.target: family}))
        return self._forms[signature]

    def _plan(self, signature: Signature) -> Plan:
        check_demand(self.name, signature.local_size, self.program._binary.local_sizes.get(self._symbol, ()))
        passed, conditions = [], list[Condition]()
        for item, (type, word) in zip(self.items, placed(signature.arguments), strict=False):
            passing, nbytes, alignment = passing_of(item)
            passed.append(Passed(passing, word, nbytes, alignment))
            if isinstance(type, ArrayType):
                conditions += _contiguity(ArrayWords.at(word, type.ndim))
                is_aligned = is_multiple([(1, (word,))], self.program.device.info.opaque_alignment)
                conditions.append(any_of([is_aligned, is_address(word)]))
            elif passing is Passing.LOCAL_MEMORY:
                most = self.program.device.info.local_memory_bytes
                conditions += at_least_zero([(1, (word,))]), at_least_zero([(most, ()), (-1, (word,))])
        return Plan(
            format=self.program._binary.format,
            entry=self._symbol,
            kernel_name=self.name,
            rank=signature.rank,
            words=total_words(signature),
            guard=all_of(conditions),
            sites=(),
            items_per_unit=1,
            cost=_COST,
            has_loops=True,
            local_size=signature.local_size,
            call=Call(tuple(passed), self._cooperative),
        )


def _contiguity(array: ArrayWords) -> Iterator[Condition]:
    """Each stride is the product of the later lengths, unless its dimension has at most one element."""
    for d, (length, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        later = tuple(array.shape[d + 1 :])
        equal = all_of(at_least_zero([(sign, (stride,)), (-sign, later)]) for sign in (1, -1))
        yield any_of([equal, at_least_zero([(1, ()), (-1, (length,))])]) if later else equal


def _restore(program: Program, symbol: str, items: tuple[Item, ...], cooperative: bool) -> ForeignKernel:
    return program.kernel(symbol, items, cooperative=cooperative)
