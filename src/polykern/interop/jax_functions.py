"""`pk.jax_function`: a kernel as a function that JAX can trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.compiler.signature import ConstType
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.interop import usage
from polykern.interop.functional import Extent, Functional, Loaded, Output, Shaped, leaves, mapped
from polykern.interop.gradients import Backward, Gradients
from polykern.interop.optional import library
from polykern.runtime.dispatcher import Dispatcher

if TYPE_CHECKING:
    from polykern.compiler.trace import Watch
    from polykern.runtime.kernel import Kernel


def jax_function(
    kernel: Kernel,
    outputs: Mapping[str, Output],
    *,
    size: Extent = None,
    local_size: Extent = None,
    backward: Backward | None = None,
) -> Callable[..., Any]:
    """A kernel as a function of JAX arrays, which allocates its `outputs` and returns them.

    `outputs={"y": "x"}` makes `y` like the input `x`. The launch has the first output's shape, unless `size`
    says otherwise. `backward` is a kernel that takes `grad_y` and writes `grad_x`.
    """
    function = _Function(Functional(kernel, outputs, size, local_size), backward)
    function.remake = partial(
        jax_function, kernel, outputs, size=size, local_size=local_size, backward=backward
    )
    return function


@cache
def _jax() -> Any:
    from polykern.interop.xla import calls

    jax = library("jax", "pk.jax_function", "jax")
    for platform, handler in calls.handlers().items():
        jax.ffi.register_ffi_target(calls.TARGET, jax.ffi.pycapsule(handler), platform=platform)
    return jax


def _placed(jax: Any, arrays: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """Arrays as a launch on these operands has them: whole on each device, and within `shard_map` known to
    differ wherever any operand does. JAX then sums and shards their gradients."""

    def varying(*values: Any) -> set[Any]:
        types = map(jax.typeof, values if jax.sharding.get_abstract_mesh().manual_axes else ())
        return {axis for each in types for axis in each.manual_axis_type.varying}

    placed = []
    for array in arrays:
        if any((sharding := jax.typeof(array).sharding).spec):
            array = jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))
        lacking = tuple(sorted(varying(*operands) - varying(array), key=str))
        placed.append(jax.lax.pcast(array, lacking, to="varying") if lacking else array)
    return placed


class _Static:
    """A call's inputs, with `...` for each that is traced."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs, self._key = inputs, ConstType(tuple(inputs.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def filled(self, operands: Any) -> dict[str, Any]:
        rest = iter(operands)
        return {
            n: mapped(lambda leaf: next(rest) if leaf is ... else leaf, v) for n, v in self.inputs.items()
        }


