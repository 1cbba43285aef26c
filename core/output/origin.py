"""An output's origin: a hash, in its metadata, of everything that decided its bytes.

It has two halves, ``options:content``. The first is known from the plan. The second hashes the
source's tensors, the LoRAs and the calibration, so it is known only when those have been read.
Neither depends on a file's name, place or time, or on the backend.
"""

from __future__ import annotations

from collections.abc import Iterator

import xxhash

from ..containers.base import Header
from ..disk.tensors import Tensor
from ..weights.plan import Plan
from .files import WeightFile
from .layout import ORIGIN_KEY, UNKNOWN_ORIGIN

_REVISION = 1
"""Raise this when a mended encoder writes other values, so that older files count as stale."""


def origin_span(header: Header) -> slice:
    """Where the origin lies in the header's bytes."""
    start = header.data.index(UNKNOWN_ORIGIN.encode(), header.data.index(ORIGIN_KEY.encode()))
    return slice(start, start + len(UNKNOWN_ORIGIN))


def options_digest(file: WeightFile, plan: Plan) -> str:
    strengths = [lora.strength for lora in plan.loras]
    digest = xxhash.xxh3_128(ascii((_REVISION, strengths)).encode() + file.header.data)
    for entry in file.entries:
        digest.update(ascii(entry.weight.fingerprint).encode())
    return digest.hexdigest()


def content_of(file: WeightFile, plan: Plan) -> Iterator[Tensor]:
    """The tensors that the second half of the origin hashes."""
    for entry in file.entries:
        yield from entry.weight.source_tensors
        yield from entry.extras.values()
    for lora in plan.loras:
        yield from lora.files
