"""Building source with an adapter's compiler: once for callers that ask together, and kept on disk."""

from __future__ import annotations

import json
import os
import threading
import weakref
from typing import TYPE_CHECKING

from polykern import store
from polykern.adapters.compilers import Built, Compiler, Source
from polykern.compiler import permission
from polykern.errors import ArgumentValueError, BuildError, CompileError
from polykern.runtime.devices import observed

if TYPE_CHECKING:
    from polykern.runtime.devices import OpenDevice


class _Job:
    """One build. The first thread to take its lock does it, and those that were waiting share the outcome."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.outcome: Built | BuildError | None = None


_jobs: weakref.WeakValueDictionary[str, _Job] = weakref.WeakValueDictionary()
_finding = threading.Lock()


def _forget_jobs() -> None:
    """In a forked child, where no thread will finish them."""
    _jobs.clear()
    _finding.release()


os.register_at_fork(before=_finding.acquire, after_in_parent=_finding.release, after_in_child=_forget_jobs)


def build(opened: OpenDevice, language: str | None, source: Source) -> Built:
    """The binary of some source, in a language that the device offers; by default its first."""
    offered = opened.context.languages()
    chosen = next(iter(offered), None) if language is None else language
    if not isinstance(chosen, str) or chosen not in offered:
        raise ArgumentValueError(
            f"{opened.device} builds {' and '.join(map(repr, offered)) or 'no source'}"
            + (f", so not {language!r}" if language else "")
            + ("" if offered else ": load a compiled binary with pk.Program.from_binary")
        )
    compiler = offered[chosen]()
    if (identity := compiler.identity(source)) is None:
        return _compile(opened, compiler, source)
    key = ascii((chosen, source, identity))
    with _finding:
        job = _jobs.setdefault(key, _Job())
    with job.lock:
        job.outcome = job.outcome or _read(key)
        if job.outcome is None:
            try:
                job.outcome = _compile(opened, compiler, source)
            except BuildError as error:
                job.outcome = BuildError(*error.args)
            else:
                if compiler.identity(source) == identity:  # A header may have been edited meanwhile.
                    _write(key, job.outcome)
    if isinstance(job.outcome, BuildError):
        raise BuildError(*job.outcome.args)
    return job.outcome


def _compile(opened: OpenDevice, compiler: Compiler, source: Source) -> Built:
    if cause := permission.forbidden_by():
        raise CompileError(f"the source would have to be compiled, and {cause} forbids that: load a binary")
    with observed("compile", opened, kernel="program"):
        return compiler.build(source)


def _read(key: str) -> Built | None:
    if (content := store.read("program", key)) is None:
        return None
    line, _, data = content.partition(b"\n")
    return Built(data, *json.loads(line))


def _write(key: str, built: Built) -> None:
    store.write(f"{json.dumps(built[1:])}\n".encode() + built.data, "program", key)
