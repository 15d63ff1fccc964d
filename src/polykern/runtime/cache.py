"""The disk cache of compiled kernels: one entry holds the variants of one trace for one target."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence

from polykern import store
from polykern.compiler.plan import Plan, Target, Variant


def load_variants(digest: str, target: Target) -> list[Variant]:
    """The variants last stored for a trace's digest, in order; none on a miss."""
    content = store.read("kernel", digest, target)
    if content is None:
        return []
    entry = io.BytesIO(content)
    return [Variant(entry.read(size), Plan.from_json(plan)) for size, plan in json.loads(entry.readline())]


def store_variants(digest: str, target: Target, variants: Sequence[Variant]) -> None:
    """Replace a trace's entry: a line of JSON with the plans, then the images."""
    plans = json.dumps([(len(variant.image), variant.plan) for variant in variants])
    images = b"".join(variant.image for variant in variants)
    store.write(f"{plans}\n".encode() + images, "kernel", digest, target)
