"""Modules: built from SPIR-V once and then kept on disk, or loaded from a native binary."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from ctypes import c_char_p, c_void_p

from polykern import store
from polykern.adapters.interface import Image
from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Ze
from polykern.adapters.level_zero.devices import Device
from polykern.adapters.level_zero.loader import Loader
from polykern.adapters.slots import Slot
from polykern.compiler.plan import Ability, Target
from polykern.errors import BinaryError, DriverError, OutOfMemoryError
from polykern.spec import ImageFormat

_SYMBOL_HOLDER = b"Intel_Symbol_Table_Void_Program"  # a kernel that Intel's compiler adds


def build_flags(target: Target) -> str:
    """Offsets of 64 bits, symbols for variables, and the division that the target counts on."""
    exact = " -ze-fp32-correctly-rounded-divide-sqrt" if target.has(Ability.EXACT_DIVISION) else ""
    return f"-ze-opt-greater-than-4GB-buffer-required -ze-take-global-address{exact}"


class Modules:
    def __init__(self, loader: Loader, device: Device, context: int) -> None:
        self._loader, self._device, self._context = loader, device, context
        self._flags = build_flags(device.info.target).encode()

    def load(self, image: Image) -> int:
        if image.format is ImageFormat.LEVEL_ZERO_NATIVE:
            return self._create(Ze.MODULE_FORMAT_NATIVE, image.data, image.name)
        if image.format is not ImageFormat.SPIRV:
            raise BinaryError(f"Level Zero cannot load a {image.format.name} image")
        key = "level_zero", self._device.identity, self._flags, hashlib.sha256(image.data).digest()
        if built := store.read(*key):
            with suppress(BinaryError):
                return self._create(Ze.MODULE_FORMAT_NATIVE, built, image.name)
        module = self._create(Ze.MODULE_FORMAT_IL_SPIRV, image.data, image.name)
        store.write(self.binary(module), *key)
        return module

    def binary(self, module: int) -> bytes:
        return self._loader.content("zeModuleGetNativeBinary", module)

    def kernels(self, module: int) -> dict[str, list[Slot]]:
        """The driver tells only how many parameters each has."""
        loader, found = self._loader, {}
        for name in set(loader.listed("zeModuleGetKernelNames", c_char_p, module)) - {_SYMBOL_HOLDER}:
            kernel = loader.create("zeKernelCreate", module, s.KernelDesc(pKernelName=name))
            try:
                count = loader.filled("zeKernelGetProperties", kernel, s.KernelProperties()).numKernelArgs
            finally:
                loader.status("zeKernelDestroy", kernel)
            found[name.decode(errors="replace")] = [Slot(None)] * count
        return found

    def _create(self, format: Ze, data: bytes, name: str) -> int:
        loader, module, log = self._loader, c_void_p(), c_void_p()
        wanted = s.ModuleDesc(format=format, inputSize=len(data), pInputModule=data, pBuildFlags=self._flags)
        status = loader.status("zeModuleCreate", self._context, self._device.handle, wanted, module, log)
        try:
            what = "build" if format == Ze.MODULE_FORMAT_IL_SPIRV else "load the binary of"
            self._check(status, log, f"the Level Zero driver cannot {what} {name}")
            assert module.value
            properties = loader.filled("zeModuleGetProperties", module.value, s.ModuleProperties())
            if properties.flags & Ze.MODULE_PROPERTY_FLAG_IMPORTS:
                # Linking it by itself resolves what the driver can, and names the rest.
                status = loader.status("zeModuleDynamicLink", 1, module, log := c_void_p())
                self._check(status, log, f"{name} uses functions or variables that it does not define")
        except BaseException:
            if module:  # A driver may give one even when the build fails.
                loader.status("zeModuleDestroy", module)
            raise
        return module.value

    def _check(self, status: int, log: c_void_p, what: str) -> None:
        text = b""
        if log.value:
            with suppress(DriverError):  # The validation layer may not know the log of a failure.
                text = self._loader.content("zeModuleBuildLogGetString", log.value) if status else b""
            self._loader.status("zeModuleBuildLogDestroy", log)
        if status:
            error = self._loader.error(status, what)
            kind = OutOfMemoryError if isinstance(error, OutOfMemoryError) else BinaryError
            raise kind(f"{error}\n{text.decode(errors='replace')}".strip("\0\n "))
