"""`pk.torch_op`: a kernel as a custom operator of PyTorch."""

from __future__ import annotations

import hashlib
import math
import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter, call
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from polykern.compiler.trace import Watch
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.interop import dlpack, huge_pages, torch_calls, usage
from polykern.interop.functional import Extent, Functional, Output, Shaped
from polykern.interop.gradients import Backward, Gradients
from polykern.interop.optional import library
from polykern.runtime.kernel import Kernel

_SCHEMA_TYPES = {np.ndarray: "Tensor", float: "Scalar", tuple: "Scalar[]"}
_LIBRARIES = "math", "numpy", "torch"
_MOST_PLANS = 512
_TENSOR_KEY = attrgetter("shape", "dtype", "device")

_names: Counter[str] = Counter()


def torch_op(
    kernel: Kernel,
    outputs: Mapping[str, Output] | None = None,
    *,
    size: Extent = None,
    local_size: Extent = None,
    backward: Backward | None = None,
    mutates: Sequence[str] = (),
    name: str | None = None,
) -> Callable[..., Any]:
    """A kernel as a `torch.library` operator, which allocates its `outputs` and returns them.

    `outputs={"y": "x"}` makes `y` like the input `x`. The launch has the first output's shape, unless `size`
    says otherwise. `backward` is a kernel that takes `grad_y` and writes `grad_x`. `mutates` lists inputs
    that are written in place. `name` is "namespace::name".
    """
    torch = library("torch", "pk.torch_op", "torch")
    functional = Functional(
        kernel, outputs or {}, size, local_size, [mutates] if isinstance(mutates, str) else mutates
    )
    if backward is not None and mutates:
        raise ArgumentValueError(
            "PyTorch cannot differentiate an operator that writes in place: replace mutates=['y'] by "
            "outputs={'y': 'y'}, which returns an updated copy"
        )
    operator = _Operator(torch, functional, {})
    derived: list[_Operator] = []

    def define_backward(functional: Functional) -> Callable[..., Any]:
        derived.append(_Operator(torch, functional, operator.kinds))
        defined = derived[0].define(_unique_name(derived[0].functional.name, derived), None)
        names = list(derived[0].kinds)
        return lambda **values: defined(*map(values.get, names))

    gradients = None if backward is None else Gradients(functional, backward, define_backward)
    defined = operator.define(
        name or _unique_name(functional.name, [operator, *derived], backward), gradients
    )
    remake = partial(
        torch_op,
        kernel,
        outputs,
        size=size,
        local_size=local_size,
        backward=backward,
        mutates=mutates,
        name=name,
    )
    torch_calls.make_picklable(defined, remake)
    return defined  # type: ignore[no-any-return]


def _unique_name(name: str, operators: Sequence[_Operator], backward: object = None) -> str:
    """PyTorch replaces an operator by another of its name, and keeps on disk, by name, what it has traced
    through. So the name is new in each process where that may follow from more than the code at hand."""
    rules = [rule.given for each in operators for rule in each.functional.outputs.values()]
    parts = [each.schema for each in operators] + [_content(rule) for rule in rules]
    text = repr(parts) if backward is None or isinstance(backward, Kernel) else uuid.uuid4().hex
    name = f"op_{re.sub('[^a-zA-Z0-9_]', '_', name)}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    _names[name] += 1
    return f"polykern::{name}_{_names[name]}"


def _content(part: Any, namespace: Mapping[str, Any] | None = None) -> object:
    if isinstance(part, CodeType) and namespace is not None:
        read = [namespace[name] for name in part.co_names if name in namespace]
        if all(isinstance(each, ModuleType) and each.__name__ in _LIBRARIES for each in read):
            return part.co_code, part.co_names, [_content(each, namespace) for each in part.co_consts]
    elif isinstance(part, FunctionType) and not part.__closure__:
        return _content(part.__code__, part.__globals__)
    elif not callable(part):
        return part
    return uuid.uuid4().hex


class _Plan(NamedTuple):
    """How to make calls with certain shapes."""

    watches: tuple[Watch, ...]
    makers: tuple[Callable[..., Any], ...]  # of the outputs, from the inputs
    launch: Callable[..., None]


