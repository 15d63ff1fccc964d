"""Finding the loader and the platforms, and saying why a registered driver is not among them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from ctypes import CDLL, CFUNCTYPE, byref, c_uint32, c_void_p
from pathlib import Path

from polykern.adapters.libraries import Library
from polykern.adapters.opencl.api import LIST_PLATFORMS, OPTIONAL, REQUIRED, VENDOR, Status
from polykern.adapters.opencl.driver import Driver, name_of
from polykern.errors import DriverError

_LOADER = "libOpenCL.so.1"
_INTEL_WHEEL = "libintelocl.so"  # Its own .icd file names a folder that does not exist.
_VENDORS, _FILES = "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"


def _in_environment(name: str) -> list[str]:
    path = os.path.join(sys.prefix, "lib", name)
    return [path] if os.path.exists(path) else []


def _is_preloaded() -> bool:
    """Tools such as `oclgrind` stand in for the loader in this way."""
    return bool(os.environ.get("LD_PRELOAD")) and hasattr(CDLL(None), "clGetPlatformIDs")


def load() -> Driver:
    files = [""] if _is_preloaded() else [_LOADER, *_in_environment(_LOADER)]
    return Driver(Library("the OpenCL loader", files, REQUIRED | OPTIONAL, OPTIONAL).addresses)


def listed(ask: Callable[..., int], what: str) -> list[int]:
    """The objects that `ask(room, objects, count)` gives, as OpenCL's lists do."""
    count = c_uint32()
    status = ask(0, None, byref(count))
    if status in (Status.PLATFORM_NOT_FOUND_KHR, Status.DEVICE_NOT_FOUND) or not (status or count.value):
        return []
    objects = (c_void_p * count.value)()
    if status := status or ask(len(objects), objects, None):
        raise DriverError(f"listing {what} failed: {name_of(status)}")
    return list(filter(None, objects))


def find(driver: Driver) -> list[int]:
    """The loader's platforms; then that of Intel's wheel, whose objects any loader can dispatch."""
    found = listed(lambda *arguments: driver.result("clGetPlatformIDs", *arguments, slow=True), "platforms")
    if _FILES in os.environ:  # Khronos's loader cuts it short in place, which child processes would inherit.
        os.putenv(_FILES, os.environ[_FILES])
    for file in _unregistered():
        try:
            found += [platform for platform in _platforms_of(file) if platform not in found]
        except DriverError:
            continue  # `problems` tells of it.
    return found


def _unregistered() -> list[str]:
    is_chosen = os.environ.get(_VENDORS) or os.environ.get(_FILES) or _is_preloaded()
    return [] if is_chosen else _in_environment(_INTEL_WHEEL)


def _platforms_of(file: str) -> list[int]:
    (locate,) = Library(file, [file], VENDOR, VENDOR).functions.values() or [None]
    ((symbol, prototype),) = LIST_PLATFORMS.items()
    if not (address := locate and locate(symbol.encode())):
        raise DriverError(f"{file} is no OpenCL driver: it lacks {symbol}")
    return listed(CFUNCTYPE(*prototype)(address), f"the platforms of {file}")


def problems() -> Iterator[str]:
    """A loader passes over a broken driver in silence, so this goes through the same files."""
    for source, file in _registered():
        try:
            if not file:
                yield f"{source} names no library"
            elif not _platforms_of(file):
                yield f"{source} names {file}, which finds no platform"
        except DriverError as error:
            yield f"{source} is of no use: {error}"


def _registered() -> Iterator[tuple[str, str]]:
    """Each driver's library, and what names it."""
    usual = os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors"
    place = os.environ.get(_VENDORS) or usual
    if os.path.isdir(place):
        entries = sorted(Path(place).glob("*.icd"))
    elif place.endswith(".icd"):
        entries = [Path(usual, place) if Path(usual, place).exists() else Path(place)]
    else:
        entries = []
        if place != usual:
            yield _VENDORS, place
    for entry in entries:
        try:
            text = entry.read_bytes()
        except OSError:
            text = b""
        yield str(entry), os.fsdecode(text.partition(b"\0")[0].partition(b"\n")[0].strip())
    yield from ((_FILES, file) for file in os.environ.get(_FILES, "").split(os.pathsep) if file)
    yield from (("the package intel-opencl-rt", file) for file in _unregistered())
