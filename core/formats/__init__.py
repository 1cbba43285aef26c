"""Formats: how a weight's values are encoded as codes and scales, and decoded again.

Rounding is to nearest, with ties to even, and saturates. A row that fits in float16 is clipped
where rounding would take it beyond that range.

The effort ``best`` always tries the plain choice of ``fast`` too. NVFP4 tries seven more scale
codes for each block, from 2 below to 6 above the plain one. W3A8 to W6A8 try the neighbouring scale
codes, and W3A8 and W4A8 also a codebook fitted to the layer. W4A4 and INT8 try clipping each row.
GGUF's types try several ranges for each group, and then the neighbouring scale codes. The FP8
formats try nothing, except that calibrated MXFP8 tries the next lower exponent.
"""

from .base import Format
from .ggml import Ggml
from .ggml_blocks import BLOCK_TYPES
from .ggml_encoder import WritableGgml
from .mixes import base_format
from .mxfp8 import Mxfp8
from .nvfp4 import Nvfp4
from .rotation import USUAL_ROTATION
from .scaled import PER_ROW, Scaled
from .w4a4 import W4a4
from .w4a8 import Grouped

FORMATS: dict[str, Format] = {
    "fp8": Scaled("F8_E4M3"),
    "fp8-e5m2": Scaled("F8_E5M2"),
    "int8": Scaled("I8", PER_ROW),
    "int8-convrot": Scaled("I8", PER_ROW, USUAL_ROTATION),
    "mxfp8": Mxfp8(),
    "nvfp4": Nvfp4(),
    "w4a8": Grouped(bits=4, codebook=True),
    "w4a4": W4a4(),
    "w6a8": Grouped(bits=6),
    "w3a8": Grouped(bits=3, codebook=True),
    "w5a8": Grouped(bits=5),
    **{name.lower(): WritableGgml.named(name) for name in BLOCK_TYPES},
}
"""The formats that can be written, by the names that users type."""


def is_gguf(name: str) -> bool:
    """Whether this is the name of one of GGUF's formats, or of a mix of them."""
    return isinstance(FORMATS.get(base_format(name)), Ggml)