class _Operator:
    def __init__(self, torch: Any, functional: Functional, inherited: Mapping[str, Any]) -> None:
        self.torch, self.functional, self._forward_ad = torch, functional, torch.autograd.forward_ad
        kinds = usage.kinds_of(functional) | dict(inherited)
        kinds = {name: kinds.get(name, np.ndarray) for name in functional.inputs}
        self.kinds = {name: kind for name, kind in kinds.items() if kind in _SCHEMA_TYPES}
        """Of the operator's parameters. A kernel's others keep their defaults."""
        self.schema = self._schema()
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._decide_by(functional.named | usage.constants_of(functional))
        places = {name: n for n, name in enumerate((*functional.inputs, *functional.outputs))}
        self._order = [places[name] for name in functional.parameters]
        self._is_plain = list(self.kinds) == list(functional.inputs) and not (
            functional.defaults or tuple in self.kinds.values()
        )

    def _schema(self) -> str:
        parameters, is_optional = [], True
        for n, (name, kind) in reversed(list(enumerate(self.kinds.items()))):
            is_optional &= name in self.functional.defaults
            type = f"Tensor(a{n}!)" if name in self.functional.mutated else _SCHEMA_TYPES[kind]
            name = name if name.isascii() else f"argument_{n}"
            parameters.append(f"{type}? {name}=None" if is_optional else f"{type} {name}")
        results = ", ".join(["Tensor"] * len(self.functional.outputs))
        return f"({', '.join(reversed(parameters))}) -> {results if results == 'Tensor' else f'({results})'}"

    def define(self, name: str, gradients: Gradients | None) -> Any:
        if not re.fullmatch(r"[a-zA-Z_]\w*::[a-zA-Z_]\w*", name, re.ASCII):
            raise ArgumentValueError(f"an operator's name is like 'my_project::softplus', and not {name!r}")
        mutated = self.functional.mutated
        defined = self.torch.library.custom_op(name, self.run, mutates_args=mutated, schema=self.schema)
        defined.register_fake(self.fake)
        if autograd := gradients and _Autograd(self, gradients):
            defined.register_autograd(autograd.backward, setup_context=autograd.save)
        torch_calls.extend(self.torch, defined, self.functional.name, self.kinds, autograd)
        return defined

    def inputs(self, args: Sequence[Any]) -> dict[str, Any]:
        if self._is_plain:
            return dict(zip(self.kinds, args, strict=True))
        given = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in zip(self.kinds, args, strict=False)
            if value is not None
        }
        return self.functional.bind((), given)

    def _device(self, inputs: Mapping[str, Any]) -> Any:
        """As in PyTorch's own operators, a 0-d tensor on the CPU goes with those of any device."""
        tensors = {name: value for name, value in inputs.items() if self.kinds.get(name) is np.ndarray}
        places = {t.device: name for name, t in tensors.items() if t.ndim or t.device.type != "cpu"}
        if len(places) > 1:
            (one, first), (other, second), *_ = places.items()
            raise ArgumentValueError(
                f"argument {first!r} is on {one} and {second!r} is on {other}: move one with .to(...)"
            )
        return next(iter(places), self.torch.device("cpu") if tensors else self.torch.get_default_device())

    def _shapes(self, inputs: Mapping[str, Any]) -> dict[str, Shaped]:
        """With PyTorch's dtypes."""
        shapes = self.functional.shapes(inputs)
        for name, shaped in shapes.items():
            if not isinstance(shaped.dtype, self.torch.dtype):
                if not hasattr(self.torch, (dtype := np.dtype(shaped.dtype)).name):
                    raise ArgumentTypeError(f"output {name!r} is of {dtype}, which PyTorch lacks")
                shaped.dtype = getattr(self.torch, dtype.name)
        return shapes

    def fake(self, *args: Any) -> Any:
        inputs = self.inputs(args)
        device, shapes = self._device(inputs), self._shapes(inputs).values()
        return _result([self.torch.empty(each.shape, dtype=each.dtype, device=device) for each in shapes])

    def run(self, *args: Any) -> Any:
        if self._forward_ad._current_level >= 0 and self.torch._C._is_fwd_grad_enabled():
            raise torch_calls.no_forward_mode(self.functional.name)
        values = args if self._is_plain else tuple(self.inputs(args).values())
        keys, plans = self._keys, self._plans
        plan = plans.get(key := tuple(map(call, keys, values)))
        if plan is None or not all(map(Watch.holds, plan.watches)):
            plan = self._plan(dict(zip(self.functional.inputs, values, strict=True)))
            if keys is self._keys:
                self._plans = {**plans, key: plan} if len(plans) < _MOST_PLANS else {key: plan}
        outputs = [make(values) for make in plan.makers]
        plan.launch(*map((*values, *outputs).__getitem__, self._order))
        return _result(outputs)

    def _decide_by(self, names: frozenset[str]) -> None:
        """Tell plans apart by the values of these numbers, and by the types of the others."""
        self._deciding, self._plans = names, {}
        kinds = ((name, self.kinds.get(name)) for name in self.functional.inputs)
        self._keys = tuple(
            _TENSOR_KEY if kind is np.ndarray else repr if name in names or kind is tuple else type
            for name, kind in kinds
        )

    def _plan(self, inputs: dict[str, Any]) -> _Plan:
        functional, torch = self.functional, self.torch
        device, seen = self._device(inputs), inputs.copy()
        # A plan serves all calls with these shapes, so nothing in it may follow from a tensor's values.
        for name in functional.named & inputs.keys():
            if isinstance(tensor := inputs[name], torch.Tensor):
                seen[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        try:
            shapes = self._shapes(seen)
            outputs = {
                n: Shaped(s.shape, dlpack.named_dtype(str(s.dtype).removeprefix("torch."), f"output {n!r}"))
                for n, s in shapes.items()
            }
            functional.sizes(seen | outputs)
        except RuntimeError as error:
            raise ArgumentValueError(
                f"the outputs and sizes of {functional.name} can follow only from numbers and from the "
                "shapes and dtypes of tensors: pass a length as a Python int"
            ) from error
        prepared = functional.prepare(inputs | outputs, seen | outputs)
        if not prepared.consulted <= self._deciding:
            self._decide_by(self._deciding | prepared.consulted)

        def maker(name: str, shape: Any, dtype: Any) -> Callable[..., Any]:
            like = functional.outputs[name].given
            if device.type == "cpu" and huge_pages.is_worthwhile(nbytes := math.prod(shape) * dtype.itemsize):
                source = functional.inputs.index(name) if name in functional.updated else None
                empty = partial(torch.empty, shape, dtype=dtype, device=device)
                return partial(_large_output, empty, nbytes, source, name in prepared.zeroed)
            if isinstance(like, str) and (name == like or inputs[like].device == device):
                make = torch.zeros_like if name in prepared.zeroed else torch.empty_like
                make, position = torch.clone if name == like else make, functional.inputs.index(like)
                return lambda values: make(values[position], memory_format=torch.contiguous_format)
            make = torch.zeros if name in prepared.zeroed else torch.empty
            return lambda _: make(shape, dtype=dtype, device=device)

        groups: dict[str, Any] = {"local_size": prepared.local_size} if prepared.local_size else {}
        makers = tuple(maker(name, each.shape, each.dtype) for name, each in shapes.items())
        return _Plan(
            prepared.trace.watches, makers, partial(functional.kernel.launch, prepared.size, **groups)
        )


def _large_output(
    empty: Callable[[], Any], nbytes: int, source: int | None, is_zeroed: bool, inputs: Sequence[Any]
) -> Any:
    """`source` is the input that it starts as a copy of."""
    huge_pages.advise((output := empty()).data_ptr(), nbytes)
    if source is not None:
        return output.copy_(inputs[source])
    return output.zero_() if is_zeroed else output


def _result(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


class _Autograd(NamedTuple):
    operator: _Operator
    gradients: Gradients

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """An updated array is saved as it came in."""
        gradients, functional = self.gradients, self.operator.functional
        outputs = dict(zip(functional.outputs, output if type(output) is tuple else [output], strict=True))
        values, tensor = outputs | self.operator.inputs(inputs), self.operator.torch.Tensor
        ctx.saved_names = [name for name in gradients.saved if isinstance(values[name], tensor)]
        ctx.save_for_backward(*map(values.__getitem__, ctx.saved_names))
        ctx.others = {name: values[name] for name in gradients.saved if name not in ctx.saved_names}
        for name in gradients.sized:
            if isinstance(value := values[name], tensor):  # Its memory need not be kept.
                value = value.new_empty(()).expand(value.shape)
            ctx.others[name] = value
        if len(outputs) > len(gradients.incoming):
            ctx.mark_non_differentiable(*(v for name, v in outputs.items() if name not in gradients.incoming))

    def backward(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        names = list(self.operator.kinds)[: len(ctx.needs_input_grad)]
        results = self.gradients(
            ctx.others | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)),
            dict(zip(self.operator.functional.outputs, incoming, strict=True)),
            [name for name, is_needed in zip(names, ctx.needs_input_grad, strict=True) if is_needed is True],
        )
        return tuple(map(results.get, names))
