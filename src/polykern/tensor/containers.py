"""The tuples, lists and dicts in which a fused function takes and returns arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from polykern.errors import ArgumentTypeError
from polykern.language.tiles import Packed
from polykern.tensor.inputs import identify
from polykern.tensor.traced import Traced, refuse

_NESTED = tuple, list, dict
_RETURNABLE = Traced, type(None), int, float, complex, str, bytes, np.generic, np.dtype, type


def _unchanging(*_: object, **__: object) -> NoReturn:
    refuse("a fused function cannot change a list or dict that it was given: change a copy, and return that")


class _List(list[Any]):
    """The function gets a copy, so its caller would miss any change."""

    append = extend = insert = pop = remove = clear = sort = reverse = _unchanging
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _unchanging

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class _Dict(dict[Any, Any]):
    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _unchanging

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def mapped(value: Any, change: Callable[[Any], Any], lists: type = list, dicts: type = dict) -> Any:
    """Change each item within any tuples, lists and dicts, which are made anew."""
    kind = type(value)
    if kind is tuple or kind is list or kind is _List:
        items = [
            mapped(each, change, lists, dicts) if isinstance(each, _NESTED) else change(each)
            for each in value
        ]
        return tuple(items) if kind is tuple else lists(items)
    if kind is dict or kind is _Dict:
        return dicts({key: mapped(each, change, lists, dicts) for key, each in value.items()})
    if kind is not Packed and isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(mapped(each, change, lists, dicts) for each in value)
    return change(value)


def as_arguments(value: Any, change: Callable[[Any], Any]) -> Any:
    return mapped(value, change, _List, _Dict)


def traced_in(returned: Any) -> list[Traced]:
    """In any other object a stand-in could not be replaced by its array."""
    items: list[Any] = []
    mapped(returned, items.append)
    for item in items:
        if not (isinstance(item, _RETURNABLE) or identify(item)):
            raise ArgumentTypeError(
                f"a fused function cannot return a {type(item).__name__}: "
                "return arrays, numbers and strings, in tuples, NamedTuples, lists or dicts"
            )
    return [item for item in items if type(item) is Traced]
