"""`pk.build_bundle`."""

from __future__ import annotations

import json
import os
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polykern
from polykern.compiler import build
from polykern.compiler.frontend.tracing import nesting_limit
from polykern.compiler.ir import serial_reader, serial_writer
from polykern.errors import ArgumentTypeError, BundleError, CompileError
from polykern.runtime.bundles import container
from polykern.runtime.bundles.examples import Example, examples_of, stored_annotations
from polykern.runtime.bundles.loading import BundledKernel
from polykern.runtime.bundles.values import LIBRARIES, NoIdentityError, store_type, store_value
from polykern.runtime.bundles.variants import least_able, variants_for
from polykern.runtime.kernel import Kernel
from polykern.spec import IMAGE_ABI

if TYPE_CHECKING:
    from polykern.compiler.plan import Plan, Target

DEFAULT_TARGETS = (
    *("sse2", "avx2", "avx512", "neon", "sm_70", "sm_80"),
    *("gfx90a", "gfx942", "gfx1100", "gfx1201", "spirv", "opencl", "opencl_cpu"),
)


def build_bundle(
    kernels: types.ModuleType | Mapping[str, Kernel],
    path: str | os.PathLike[str],
    targets: Iterable[str] = DEFAULT_TARGETS,
) -> None:
    """Compile a module's kernels, or those of a mapping from names, into a file for `pk.load_bundle`.

    It needs no device. With no targets, the file holds only the portable IR.
    """
    chosen = kernels_in(kernels) if isinstance(kernels, types.ModuleType) else kernels
    if not isinstance(chosen, Mapping) or not all(
        type(n) is str and _has_source(k) for n, k in chosen.items()
    ):
        raise ArgumentTypeError(
            "a bundle is built from a module, or a mapping of names to @pk.kernel functions"
        )
    if not chosen:
        raise BundleError(f"{getattr(kernels, '__name__', 'the mapping')} has no kernels")
    names = [targets] if isinstance(targets, str) else targets
    writer = _Writer(list(dict.fromkeys(map(build.named_target, names))))
    stored = {kernel: writer.kernel(kernel) for kernel in dict.fromkeys(chosen.values())}
    index = {
        "writer": polykern.__version__,
        "abi": IMAGE_ABI,
        "kernels": {name: stored[kernel] for name, kernel in chosen.items()},
    }
    _replace(Path(path), container.pack([container.encoded(index), *writer.sections]))


def kernels_in(module: types.ModuleType) -> dict[str, Kernel]:
    return {name: value for name, value in vars(module).items() if _has_source(value)}


def _has_source(value: object) -> bool:
    return isinstance(value, Kernel) and not isinstance(value, BundledKernel)


def _replace(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, whole. A device such as /dev/stdout is only written."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _short_name(file: str) -> str:
    """A source file as its package names it, so that a bundle does not depend on where it was built."""
    path = Path(file)
    roots = [root for root in (Path(entry).absolute() for entry in sys.path) if path.is_relative_to(root)]
    return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix() if roots else path.name


def _stored(plan: Plan) -> bytes:
    """Defaults are left out, so a release that lacks a field reads every plan that does without it."""
    defaults = plan._field_defaults.items()
    fields = plan._asdict() | {"sites": [site[:-1] for site in plan.sites]}  # No bundled kernel is fused.
    return container.encoded(
        {field: value for field, value in fields.items() if (field, value) not in defaults}
    )


class _Writer:
    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        self.sections: dict[bytes, int] = {}

    def section(self, content: bytes) -> int:
        return self.sections.setdefault(content, 1 + len(self.sections))

    def kernel(self, kernel: Kernel) -> dict[str, Any]:
        alike: dict[bytes, list[Example]] = {}
        try:
            defaults = [store_value(default) for default in kernel._dispatcher._defaults]
            for example in examples_of(kernel):
                rank, arguments, local_size = example.trace.signature
                head = {"rank": rank, "arguments": list(map(store_type, arguments)), "local_size": local_size}
                alike.setdefault(container.encoded(head), []).append(example)
        except NoIdentityError as error:
            raise BundleError(
                f"kernel {kernel.__name__} cannot be bundled with the constant or default "
                f"{error.args[0]!r:.80}. Those can be numbers, strings, None, dtypes, tuples, and functions "
                f"of {', '.join(LIBRARIES)}: let the kernel read anything else from a global or a closure"
            ) from None
        return {
            "name": kernel.__name__,
            "parameters": stored_annotations(kernel),
            "defaults": defaults,
            "signatures": [json.loads(head) | self.code(examples) for head, examples in alike.items()],
        }

    def code(self, examples: Sequence[Example]) -> dict[str, Any]:
        """The images are compiled from the IR as it is read back, so each bundle's IR is known to serve."""
        trace = examples[0].trace
        if trace.prints or trace.breakpoint:
            raise CompileError(
                f"kernel {trace.kernel.name} cannot be bundled, since it calls "
                + ("breakpoint()" if trace.breakpoint else "print(), whose formatting is Python code"),
                trace.breakpoint,
            )
        try:
            with nesting_limit():
                stored = container.encoded(serial_writer.write(trace.kernel, trace.signature, _short_name))
                trace = trace._replace(kernel=serial_reader.read(json.loads(stored), trace.signature))
        except ValueError as error:
            raise BundleError(f"kernel {trace.kernel.name} cannot be bundled: {error}") from None
        images = [
            {
                "target": [target.name, target.processor, target.features, target.triple],
                "variants": [
                    [self.section(_stored(variant.plan)), self.section(variant.image)]
                    for variant in variants_for(trace, target, examples)
                ],
            }
            for target in (least_able(trace, target) for target in self.targets)
        ]
        return {"ir": self.section(stored), "images": images}
