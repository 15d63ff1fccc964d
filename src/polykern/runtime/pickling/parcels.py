"""A kernel or fused function as it travels. Its digest names all that decides what it computes."""

from __future__ import annotations

import hashlib
import sys
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime.locks import SETUP
from polykern.runtime.pickling import contents, texts

_MOST_OPENED = 256
_MOST_OPENED_BYTES = 256 << 20


class Parcel(NamedTuple):
    module: str
    name: str
    is_named: bool  # whether importing that name gives it
    python: str
    digest: str
    data: bytes
    files: tuple[str, ...]
    texts: tuple[texts.Text, ...]


_sent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_opened: OrderedDict[str, tuple[Any, int]] = OrderedDict()  # with their sizes, the latest last
_arrived_in: weakref.WeakKeyDictionary[Any, Parcel] = weakref.WeakKeyDictionary()


def digest_of(value: Any, module: str) -> str:
    return hashlib.sha256(contents.write(value, module)[0]).hexdigest()


def reduce(value: Any, function: Any) -> tuple[Any, ...]:
    """How to pickle an object that wraps a function, and has a method `_polykern_contents`."""
    if parcel := _arrived_in.get(value):
        return unpack, (*parcel,)
    module, name = function.__module__ or "", function.__qualname__
    is_named = module not in ("__main__", "__mp_main__") and contents.named(module, name) is value
    try:
        data, writer = contents.write(value, module)
    except Exception as error:
        if is_named:
            return contents.find, (module, name)
        raise ArgumentTypeError(
            f"{function.__name__} cannot be pickled, since it or a helper uses an object that cannot be: "
            f"{error}. Give it plain values, or define it in a module that the other process can import"
        ) from error
    digest = hashlib.sha256(data).hexdigest()
    with SETUP:  # as for any reading of source: two threads that parse can upset CPython 3.11
        _sent[digest] = value
        source = texts.collect(writer.functions)
    files = tuple(each.__code__.co_filename for each in writer.functions)
    python = sys.implementation.cache_tag
    return unpack, (*Parcel(module, name, is_named, python, digest, data, files, source),)


def token(reduced: tuple[Any, ...]) -> object:
    """For Dask: equal for objects that compute the same, in any process."""
    from dask.tokenize import normalize_token

    restore, fields = reduced
    return ("polykern", Parcel(*fields).digest) if restore is unpack else normalize_token(fields)


def unpack(*fields: Any) -> Any:
    """The one object that this process has for a parcel."""
    parcel = Parcel(*fields)
    if parcel.python != sys.implementation.cache_tag:
        if parcel.is_named:
            return contents.find(parcel.module, parcel.name)
        raise ArgumentValueError(
            f"{parcel.name} was pickled by {parcel.python}, and this is {sys.implementation.cache_tag}: "
            "use one version of Python throughout, or send a bundle"
        )
    with SETUP:
        if opened := _opened.get(parcel.digest):
            _opened.move_to_end(parcel.digest)
            texts.deliver(parcel.texts, ())
            _arrived_in[opened[0]] = parcel
            return opened[0]
        own = _sent.get(parcel.digest)
    with suppress(Exception):  # What it uses may have changed since, to anything.
        if own is not None and digest_of(own, parcel.module) == parcel.digest:
            return own
    value, functions, classes = contents.read(parcel.data, parcel.files)  # It may import: no lock is held.
    with SETUP:
        texts.deliver(parcel.texts, functions)
        if arrive := getattr(value, "_polykern_arrive", None):
            arrive(functions, classes)
        value = _opened.setdefault(parcel.digest, (value, len(parcel.data)))[0]
        _arrived_in[value] = parcel
        while len(_opened) > 1 and (
            len(_opened) > _MOST_OPENED or sum(size for _, size in _opened.values()) > _MOST_OPENED_BYTES
        ):
            _opened.popitem(last=False)
    return value
