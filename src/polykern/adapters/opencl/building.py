"""Building programs from source, SPIR-V and binaries. What the driver compiles is kept on disk."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import addressof, byref, c_char_p, c_size_t, c_void_p, create_string_buffer

from polykern import store
from polykern.adapters.compilers import Built, Compiler, Source
from polykern.adapters.includes import user_headers
from polykern.adapters.interface import Image
from polykern.adapters.opencl import binaries, signatures
from polykern.adapters.opencl.api import CL
from polykern.adapters.opencl.binaries import Binary, Kernels
from polykern.adapters.opencl.driver import name_of
from polykern.adapters.opencl.hardware import Hardware
from polykern.compiler.plan import Ability
from polykern.errors import ArgumentValueError, BinaryError, BuildError
from polykern.native import ptx_errata
from polykern.spec import ImageFormat

# These change what a driver makes of the same text and options.
_SETTINGS = (
    "POCL_EXTRA_BUILD_FLAGS",
    "OCLGRIND_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
)


class Builder(Compiler):
    """One device's programs. It is also the compiler of the language "opencl"."""

    def __init__(self, hardware: Hardware, context: int) -> None:
        self._hardware = hardware
        self._driver = hardware.driver
        self._context = context
        self._devices = 1, byref(c_void_p(hardware.handle))
        self._identity = hardware.identity, *map(os.environ.get, _SETTINGS)

    def identity(self, source: Source) -> object | None:
        headers = user_headers(source._replace(options=tuple(_words(source.options))))
        return None if headers is None else (self._identity, headers)

    def build(self, source: Source) -> Built:
        if source.names:
            raise ArgumentValueError("OpenCL C has no templates, so names= must be empty")
        # A driver's own cache may know a program by its text and options alone, and miss an edited header.
        stamp = hashlib.sha256(ascii(self.identity(source) or os.urandom(16)).encode()).hexdigest()[:16]
        with tempfile.TemporaryDirectory() as links:
            words = [_unspaced(word, f"{links}/{n}") for n, word in enumerate(_words(source.options))]
            options = " ".join((*words, f"-DPOLYKERN_BUILD_{stamp}"))
            try:
                return self._built(source.text, f"{options} -cl-kernel-arg-info")
            except BuildError as error:
                if "ptxas" not in error.log:
                    raise
            return self._built(source.text, options)  # NVIDIA's cannot describe a kernel without parameters.

    def _built(self, text: str, options: str) -> Built:
        program = self._from_source(text.encode(errors="surrogateescape"))
        try:
            self._build(program, options, "the OpenCL C source did not build")
            binary = Binary(self.binary_of(program), options, signatures.kernels_of(self._driver, program))
            return Built(binary.packed(), self._log(program), {})
        finally:
            self._driver.call("clReleaseProgram", program, slow=True)

    def load(self, image: Image) -> tuple[int, Kernels | None]:
        """A built program, and its kernels if they are known already."""
        try:
            if image.format is ImageFormat.OPENCL_BINARY:
                binary = binaries.unpacked(image.data)
                return self._from_binary(binary), binary.kernels
            return self._compiled(image), None
        except BuildError as error:
            raise BinaryError(str(error)) from None

    def _compiled(self, image: Image) -> int:
        info = self._hardware.info
        is_text = image.format is ImageFormat.OPENCL_C
        if not is_text and not (image.format is ImageFormat.SPIRV and self._hardware.from_il):
            shown = "SPIR-V" if image.format is ImageFormat.SPIRV else image.format.name
            raise BinaryError(f"the OpenCL driver of {info.name} takes no {shown} binary")
        exact = ["-cl-fp32-correctly-rounded-divide-sqrt"] * info.target.has(Ability.EXACT_DIVISION)
        plain = ["-cl-opt-disable"] * info.is_simulated  # Oclgrind cannot run all that its optimizer makes.
        options = " ".join(["-cl-std=CL1.2", "-w"] * is_text + exact + plain)
        key = "opencl", self._identity, options, image.data
        if stored := store.read(*key):
            with suppress(BuildError):
                return self._from_binary(Binary(stored, options))
        program = self._from_source(image.data) if is_text else self._from_il(image.data)
        with self._released_on_error(program):
            self._build(program, options, f"the OpenCL driver of {info.name} cannot build {image.name}")
            binary = self.binary_of(program)
            store.write(mended := _mended(binary) if is_text else binary, *key)
        if mended == binary:
            return program
        self._driver.call("clReleaseProgram", program, slow=True)
        return self._from_binary(Binary(mended, options))

    def _from_source(self, text: bytes) -> int:
        return self._driver.create(
            "clCreateProgramWithSource", self._context, 1, byref(c_char_p(text + b"\n")), None
        )

    def _from_il(self, data: bytes) -> int:
        assert self._hardware.from_il
        program, status = self._driver.attempt(
            self._hardware.from_il, self._context, data, len(data), slow=True
        )
        if status:
            raise BuildError(f"{self._hardware.info.name} refuses the SPIR-V binary ({name_of(status)})")
        return program

    def _from_binary(self, binary: Binary) -> int:
        refusal = f"the binary is damaged, or not for {self._hardware.info.name} and this OpenCL driver"
        data = byref(c_size_t(len(binary.data))), byref(c_char_p(binary.data)), None
        program, status = self._driver.attempt(
            "clCreateProgramWithBinary", self._context, *self._devices, *data, slow=True
        )
        if status:
            raise BuildError(f"{refusal} ({name_of(status)})")
        with self._released_on_error(program):
            self._build(program, binary.options, refusal)
        return program

    @contextmanager
    def _released_on_error(self, program: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._driver.call("clReleaseProgram", program, slow=True)
            raise

    def _build(self, program: int, options: str, failure: str) -> None:
        arguments = program, *self._devices, os.fsencode(options), None, None
        if status := self._driver.result("clBuildProgram", *arguments, slow=True):
            raise BuildError(f"{failure} ({name_of(status)}):", self._log(program))

    def _log(self, program: int) -> str:
        return self._driver.text(
            "clGetProgramBuildInfo", program, self._hardware.handle, CL.PROGRAM_BUILD_LOG
        )

    def binary_of(self, program: int) -> bytes:
        """Of this device: another library's context may have several."""
        driver = self._driver
        place = driver.numbers("clGetProgramInfo", program, CL.PROGRAM_DEVICES).index(self._hardware.handle)
        sizes = driver.numbers("clGetProgramInfo", program, CL.PROGRAM_BINARY_SIZES, slow=True)
        rooms = [create_string_buffer(size) for size in sizes]
        addresses = (c_void_p * len(rooms))(*map(addressof, rooms))
        driver.call(
            "clGetProgramInfo", program, CL.PROGRAM_BINARIES, 8 * len(rooms), addresses, None, slow=True
        )
        return rooms[place].raw


def _mended(binary: bytes) -> bytes:
    """NVIDIA's binaries are PTX, for the assembler that CUDA has."""
    is_ptx = binary.startswith(b"//") and b"\n.target sm_" in binary
    return ptx_errata.avoided(binary.decode("latin-1")).encode("latin-1") if is_ptx else binary


def _words(options: tuple[str, ...]) -> Iterator[str]:
    """The driver takes one line, which it splits at spaces: only a folder's name keeps those."""
    for option in options:
        folder = option.removeprefix("-I").strip()
        if " " in folder and os.path.isdir(folder):
            yield from ["-I"] * option.startswith("-I") + [folder]
        else:
            yield from option.split()


def _unspaced(word: str, link: str) -> str:
    """Drivers differ on quotes, so a folder with a space in its name is reached through a link."""
    if " " not in word:
        return word
    os.symlink(os.path.abspath(word), link)
    return link
