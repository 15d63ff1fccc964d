"""From a launch that Python has made to the entry that repeats it natively."""

from __future__ import annotations

import ctypes
import sys
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ConstType,
    NumpyScalar,
    PythonScalar,
    TupleType,
    alignment_of,
    placed,
    word_count,
)
from polykern.compiler.trace import ABSENT, Watch
from polykern.interop import dlpack, pytorch
from polykern.runtime import torch_capture
from polykern.runtime.array import Array
from polykern.runtime.launcher import records
from polykern.runtime.launcher.records import Binding, Choice, Form, Holder, Kind, Logic, Object, Step, Test
from polykern.runtime.views import View
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.guards import Condition
    from polykern.runtime.launch import Effects, Launch

_LEAST, _MOST = -(2**63), 2**63 - 1
_EXACT_IN_FLOAT = 2**53
_FLOAT_FORMS = {PythonScalar.FLOAT: Form.PYTHON_FLOAT, np.float64: Form.FLOAT64, np.float32: Form.FLOAT32}
_Describe = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object, ctypes.c_void_p)


class Learned(NamedTuple):
    """An entry and its table, which the routine finds as the first item."""

    table: NDArray[np.int64]
    entry: records.Entry
    key: tuple[Any, ...]  # entries with equal keys take the same calls
    trace: Effects
    programs: int = 0  # how many were loaded
    form: Any = None  # what `recall` keeps of the launch


class _NotNativeError(Exception):
    """Launches like this one stay in Python."""


def learn(launch: Launch, known: Sequence[Learned]) -> Learned | None:
    """The entry for a launch, unless it is known already or cannot be native."""
    try:
        entry = _Recipe(launch).entry_to_run()
        key, programs = (id(launch.trace), entry), len(launch.family.programs)
        if any(learned.key == key and learned.programs == programs for learned in known):
            return None
        entry = _watching(entry, launch)._replace(choices=tuple(_choices(launch)))
    except _NotNativeError:
        return None
    return Learned(records.pack(entry), entry, key, launch.trace, programs)


def learn_to_check(launch: Launch, known: Sequence[Learned], form: object) -> Learned | None:
    """The same for an entry that only checks a call, and gives its words back."""
    try:
        entry = _Recipe(launch).entry()._replace(given_back=len(launch.arguments.words))
    except _NotNativeError:
        return None
    key = id(launch.trace), entry
    if any(learned.key == key for learned in known):
        return None
    entry = _watching(entry, launch)
    return Learned(records.pack(entry), entry, key, launch.trace, form=form)


def _watching(entry: records.Entry, launch: Launch) -> records.Entry:
    return entry._replace(bindings=(*entry.bindings, *dict.fromkeys(map(_binding, launch.trace.watches))))


