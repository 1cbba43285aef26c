"""Hashing the content of tensors while a job reads them anyway.

A tensor is hashed in blocks of a fixed size, and its digest is the sum of theirs. So the digest
does not depend on the order or the size of the reads, or on which thread made them.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import xxhash

from ...kernels.numbers import Array
from .reader import Reader
from .tensors import Tensor

_BLOCK = 1 << 19
"""The GIL changes hands for each block, so smaller ones cost more than the hashing does."""
_BLOCKS_PER_READ = 2


@dataclass(slots=True)
class _Sum:
    tensor: Tensor
    size: int
    value: int = 0
    hashed: int = 0
    """A bit mask of the blocks that have been added to ``value``."""

    def lacks(self, blocks: range) -> bool:
        wanted = (1 << len(blocks)) - 1
        return self.hashed >> blocks.start & wanted != wanted


class Digests:
    """The digests of the tensors that were given to ``track``."""

    def __init__(self) -> None:
        # Tensors are told apart by identity, because some kinds are equal if their shapes are.
        self._sums: dict[int, _Sum] = {}
        self._lock = threading.Lock()

    def track(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._sums:
                self._sums[id(tensor)] = _Sum(tensor, tensor.nbytes)

    def add(self, tensor: Tensor, start: int, data: Array, reader: Reader) -> None:
        """Hash the blocks that begin in ``data``, which are the tensor's bytes from ``start``."""
        if (total := self._sums.get(id(tensor))) is None:
            return
        stop = start + data.nbytes
        blocks = range(-(-start // _BLOCK), -(-stop // _BLOCK))
        if not total.lacks(blocks):
            return
        view, values = data.data.cast("B"), []
        for block in blocks:
            first, last = block * _BLOCK, min((block + 1) * _BLOCK, total.size)
            if last <= stop:
                values.append(xxhash.xxh3_128_intdigest(view[first - start : last - start], block))
                continue
            with reader.borrowing():
                values.append(
                    xxhash.xxh3_128_intdigest(tensor.read(first, last, reader).data, block)
                )
        with self._lock:
            for block, value in zip(blocks, values, strict=True):
                if not total.hashed >> block & 1:
                    total.hashed |= 1 << block
                    total.value += value

    def unread(self, tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
        """The byte ranges of these tensors that have yet to be given to ``add``."""
        for tensor in tensors:
            total = self._sums[id(tensor)]
            count = -(-total.size // _BLOCK)
            if not total.lacks(range(count)):
                continue
            for first in range(0, count, _BLOCKS_PER_READ):
                blocks = range(first, min(first + _BLOCKS_PER_READ, count))
                if total.lacks(blocks):
                    yield tensor, first * _BLOCK, min(blocks.stop * _BLOCK, total.size)

    def of(self, tensors: Iterable[Tensor]) -> str:
        """Combine the digests of these tensors, in order. All their bytes must have been hashed."""
        digest = xxhash.xxh3_128()
        for tensor in tensors:
            digest.update(f"{self._sums[id(tensor)].value:x},".encode())
        return digest.hexdigest()
