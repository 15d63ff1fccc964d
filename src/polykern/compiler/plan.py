"""What the compiler hands to the runtime: an image, and a serializable plan for launching it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern import errors
from polykern.compiler.guards import Condition
from polykern.errors import Location
from polykern.spec import FaultKind, ImageFormat, Passing, Record

if TYPE_CHECKING:
    from polykern.compiler.script import Script


class Ability(StrEnum):
    """What a device of a portable target ("opencl_c", "spirv") may have. Passes make up for the others."""

    FLOAT64 = "float64"
    WIDE_ATOMICS = "wide_atomics"  # every atomic operation on 64-bit integers
    FLOAT_ATOMICS = "float_atomics"  # atomic sums of float32: SPIR-V's, or in OpenCL C those of PTX
    SUBNORMALS = "subnormals"  # of float32
    EXACT_DIVISION = "exact_division"  # the adapter builds with correctly rounded float32 division and roots
    SHUFFLES = "shuffles"  # Intel's, in sub-groups that can be required to have 32 work-items


class Target(NamedTuple):
    """The exact machine that an image is compiled for."""

    name: str  # a module of `compiler.targets`: "cpu", "ptx", "amdgpu", "opencl_c", "spirv"
    processor: str  # "znver3", "sm_90"
    features: str = ""  # LLVM's feature string
    triple: str = ""  # for "cpu"
    is_source: bool = False  # it runs the kernel's source, so equal IR does not make equal variants

    @staticmethod
    def portable(name: str, is_cpu: bool, abilities: Iterable[Ability]) -> Target:
        """A target whose images any driver can build, for devices that have at least these abilities."""
        return Target(name, "cpu" if is_cpu else "gpu", ",".join(f"+{a}" for a in sorted(abilities)))

    @property
    def is_portable(self) -> bool:
        return self.processor in ("cpu", "gpu")

    def without(self, feature: str) -> Target:
        return self._replace(features=",".join(f for f in self.features.split(",") if f != f"+{feature}"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


_FAULT_ERRORS: dict[FaultKind, type[errors.Error]] = {
    FaultKind.INDEX: errors.OutOfBoundsError,
    FaultKind.OVERFLOW: errors.IntegerOverflowError,
    FaultKind.ZERO_DIVISION: errors.DivisionByZeroError,
    FaultKind.VALUE: errors.KernelValueError,
    FaultKind.ASSERTION: errors.KernelAssertionError,
    FaultKind.RACE: errors.CompileError,
    FaultKind.TYPE: errors.ArgumentTypeError,
    FaultKind.RUNTIME: errors.KernelRuntimeError,
    FaultKind.NOT_IMPLEMENTED: errors.KernelNotImplementedError,
    FaultKind.OTHER: errors.Error,
}


class Site(NamedTuple):
    """A place where a work-item can fault. The recorded values go between the pieces of `message`."""

    kind: FaultKind
    message: tuple[str, ...]
    location: Location
    unsigned: tuple[int, ...] = ()  # which of the values to read as unsigned
    kernel: str = ""  # in a fused kernel, the name of its own

    @staticmethod
    def from_json(data: Any) -> Site:
        kind, message, location, unsigned, *kernel = data
        return Site(FaultKind(kind), tuple(message), _location_from_json(location), tuple(unsigned), *kernel)


class FoldedSite(Site):
    """A site in the code for one work-item of a short row, whose id no loop counts."""

    last_id: int

    @staticmethod
    def of(site: Site, last_id: int) -> FoldedSite:
        folded = FoldedSite(*site)
        folded.last_id = last_id
        return folded


def _location_from_json(data: Any) -> Location:
    *own, caller = data
    return Location._make((*own, caller and _location_from_json(caller)))


class Passed(NamedTuple):
    """One parameter of an entry: `nbytes` bytes, from the start of a word on."""

    passing: Passing
    word: int
    nbytes: int
    alignment: int


class Call(NamedTuple):
    """How to call a foreign kernel, which takes its own parameters instead of the words.

    Its first dimension is x, and it has no test against the global size. See docs/programs.md.
    """

    arguments: tuple[Passed, ...]
    cooperative: bool  # all groups must run at once


class Plan(NamedTuple):
    """How to launch one variant of a kernel. `json.dumps` writes it, and `from_json` reads it back.

    A CPU image exports `int64 <entry>_units(words)`, the number of independent units in a launch, and
    `int32 <entry>(words, int64 begin, int64 end, context)`, which runs those from `begin` up to `end` and
    returns nonzero if it stopped early, for a fault or a poll. `context` points at two words: the
    address of `int32 poll(context)`, and that of `scratch_bytes` bytes, aligned to 64, that are this thread's
    alone. Loops call `poll` now and then, counting trips across units; a nonzero result stops the kernel.

    A GPU image has one entry whose parameters are the words. The launch's last dimension is x, the one
    before it y. A thread runs `items_per_unit` work-items along x, and does nothing if it lies outside
    the global size. Any shape of block is right unless `local_size` is set.

    A portable image's entry takes `parameters` instead, and declares its own local memory. Each part of a
    split grid needs `Word.GROUP_ORIGIN`; a CPU's grid is split only past 2**30 groups along an axis. With
    `strides`, a group has at most 256 threads.
    """

    format: ImageFormat
    entry: str
    kernel_name: str
    rank: int
    words: int
    guard: Condition  # the variant runs only launches for which this holds
    sites: tuple[Site, ...]
    items_per_unit: int  # work-items in a CPU unit or a GPU thread
    cost: int  # roughly, machine instructions per unit; each loop's body counts once
    has_loops: bool  # whether a unit may cost far more than that
    local_size: tuple[int, ...] | None = None  # set if a block must be exactly one work-group
    scratch_bytes: int = 0  # that a CPU thread needs while it runs units, or a GPU block's local memory
    strides: bool = False  # a GPU grid may be smaller than the launch, and should be: its threads loop
    call: Call | None = None  # for a foreign kernel, whose plan is never stored
    parameters: tuple[Passed, ...] = ()  # of a portable image, whose guard may spare POINTERs their OFFSETs
    table: str = ""  # its compiled-in arrays, in Base64
    runs_alone: bool = False  # its grid is as usual, but each of the groups is one thread
    team: int = 1  # the threads that run each work-item of a kernel with tiles, as one group along x
    descriptors: tuple[tuple[int, ...], ...] = ()  # more parameters, as one target and its adapter agree

    def fault(self, record: Sequence[int]) -> errors.Error:
        """The error that a fault record, read as signed words, stands for."""
        site = self.sites[record[Record.SITE] - 1]
        values = [v % 2**64 if n in site.unsigned else v for n, v in enumerate(record[Record.VALUES :])]
        shown = "".join(f"{value}{piece}" for value, piece in zip(values, site.message[1:], strict=False))
        ids = tuple(record[Record.WORK_ITEM : Record.WORK_ITEM + self.rank])
        return _FAULT_ERRORS[site.kind](
            f"{site.message[0]}{shown} (kernel {site.kernel or self.kernel_name}, work-item "
            f"{ids if self.rank > 1 else ids[0]})\n{site.location.render()}"
        )

    @staticmethod
    def from_json(data: Any) -> Plan:
        plan = Plan._make(data)
        return plan._replace(
            format=ImageFormat(plan.format),
            guard=Condition.from_json(plan.guard),
            sites=tuple(map(Site.from_json, plan.sites)),
            local_size=plan.local_size and tuple(plan.local_size),
            descriptors=tuple(map(tuple, plan.descriptors)),
            parameters=tuple(Passed(Passing(passing), *rest) for passing, *rest in plan.parameters),
        )


class Variant(NamedTuple):
    """One compiled form of a kernel."""

    image: bytes
    plan: Plan
    script: Script | None = None  # in place of the image, for a target that runs the source
