"""LLVM itself: text to object code or assembly, and object code into this process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from polykern.errors import InternalError
from polykern.native.builder import Module

CLEAN_UP = ("sroa", "simplify_cfg")
"""The passes that turn the builder's variables and blocks into plain SSA."""

_library_numbers = itertools.count()


@cache
def _initialize(native: bool) -> None:
    if native:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@cache
def host() -> tuple[str, str, str]:
    """This machine's triple, processor and features."""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def machine(triple: str, processor: str = "", features: str = "", level: int = 2) -> Any:
    """An LLVM target machine; `level` is the code generator's optimization level."""
    _initialize(triple == host()[0])
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, level, reloc="pic", codemodel="small")


def optimized(module: Module | str, target: Any, passes: Sequence[str] | int = CLEAN_UP) -> Any:
    """Parse a module, then run the named passes, or the standard pipeline of this level.

    `target.emit_object` and `target.emit_assembly` take the result.
    """
    try:
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        parsed.verify()
    except RuntimeError as error:
        raise InternalError(f"polykern generated invalid LLVM IR: {error}") from None
    parsed.triple = target.triple
    parsed.data_layout = str(target.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=passes if isinstance(passes, int) else 2)
    builder = llvm.create_pass_builder(target, tuning)
    if isinstance(passes, int):
        manager = builder.getModulePassManager()
    else:
        manager = llvm.create_new_module_pass_manager()
        for name in passes:
            getattr(manager, f"add_{name}_pass")()
    manager.run(parsed, builder)
    return parsed


@cache
def _jit() -> Any:
    _initialize(True)
    # The older linker maps each section apart, and aborts if two land more than 2 GiB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Object code linked into this process, until this object is collected.

    It may call what the process exports, such as libc and Python's C API, and the `imports`.
    """

    def __init__(
        self, image: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        self._tracker = builder.link(_jit(), f"polykern{next(_library_numbers)}")
        self._found: dict[str, Any] = {}  # Dropping any of these would unload the code.

    def __getitem__(self, name: str) -> int:
        """The address of an export."""
        return int(self._tracker[name])

    def find(self, name: str) -> int:
        """The address of any global symbol; `RuntimeError` if there is none or the code does not link."""
        if name not in self._found:
            self._found[name] = _jit().lookup(self._tracker.name, name)
        return int(self._found[name][name])