class _Recipe:
    """Collects the steps. Each method takes a `Step` that says only where its object is."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.steps: list[Step] = []
        self.groups = records.DEFAULTS + 1
        self.tensors: set[records.Tensors] = set()

    def entry(self) -> records.Entry:
        launch, stream = self.launch, self.launch.stream
        count, types = len(launch.given), launch.arguments.types
        self.size(_at(records.CALL, 0, launch.given[0]), launch.given[0], Word.GLOBAL_SIZE)
        for n, (argument, word) in enumerate(placed(types)):
            if 1 + n < count:
                step = _at(records.CALL, 1 + n, value := launch.given[1 + n])
            else:
                step = _at(records.DEFAULTS, n - len(types), value := launch.arguments.values[n])
            self.argument(step, value, argument, word)
        for position, (name, value) in enumerate(launch.keywords.items(), count):
            step = _at(records.CALL, position, value)
            if name == "queue" and value is not None:
                self.steps.append(step._replace(kind=Kind.QUEUE))
            else:
                self.constant(step, value)
        if self.groups > records.MOST_GROUPS:
            raise _NotNativeError
        return records.Entry(
            positional=count,
            keywords=tuple(records.Keyword(Object(sys.intern(name))) for name in launch.keywords),
            defaults=Object(launch.arguments.defaults),
            # Numbers tell a kernel's entries apart most cheaply.
            steps=tuple(sorted(self.steps, key=lambda step: step.kind >= Kind.NUMPY_ARRAY)),
            divisors=tuple(map(records.Divisor._make, enumerate(launch.local_size or (), Word.GLOBAL_SIZE))),
            opened=Object(stream.opened),
            is_host=stream.opened.is_host,
            has_host_array=any(view.device is None for view in launch.arguments.views.values()),
        )

    def entry_to_run(self) -> records.Entry:
        entry, stream, queue = self.entry(), self.launch.stream, self.launch.keywords.get("queue")
        has_view = any(step.kind is Kind.VIEW for step in self.steps)
        if has_view or (stream.transient and not queue) or len(self.tensors) > 1:
            raise _NotNativeError
        bindings = () if self.tensors or queue else self.heed_pytorch()
        return entry._replace(
            stream=Object(None if queue else stream), tensors=tuple(self.tensors), bindings=bindings
        )

    def heed_pytorch(self) -> tuple[Binding, ...]:
        """Leave the launch to Python whenever PyTorch is on another stream, which it may be capturing.

        Until it has started, gives the binding that will tell when it has.
        """
        device = self.launch.stream.opened.device
        if device.info.dlpack_type not in dlpack.DEFAULT_STREAMS:
            return ()
        if not (module := sys.modules.get(torch_capture.MODULE)):
            return (_binding(Watch(sys.modules, torch_capture.MODULE, ABSENT)),)
        if torch := torch_capture.torch_on(device):
            if not (table := dlpack.exchange_table(torch.Tensor)) or not table.current_stream:
                raise _NotNativeError  # Before 2.10 only Python can ask for its stream.
            place = device.info.dlpack_type | device.index << 32
            self.tensors.add(records.Tensors(0, table.current_stream, place, Object(None), Object(None), 0))
        return (
            _binding(
                Watch(vars(module), torch_capture.STARTED, vars(module).get(torch_capture.STARTED, ABSENT))
            ),
        )

    def items(self, step: Step, value: tuple[Any, ...]) -> list[tuple[Step, Any]]:
        self.steps.append(step._replace(kind=Kind.TUPLE, word=self.groups, length=len(value)))
        self.groups += 1
        return [(_at(self.groups - 1, position, item), item) for position, item in enumerate(value)]

    def size(self, step: Step, value: Any, first: int) -> None:
        for word, (part, length) in enumerate(
            self.items(step, value) if isinstance(value, tuple) else [(step, value)], first
        ):
            self.steps.append(_reading(part, length)._replace(word=word, low=1, high=_MOST))

    def constant(self, step: Step, value: Any) -> None:
        if isinstance(value, tuple):
            for part, item in self.items(step, value):
                self.constant(part, item)
        elif isinstance(value, int) and _LEAST <= value <= _MOST:
            self.steps.append(step._replace(kind=Kind.INT, low=int(value), high=int(value)))
        elif isinstance(value, float | complex) or _is_plain(value):
            data = np.asarray(value).tobytes()
            for offset in range(0, len(data), 8):
                bits = int.from_bytes(piece := data[offset : offset + 8], sys.byteorder, signed=True)
                self.steps.append(
                    step._replace(
                        kind=Kind.SIGNED_BITS, itemsize=len(piece), low=bits, high=bits, offset=offset
                    )
                )
        elif isinstance(value, list):
            raise _NotNativeError
        else:
            self.steps.append(step._replace(expected=Object(value)))

    def argument(self, step: Step, value: Any, argument: ArgumentType, word: int) -> None:
        match argument:
            case ConstType():
                self.constant(step, value)
            case TupleType():
                for item, inner in zip(self.items(step, value), placed(argument.items, word), strict=True):
                    self.argument(*item, *inner)
            case ArrayType():
                self.steps.append(self.array(step, value, argument, word))
            case _ if value is None:  # a null pointer
                self.steps.append(step._replace(expected=Object(None), word=word))
            case _ if isinstance(value, np.void):
                dtype = Object(value.dtype)
                self.steps.append(
                    step._replace(kind=Kind.RECORD, word=word, expected=dtype, itemsize=value.nbytes)
                )
            case _ if isinstance(value, complex) and word_count(argument) > 1:
                form, size = (
                    (Form.FLOAT64, 1) if isinstance(argument, NumpyScalar) else (Form.PYTHON_FLOAT, 2)
                )
                self.steps += (
                    step._replace(kind=Kind.DOUBLE, form=form, word=word + n * size, offset=8 * n)
                    for n in (0, 1)
                )
            case _:
                self.steps.append(_number(_reading(step, value)._replace(word=word), value, argument))

    def array(self, step: Step, value: Any, array: ArrayType, word: int) -> Step:
        step = step._replace(
            word=word,
            length=array.ndim,
            itemsize=array.dtype.itemsize,
            alignment=alignment_of(array.dtype),
            written=word in self.launch.trace.written,
        )
        if isinstance(value, np.ndarray | Array):
            kind = Kind.OWN_ARRAY if isinstance(value, Array) else Kind.NUMPY_ARRAY
            return step._replace(kind=kind, expected=Object(value.dtype))
        if isinstance(value, View):
            return step._replace(kind=Kind.VIEW, expected=Object(array.dtype), device=Object(value.device))
        view, table = self.launch.arguments.views[word], dlpack.exchange_table(type(value))
        if (
            view.tensor is not value
            or not table
            or not table.describe
            or not (bump := pytorch.version_bumper())
        ):
            raise _NotNativeError
        described = (ctypes.c_char * ctypes.sizeof(dlpack.Tensor))()
        _Describe(table.describe)(value, described)
        device = ctypes.c_int64.from_buffer(described, dlpack.Tensor.device_type.offset).value
        leasing = Object(pytorch.Lease), Object(pytorch.lease)
        self.tensors.add(records.Tensors(table.describe, table.current_stream, device, *leasing, bump))
        dtype = ctypes.c_uint32.from_buffer(described, dlpack.Tensor.code.offset).value
        return step._replace(kind=Kind.TENSOR, expected=dtype)


def _at(group: int, position: int, value: object) -> Step:
    return Step(Kind.SAME, group, position, Object(type(value)))


def _is_plain(value: object) -> bool:
    """Whether it is a NumPy scalar whose bits fill at most the word after its header."""
    is_number = isinstance(value, np.generic) and (
        value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    )
    return is_number and np.asarray(value).itemsize <= 8


def _reading(step: Step, value: Any) -> Step:
    """The step that reads a number as it is, with the bounds within which it does so rightly."""
    if _is_plain(value):
        kind = Kind.SIGNED_BITS if value.dtype.kind == "i" else Kind.UNSIGNED_BITS
        return step._replace(kind=kind, itemsize=value.itemsize, low=_LEAST, high=_MOST)
    if isinstance(value, float):
        return step._replace(kind=Kind.DOUBLE)
    if isinstance(value, int):
        return step._replace(kind=Kind.INT, low=_LEAST, high=_MOST)
    raise _NotNativeError


def _number(step: Step, value: Any, scalar: PythonScalar | NumpyScalar) -> Step:
    """Complete the reading of a number with its conversion, if an annotation asked for one."""
    dtype = scalar.dtype if isinstance(scalar, NumpyScalar) else None
    if isinstance(value, np.generic) and dtype is not None:
        return step
    least = 0 if step.kind is Kind.UNSIGNED_BITS else _LEAST
    if form := _FLOAT_FORMS.get(scalar if dtype is None else dtype.type):
        if isinstance(value, float | np.float32):
            return step._replace(kind=Kind.DOUBLE if isinstance(value, float) else Kind.SINGLE, form=form)
        if not isinstance(value, np.floating):
            return step._replace(form=form, low=max(least, -_EXACT_IN_FLOAT), high=_EXACT_IN_FLOAT)
    elif (scalar is not PythonScalar.COMPLEX) if dtype is None else dtype.kind in "biu":
        if value > _MOST:
            return step._replace(kind=Kind.UNSIGNED_INT if step.kind is Kind.INT else step.kind, high=-1)
        if dtype is None or dtype.kind == "b":
            return step._replace(low=least)
        return step._replace(low=np.iinfo(dtype).min, high=min(np.iinfo(dtype).max, _MOST))
    raise _NotNativeError


def _binding(watch: Watch) -> Binding:
    holder, value = watch.holder, 0 if watch.value is ABSENT else Object(watch.value)
    if type(holder) is types.ModuleType and watch.name in vars(holder):
        holder = vars(holder)
    if isinstance(holder, types.CellType):
        return Binding(Holder.FIELD, Object(holder), object.__basicsize__, value)
    kind = Holder.DICTIONARY if type(holder) is dict else Holder.ATTRIBUTE
    return Binding(kind, Object(holder), Object(sys.intern(watch.name)), value)


def _choices(launch: Launch) -> Iterator[Choice]:
    for index, variant in enumerate(launch.family.variants):
        guard = variant.plan.guard
        places: dict[int, int] = {}
        clauses = tuple(test_of(part, places) for part in (guard.parts if guard.kind == "all" else (guard,)))
        choice = Choice(clauses, tuple(map(records.Seen, places)))
        if program := launch.family.programs.get((launch.stream.opened, index)):
            submit, state = program.submitter
            choice = choice._replace(
                submit=submit,
                state=state,
                number=program.number,
                can_fault=int(bool(program.plan.sites)),
                failure=Object(program.failure),
            )
        yield choice


def test_of(condition: Condition, places: dict[int, int]) -> Test:
    """`places` numbers the words as they are met."""
    parts = tuple(test_of(part, places) for part in condition.parts)
    constant = sum(coefficient for coefficient, factors in condition.terms if not factors)
    terms = tuple(records.Term(c, tuple(map(records.Factor, words))) for c, words in condition.terms if words)
    if abs(constant) >= 2**126 or any(not _LEAST <= term.coefficient <= _MOST for term in terms):
        raise _NotNativeError
    depends = 0
    for part in parts:
        depends |= part.depends
    for (word,) in (factor for term in terms for factor in term.factors):
        depends |= 1 << places.setdefault(word, len(places)) % 64
    return Test(
        Logic[condition.kind.upper()], depends, constant, constant >> 64, condition.modulus, terms, parts
    )
