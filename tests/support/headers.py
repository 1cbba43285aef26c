"""The headers of real-size models, taken from the classes of ComfyUI 0.33.

Each has ``tensors`` and ``metadata``. One whose loader ignores all scales also has ``refused``.
"""

import ctypes
import functools
import json
import lzma
import math
import os
import struct
from pathlib import Path

FILE = Path(__file__).parents[1] / "fixtures" / "headers.json.xz"
SIZES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2}


@functools.cache
def headers():
    return json.loads(lzma.decompress(FILE.read_bytes()))


def extend_sparsely(file, size):
    """Lengthen an open file with zeros that take no room. On Windows, ``truncate`` writes them."""
    if os.name == "nt":
        import msvcrt

        handle, set_sparse = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), 0x900C4
        returned = ctypes.byref(ctypes.c_ulong())
        ctypes.windll.kernel32.DeviceIoControl(handle, set_sparse, None, 0, None, 0, returned, None)
    if size > file.seek(0, os.SEEK_END):
        file.seek(size - 1)
        file.write(b"\0")


def write_header(path, header):
    """A safetensors file with no weights. It is sparse, so it takes no room on the disk."""
    table, offset = {"__metadata__": header.get("metadata", {})}, 0
    for name, (dtype, shape) in header["tensors"].items():
        end = offset + math.prod(shape) * SIZES.get(dtype, 1)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(table).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        extend_sparsely(file, file.tell() + offset)
    return path
