"""The headers of real-size models, taken from the classes of ComfyUI 0.33.

Each has ``tensors`` and ``metadata``. One whose loader ignores all scales also has ``refused``.
"""

import functools
import json
import lzma
import math
import struct
from pathlib import Path

FILE = Path(__file__).parents[1] / "fixtures" / "headers.json.xz"
SIZES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2}


@functools.cache
def headers():
    return json.loads(lzma.decompress(FILE.read_bytes()))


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
        file.truncate(file.tell() + offset)
    return path
