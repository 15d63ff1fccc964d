"""Libraries that polykern works with and does not depend on."""

from __future__ import annotations

import importlib
from typing import Any

from polykern.errors import MissingPackageError


def library(module: str, feature: str, requirement: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(f"{feature} needs {module}: pip install {requirement}") from error
