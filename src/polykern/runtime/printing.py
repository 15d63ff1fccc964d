"""The launch of a kernel that prints: it gets an array for its output, which is shown at its end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from polykern.compiler.printing import EMPTY_HEADER, OUTPUT_TYPE, OUTPUT_WORDS, Header, Template, text_of
from polykern.runtime import ordering, transfers
from polykern.runtime.array import allocate
from polykern.runtime.layout import contiguous
from polykern.runtime.views import View, host_view
from polykern.spec import MemoryKind

if TYPE_CHECKING:
    from polykern.runtime.arguments import Arguments
    from polykern.runtime.streams import Stream

_WORD = OUTPUT_TYPE.dtype


def _words(output: View, count: int) -> View:
    return output.moved(contiguous(_WORD, (count,)))


@contextmanager
def shown(templates: Sequence[Template], arguments: Arguments, stream: Stream) -> Iterator[None]:
    """Around a launch. What was printed before a fault is shown too."""
    layout = contiguous(_WORD, (OUTPUT_WORDS,))
    output = allocate(stream.opened.device, MemoryKind.DEVICE, layout)._polykern_view()
    transfers.copy(_words(output, Header.LENGTH), host_view(np.array(EMPTY_HEADER, _WORD)), stream)
    arguments.append(output, "the output of print")
    try:
        yield
        ordering.finish(stream, arguments)
    finally:
        if not stream.interrupted:
            _show(templates, output, stream)


def _show(templates: Sequence[Template], output: View, stream: Stream) -> None:
    header = transfers.on_host(_words(output, Header.LENGTH), stream).numpy().tolist()
    used = transfers.on_host(_words(output, min(header[Header.NEXT], header[Header.END])), stream)
    text = text_of(templates, used.numpy()[Header.LENGTH :].tolist())
    if dropped := header[Header.DROPPED]:
        text += "\n" * (not text.endswith("\n"))
        text += f"[{dropped} more calls of print were dropped: the limit is {OUTPUT_WORDS} words]\n"
    print(text, end="", flush=True)
