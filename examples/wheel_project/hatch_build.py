"""Compiles kernels.py into the package whenever a wheel is built, an editable one included."""

import runpy
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

import polykern as pk

BUNDLE = "src/brighten/kernels.pkb"


class BundleHook(BuildHookInterface):
    def initialize(self, version, build_data):
        names = runpy.run_path(str(Path(self.root, "kernels.py")))
        kernels = {name: value for name, value in names.items() if isinstance(value, pk.Kernel)}
        pk.build_bundle(kernels, Path(self.root, BUNDLE))
        build_data["artifacts"].append(f"/{BUNDLE}")  # Git ignores it, and so would the wheel.
