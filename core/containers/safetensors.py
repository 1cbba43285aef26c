"""Reading and writing safetensors files.

A file is the header's length in 8 bytes, the header as JSON padded with spaces, and then the
tensors' data with no gaps.

Every header that we accept, the safetensors library must accept too. There are two exceptions,
which we never write: unknown fields in a tensor's entry, and bytes after the last tensor. Unlike
the library, we refuse a repeated key. ``python tests/support/fuzz.py 3600`` tests this, and that
damaged declarations, indexes, configs, artefacts and recipes raise only our own errors.
"""

from __future__ import annotations

import inspect
import io
import json
import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..base import limits
from ..base.dtypes import BITS, Shape, byte_count
from ..base.errors import DOWNLOAD_AGAIN, Finding, Message, WeightpressError, explained
from ..base.text import brief
from ..disk.documents import parse_json, wrong_download
from ..disk.reader import InputFile, Reader
from ..disk.staging import staging
from ..disk.tensors import FileTensor, Tensor
from .base import ContainerFile, Header

SUFFIXES = (".safetensors", ".sft")
ALIGNMENT = 256
METADATA = "__metadata__"
_PIECE = 1 << 24
_as_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def read_member(path: Path) -> ContainerFile:
    """Read the header and check all of it against the file's size. No tensor data is read."""
    file = InputFile.at(path)
    start, header = _read_header(file)
    metadata = header.pop(METADATA, None)
    limits.check(len(header), limits.TENSORS, "tensors", path)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _damaged(file, "its metadata holds something other than text.")
    try:
        "".join([*header, *metadata, *metadata.values()]).encode()
    except UnicodeEncodeError:
        raise _damaged(file, "its header holds text that is not Unicode.") from None
    tensors = [(name, _tensor(file, start, name, entry)) for name, entry in header.items()]
    tensors.sort(key=lambda item: (item[1].offset, item[1].nbytes))
    end = start
    for name, tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps" if tensor.offset < end else "leaves a gap after"
            raise _damaged(file, f"its data {fault} that of the tensor before it.", name)
        end += tensor.nbytes
    if end > file.size:
        first = next(name for name, tensor in tensors if tensor.offset + tensor.nbytes > file.size)
        raise _damaged(file, f"the file is cut short here, by {end - file.size:,} bytes.", first)
    if end == file.size:
        return ContainerFile(file, dict(tensors), metadata)
    cause = f"{file.size - end:,} bytes follow the last tensor, which most loaders refuse."
    remedy = "A converted copy leaves them out. If that loads as noise, download it again."
    finding = Finding("trailing_bytes", Message(cause, remedy, path))
    return ContainerFile(file, dict(tensors), metadata, findings=(finding,))


def _read_header(file: InputFile) -> tuple[int, dict[str, Any]]:
    """Return the offset at which the data starts, and the parsed header."""
    with explained("read", file.path), file.path.open("rb") as handle:
        opening = handle.read(8)
        length = int.from_bytes(opening[:8], "little")
        if len(opening) < 8:
            raise _damaged(file, f"it has only {len(opening)} bytes: it is empty or cut short.")
        if not 0 < length <= limits.DOCUMENT_BYTES:
            cause = wrong_download(file.path)
            raise _damaged(
                file,
                cause or "it is not a safetensors file, or its header is damaged or over 100 MB.",
            )
        if 8 + length > file.size:
            raise _damaged(
                file,
                f"it is cut short inside its header, by over {8 + length - file.size:,} bytes.",
            )
        data = handle.read(length)
    try:
        return 8 + length, parse_json(data.decode(), "its header", file.path)
    except UnicodeDecodeError:
        raise _damaged(file, "its header is not UTF-8 text.") from None


def _tensor(file: InputFile, start: int, name: str, entry: Any) -> FileTensor:
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, span = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not isinstance(dtype, str) or dtype not in BITS:
        remedy = "Update weightpress. If no other program opens the file, download it again."
        raise WeightpressError(f"its dtype {brief(dtype)} is unknown.", remedy, file.path, name)
    if not isinstance(shape, list) or len(shape) > 64 or not _are_counts(shape):
        raise _damaged(file, f"its shape {brief(shape)} is not a list of sizes.", name)
    if not isinstance(span, list) or len(span) != 2 or not _are_counts(span):
        raise _damaged(file, f"its data_offsets {brief(span)} are not two positions.", name)
    if math.prod(filter(None, shape)) >= 2**61:
        raise _damaged(file, f"its shape {brief(shape)} is too large.", name)
    if math.prod(shape) * BITS[dtype] != 8 * (span[1] - span[0]):
        cause = f"{span[1] - span[0]:,} bytes are not the size of {dtype} {brief(shape)}."
        raise _damaged(file, cause, name)
    return FileTensor(sys.intern(dtype), tuple(shape), file, start + span[0])