class _Function:
    remake: Callable[[], Any]

    def __init__(self, functional: Functional, backward: Backward | None = None) -> None:
        self._jax, self._functional = _jax(), functional
        self.__name__, self.__doc__ = functional.name, functional.kernel.__doc__
        self._gradients = None if backward is None else Gradients(functional, backward, _Function)
        self._kinds, self._constants = usage.kinds_of(functional), usage.constants_of(functional)
        # A bundled kernel cannot be compiled again to load its numbers.
        self._has_source = type(functional.kernel._dispatcher) is Dispatcher
        self._fixed = functional.named | self._constants if self._has_source else frozenset(functional.inputs)
        self._start_afresh()

    def __repr__(self) -> str:
        return f"<JAX function of kernel {self.__name__}({', '.join(self._functional.inputs)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.remake, ()

    def __deepcopy__(self, memo: Any) -> _Function:
        return self

    def _start_afresh(self) -> None:
        def call(static: _Static, *operands: Any) -> Any:
            return self._differentiable(static)(*_placed(self._jax, operands, operands))

        call.__name__ = call.__qualname__ = self.__name__
        self._watches: dict[tuple[int, str], Watch] = {}
        self._jitted = self._jax.jit(call, static_argnums=0)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Python's floats are traced, as in any jitted function. Its integers stay known, as shapes do."""
        operands, arrays = [], (self._jax.Array, np.ndarray)

        def split(name: str, leaf: Any) -> Any:
            is_float = isinstance(leaf, float | complex | np.inexact) and name not in self._fixed
            if name in self._constants and isinstance(leaf, self._jax.Array):
                raise ArgumentTypeError(
                    f"argument {name!r} is a pk.Const, and is traced: make it static in jax.jit"
                )
            if not (is_float or (isinstance(leaf, arrays) and name not in self._constants)):
                return leaf
            operands.append(leaf)
            return ...

        inputs = self._functional.bind(args, keywords)
        static = _Static({name: mapped(partial(split, name), value) for name, value in inputs.items()})
        if not all(watch.holds() for watch in list(self._watches.values())):
            self._start_afresh()
        results = self._jitted(static, *operands)
        return results if len(results) > 1 else results[0]

    def _differentiable(self, static: _Static) -> Any:
        jax, functional, gradients = self._jax, self._functional, self._gradients
        owners = [name for name, value in static.inputs.items() for leaf in leaves(value) if leaf is ...]

        def launch(*operands: Any) -> tuple[Any, ...]:
            return tuple(_placed(jax, self._launch(static.filled(operands)), operands))

        def forward(*primals: Any) -> tuple[Any, Any]:
            if not gradients:
                raise ArgumentValueError(
                    f"kernel {self.__name__} has no gradient: give pk.jax_function backward="
                )
            results = function(*(operands := [primal.value for primal in primals]))
            needed = dict.fromkeys(
                name for name, primal in zip(owners, primals, strict=True) if primal.perturbed
            )
            return results, (operands, results, needed)  # XLA drops those that go unused.

        def backward(saved: Any, incoming: Any) -> tuple[Any, ...]:
            assert gradients
            operands, results, needed = saved
            zero = jax.custom_derivatives.SymbolicZero
            given = [
                jax.numpy.zeros_like(r) if type(g) is zero else g
                for r, g in zip(results, incoming, strict=True)
            ]
            found = gradients(
                dict(zip(functional.outputs, results, strict=True)) | static.filled(operands),
                dict(zip(functional.outputs, given, strict=True)),
                needed,
            )
            return tuple(
                part
                for name, value in static.inputs.items()
                for leaf, part in zip(leaves(value), self._parts(name, value, found), strict=True)
                if leaf is ...
            )

        function = jax.custom_vjp(launch)
        function.defvjp(forward, backward, symbolic_zeros=True)
        return function

    def _parts(self, name: str, value: Any, gradients: Mapping[str, Any]) -> list[Any]:
        """The gradient of each leaf of an input."""
        if name not in gradients:
            return [None] * len(leaves(value))
        if len(parts := leaves(gradients[name])) != len(leaves(value)):
            raise ArgumentValueError(
                f"the gradient of {name!r} must be a tuple like it, with None for an item that has none"
            )
        return parts

    def _described(self, name: str, is_in_tuple: bool, leaf: Any) -> Any:
        """JAX has no numbers but 0-d arrays."""
        if not isinstance(leaf, self._jax.Array):
            return leaf
        if self._jax.dtypes.issubdtype(leaf.dtype, self._jax.dtypes.extended):
            raise ArgumentTypeError(
                f"argument {name!r} is of {leaf.dtype}: pass jax.random.key_data(...) of it"
            )
        is_array = (
            self._kinds.get(name) is np.ndarray and not is_in_tuple
        ) or name in self._functional.outputs
        if leaf.ndim or is_array:
            return Shaped(leaf.shape, leaf.dtype)
        if name in self._fixed:
            role = "decides a size" if self._has_source else "is a number of a bundled kernel"
            raise ArgumentTypeError(f"argument {name!r} {role}, and is traced: make it static in jax.jit")
        return Loaded(leaf.dtype, self._jax.typeof(leaf).weak_type)

    def _launch(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        from polykern.interop.xla import calls, handler

        jax, functional = self._jax, self._functional
        described = {
            n: mapped(partial(self._described, n, isinstance(v, tuple)), v) for n, v in inputs.items()
        }
        shapes = {
            name: Shaped(each.shape, jax.dtypes.canonicalize_dtype(each.dtype))
            for name, each in functional.shapes(inputs).items()
        }
        prepared = functional.prepare(described | shapes)
        self._watches.update(((id(watch.holder), watch.name), watch) for watch in prepared.trace.watches)
        if prepared.trace.prints:
            raise ArgumentValueError(
                f"kernel {self.__name__} prints, which it cannot under JAX: use jax.debug.print"
            )
        initial = {n: jax.numpy.zeros(s.shape, s.dtype) for n, s in shapes.items() if n in prepared.zeroed}
        initial |= {name: inputs[name] for name in functional.updated}
        if 0 in prepared.size:
            return tuple(map(initial.__getitem__, shapes))
        operands: list[Any] = []
        places: list[tuple[bool, int]] = []
        for name in functional.parameters:
            if name in shapes:
                places.append((True, list(shapes).index(name)))
            for leaf in leaves(inputs[name]) if name not in shapes else ():
                if isinstance(leaf, jax.Array):
                    places.append((False, len(operands)))
                    operands.append(leaf)
        views = prepared.arguments.views
        arrays = (
            handler.Array(*place, w, views[w].layout.nbytes) for place, w in zip(places, views, strict=True)
        )
        words = tuple(prepared.arguments.words)
        key = calls.register(
            calls.Call(prepared.trace, functional.kernel._dispatcher._family, words, tuple(arrays))
        )
        call = jax.ffi.ffi_call(
            calls.TARGET,
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in shapes.values()],
            vmap_method="sequential",
            input_output_aliases={
                n: list(shapes).index(name) for n, name in enumerate(initial, len(operands))
            },
        )
        return tuple(call(*operands, *initial.values(), key=np.int64(key)))
