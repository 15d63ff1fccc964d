"""Bytes kept on disk between processes: the private, bounded folder under the kernel cache and routines.

An entry is a checksummed file that appears atomically, so a reader finds all of it or misses. A folder that
cannot be used makes every read a miss, at the price of one warning.
"""

from __future__ import annotations

import hashlib
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import BinaryIO

import llvmlite

LIMIT_BYTES = 256 << 20

_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LEDGER = "ledger"  # grows by a byte for each block written since the folder was last trimmed
_PACKAGE = os.path.dirname(__file__)
_warned = False


def read(*key: object) -> bytes | None:
    """What this same polykern and llvmlite stored under a key, whose `repr` must identify it."""
    with suppress(OSError), _folder() as folder:
        name = _name(key)
        with _open(folder, name, "rb") as file:
            _check_private(file.fileno(), name)  # The folder may once have been open to others.
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(name, content):
            with suppress(OSError):
                os.utime(name, dir_fd=folder)
            return content
    return None


def write(content: bytes, *key: object) -> None:
    """Store an entry, replacing any other under that key."""
    global _warned
    try:
        # Once the package has changed under a running process, nobody knows which version made this.
        if _hash_source() == _fingerprint():
            with _folder() as folder:
                _make_room(folder, _CHECKSUM_BYTES + len(content))
                _publish(folder, _name(key), content)
    except OSError as error:
        if not _warned:
            _warned = True
            warnings.warn(
                f"polykern cannot keep compiled code between runs ({error}); "
                "set POLYKERN_CACHE_DIR to a folder that you can write",
                RuntimeWarning,
                stacklevel=2,
            )


def location() -> str:
    """The folder of entries. It is this user's own, whoever else shares the cache folder around it."""
    root = os.path.expanduser(os.environ.get("POLYKERN_CACHE_DIR", ""))
    if not root:
        import platformdirs

        with suppress(RuntimeError):
            root = platformdirs.user_cache_dir("polykern")
    if not root or root.startswith("~"):
        raise OSError("there is no home folder")
    return os.path.join(root, f"user-{os.geteuid()}")


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    sizes = []
    with _folder() as folder:
        for name in set(os.listdir(folder)) - {_LEDGER}:
            with suppress(FileNotFoundError):
                sizes.append(os.stat(name, dir_fd=folder).st_size)
    return len(sizes), sum(sizes)


def clear() -> None:
    with _folder() as folder:
        for name in os.listdir(folder):
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


@contextmanager
def _folder() -> Iterator[int]:
    """The folder as a descriptor, so that the one that was checked is the one that is used."""
    path = location()
    os.makedirs(path, 0o700, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _check_private(folder, path)
        yield folder
    finally:
        os.close(folder)


def _check_private(descriptor: int, path: str) -> None:
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"another user can write to {path}")


def _open(folder: int, name: str, mode: str) -> BinaryIO:
    return open(name, mode, opener=partial(os.open, mode=0o600, dir_fd=folder))  # type: ignore[return-value]


def _publish(folder: int, name: str, content: bytes) -> None:
    draft = f"draft-{os.urandom(8).hex()}"
    try:
        with _open(folder, draft, "xb") as file:
            file.write(_checksum(name, content) + content)
        with suppress(FileNotFoundError):  # another process has trimmed it away already
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)


def _make_room(folder: int, nbytes: int) -> None:
    """Each time that an eighth of the limit has been written, drop the least recently used entries."""
    allowance = LIMIT_BYTES // _BLOCK_BYTES // 8
    with _open(folder, _LEDGER, "ab") as ledger:
        ledger.write(bytes(_blocks(nbytes)))
        if ledger.tell() <= allowance:
            return
        ledger.truncate(0)
    entries = []
    for name in set(os.listdir(folder)) - {_LEDGER}:
        with suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=folder)
            entries.append((status.st_mtime_ns, _blocks(status.st_size), name))
    kept = _blocks(nbytes)
    for _, blocks, name in sorted(entries, reverse=True):
        kept += blocks
        if kept > 7 * allowance:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _name(key: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii((_fingerprint(), llvmlite.__version__, key)).encode()).hexdigest()


@cache
def _fingerprint() -> bytes:
    return _hash_source()


def _hash_source() -> bytes:
    return hashlib.sha256(ascii(sorted(_source_files(_PACKAGE))).encode()).digest()


def _source_files(folder: str) -> Iterator[tuple[str, int, int, int]]:
    """Each file's identity. Installers and images reset its modification time, but cannot its change time."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".pyc")) and not entry.name.startswith("."):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _source_files(entry.path)
