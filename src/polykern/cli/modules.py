"""Finding the kernels that a command line names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer

from polykern.errors import Error, NameNotFoundError

if TYPE_CHECKING:
    from polykern.runtime.kernel import Kernel

Source = Annotated[
    str, typer.Argument(metavar="MODULE_OR_FILE", help="Such as package.kernels or package/kernels.py.")
]
Names = Annotated[
    list[str] | None, typer.Option("--kernel", "-k", help="Only this kernel. May be given several times.")
]


def kernels_of(source: str, names: list[str] | None) -> dict[str, Kernel]:
    from polykern.runtime.bundles.building import kernels_in

    try:
        found = kernels_in(_imported(source))
    except Error:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in frames[-1:])
        raise Error(f"cannot import {source}: {type(error).__name__}: {error}{place}") from None
    if not found:
        raise NameNotFoundError(f"{source} has no kernels")
    for name in names or ():
        if name not in found:
            raise NameNotFoundError(f"{source} has no kernel {name!r}: it has {', '.join(found)}")
    return {name: found[name] for name in names or found}


def _imported(source: str) -> ModuleType:
    """A module is also sought in the current folder. A file is imported as a part of its package."""
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    sys.path.insert(0, str(root))
    if root != path.parent:
        return importlib.import_module(name)
    specification = importlib.util.spec_from_file_location(name, path)  # whatever else has that name
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    sys.modules.setdefault(name, module)
    specification.loader.exec_module(module)
    return module
