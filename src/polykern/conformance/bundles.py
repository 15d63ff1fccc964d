"""Kernels that were compiled ahead of time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import polykern as pk
from polykern.compiler.build import named_target
from polykern.conformance.fixtures import LENGTH, full, gather, numbers
from polykern.conformance.harness import MissingFeatureError, case, equal, raises
from polykern.runtime.bundles.targets import best, label


@contextmanager
def _built(device: pk.Device, targets: Sequence[str]) -> Iterator[Path]:
    if device.info.target.is_source:
        raise MissingFeatureError("kernels that run without their source")
    kernel = pk.kernel(gather.__wrapped__)
    kernel.example(LENGTH, numbers(LENGTH), numbers(LENGTH), 0)
    with TemporaryDirectory() as folder:
        pk.build_bundle({"gather": kernel}, path := Path(folder, "kernels.pkb"), targets)
        yield path


def _check(device: pk.Device, path: Path) -> None:
    bundled, x = pk.load_bundle(path).gather, full(device, 0)
    bundled.launch(LENGTH, x, numbers(9), 7)
    equal(x, 7)
    with raises(IndexError, "kernel gather"):
        bundled.launch(LENGTH, x, numbers(9), 9)
    with raises(TypeError, "was not built for"):
        bundled.launch(LENGTH, x, np.zeros(9, np.int8), 0)


def _target_name(device: pk.Device) -> str:
    target = device.info.target
    for name in target.name, label(target):
        with suppress(pk.ArgumentValueError):
            if best([named_target(name)], target):
                return name
    raise MissingFeatureError("a target that bundles can name")


@case
def stored_images_run_with_compiling_forbidden(device: pk.Device) -> None:
    full(device, 0)  # A fill is a kernel too.
    with _built(device, [_target_name(device)]) as path, pk.forbid_compiling():
        _check(device, path)


@case
def the_portable_ir_serves_where_no_image_does(device: pk.Device) -> None:
    with _built(device, []) as path:
        _check(device, path)


@case
def a_damaged_bundle_is_refused(device: pk.Device) -> None:
    with _built(device, []) as path:
        whole = path.read_bytes()
        for damaged in b"garbage", whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]:
            path.write_bytes(damaged)
            with raises(pk.BundleError, "kernels.pkb"):
                pk.load_bundle(path)