def _are_counts(values: list[Any]) -> bool:
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def _damaged(file: InputFile, cause: str, tensor: str | None = None) -> WeightpressError:
    return WeightpressError(cause, DOWNLOAD_AGAIN, file.path, tensor)


class _Described(NamedTuple):
    """What a header needs to know about all the tensors of one dtype and shape."""

    fields: str
    size: int
    alignment: int


@lru_cache(maxsize=1024)
def _described(dtype: str, shape: Shape) -> _Described:
    size = byte_count(dtype, shape)
    fields = f'"dtype":{_as_json(dtype)},"shape":{_as_json(shape)}'
    return _Described(fields, size, math.gcd(size, ALIGNMENT))


def make_header(tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> Header:
    """Build the header for tensors that are given as (name, dtype, shape).

    Tensors whose size is a multiple of 256 bytes come first, in the given order, then multiples of
    128, and so on. So large tensors keep their order and start at multiples of 256, and every
    tensor is aligned for its dtype.
    """
    sized = [(name, _described(dtype, shape)) for name, dtype, shape in tensors]
    sized.sort(key=lambda tensor: -tensor[1].alignment)
    # The JSON is put together as text, because a dict for each tensor takes far more memory.
    members = io.StringIO()
    if metadata:
        members.write(f',"{METADATA}":{_as_json(dict(metadata))}')
    offsets, end = {}, 0
    for name, (fields, size, _) in sized:
        if name in offsets or name == METADATA:
            cause = "two tensors of the output would have this name."
            raise WeightpressError(cause, "Rename or remove one in the source.", tensor=name)
        members.write(f',{_as_json(name)}:{{{fields},"data_offsets":[{end},{end + size}]}}')
        offsets[name] = end
        end += size
    try:
        text = ("{" + members.getvalue().removeprefix(",") + "}").encode()
    except UnicodeEncodeError as error:
        cause = f"A name or metadata is not Unicode: {brief(error.object[error.start :], 40)}."
        raise WeightpressError(cause, "Change it.") from None
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > limits.DOCUMENT_BYTES:
        cause = "The output's header would pass the format's limit of 100 MB."
        raise WeightpressError(cause, "Split it with {shard_size}.")
    data = len(text).to_bytes(8, "little") + text
    for name in offsets:
        offsets[name] += len(data)
    return Header(data, offsets, len(data) + end)


def verify(staged: Path, final: Path, header: Header) -> None:
    """Check that the safetensors library can open the written file and finds the same tensors."""
    import safetensors

    # Avoid a memory map if this version allows it: on Windows, one counts against the page file.
    can_pread = "backend" in inspect.signature(safetensors.safe_open).parameters
    options = {"backend": "pread"} if can_pread else {}
    try:
        with safetensors.safe_open(staged, "numpy", **options) as file:
            fault = None if set(file.keys()) == header.offsets.keys() else "it finds other tensors"
    except (safetensors.SafetensorError, OSError, MemoryError) as error:
        fault = str(error)
    if fault:
        cause = f"the safetensors library cannot open the result ({fault})."
        raise WeightpressError(cause, "Update the safetensors package, and check the disk.", final)


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """Write tensors that need no converting. The file gets its name only when it is complete."""
    header = make_header(((name, t.dtype, t.shape) for name, t in tensors.items()), metadata)
    with staging([path]) as area, closing(Reader()) as reader:
        area.make_room(header.file_size)
        with area.create(path) as sink:
            sink.write(0, header.data)
            for name, offset in header.offsets.items():
                size = tensors[name].nbytes
                for start in range(0, size, _PIECE):
                    with reader.borrowing():
                        piece = tensors[name].read(start, min(start + _PIECE, size), reader)
                        sink.write(offset + start, piece)
        verify(area.path_of(path), path, header)
        area.commit()
