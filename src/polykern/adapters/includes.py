"""The user's headers that some C source includes, on which its binary depends."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from polykern.adapters.compilers import Source

_INCLUDE = re.compile(
    rb'#[ \t]*include(?:_next)?\b[ \t]*(?:["<]([^">\n]+))?|__has_include\s*\(\s*["<]([^">\n]+)'
)
# NVRTC's spellings, and Clang's.
_FOLDER_OPTIONS = "-I", "--include-path", "--include-directory", "-isystem", "-iquote", "-idirafter"
_FILE_OPTIONS = "-include", "--pre-include", "--include=", "-imacros"
_FOLDER_VARIABLES = "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"


def _values(options: Sequence[str], *names: str) -> Iterator[str]:
    """What an option is given, however that is spelled: "-Ix", "-I=x", "-I x", or "-I" and then "x"."""
    for option, following in zip(options, (*options[1:], ""), strict=False):
        for name in filter(option.startswith, names):
            yield option.removeprefix(name).lstrip("= ") or following


def user_headers(source: Source) -> list[tuple[str, str]] | None:
    """A digest of each file that an include may name, the vendor's aside; None if a macro names one."""
    folders = list(_values(source.options, *_FOLDER_OPTIONS))
    folders += (folder for name in _FOLDER_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep))
    first = "".join(f'#include "{name}"\n' for name in _values(source.options, *_FILE_OPTIONS))
    pending, digests = [(".", (first + source.text).encode(errors="surrogateescape"))], {}
    while pending:
        own, text = pending.pop()
        for included, tested in _INCLUDE.findall(text):
            if not (name := os.fsdecode(included or tested)):
                return None
            for path in (os.path.abspath(os.path.join(folder, name)) for folder in (own, *folders)):
                if path not in digests and os.path.isfile(path) and os.access(path, os.R_OK):
                    content = Path(path).read_bytes()
                    digests[path] = hashlib.sha256(content).hexdigest()
                    pending.append((os.path.dirname(path), content))
    return sorted(digests.items())
