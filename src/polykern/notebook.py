"""What IPython and Jupyter need: the text of magics, short tracebacks, and `%autoreload`.

It is imported only where IPython is running.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
_MAGIC_CALLS = {"run_cell_magic", "run_line_magic"}
_RELOADER = "IPython.extensions.autoreload"


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def magic_texts() -> Iterator[list[str]]:
    """The lines of the code given to each magic so far, the latest first. `%%time` and its like keep none."""
    if _shell():
        for entry in reversed(list(linecache.cache.values())):
            # A cell has no time of modification, unlike a file.
            if len(entry) == 4 and entry[1] is None:
                yield from _within_magics("".join(entry[2]))


def _within_magics(code: str) -> Iterator[list[str]]:
    """IPython turns a magic into a call whose last argument is the magic's text."""
    try:
        nodes = list(ast.walk(ast.parse(code))) if "get_ipython()" in code else []
    except SyntaxError:
        return
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr=method), [*_, ast.Constant(str(text))]) if (
                method in _MAGIC_CALLS
            ):
                inner = _shell().transform_cell(text)
                yield re.findall(r".*\n|.+", inner)
                yield from _within_magics(inner)


def render_traceback(error: BaseException, *, whole: bool) -> list[str]:
    """As IPython shows any error, less polykern's own frames, and with cells named as it names them."""
    shell, frames = _shell(), []
    traceback = error.__traceback__
    while traceback:
        if whole or not traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            frames.append(traceback)
        traceback = traceback.tb_next
    for kept in reversed(frames):
        traceback = TracebackType(traceback, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)

    def named(place: re.Match[str]) -> str:
        return " ".join(shell.compile.format_code_name(place[1]) or [place[0]])

    parts = shell.InteractiveTB.structured_traceback(type(error), error, traceback)
    return [re.sub(r'File "(.+?)"(?=, line \d)', named, part) for part in parts]


def follow_reloads() -> None:
    """`%autoreload` updates the functions that were imported from a module. Have it update kernels too."""
    rules = getattr(sys.modules.get(_RELOADER), "UPDATE_RULES", [])
    if (rule := (_is_reloadable, _reload)) not in rules:
        rules.append(rule)


def _is_reloadable(old: object, new: object) -> bool:
    return type(old) is type(new) and hasattr(type(old), "_polykern_become") and hasattr(old, "__wrapped__")


def _reload(old: Any, new: Any) -> None:
    if old is not new:
        sys.modules[_RELOADER].update_generic(old.__wrapped__, new.__wrapped__)
        old._polykern_become(new)
