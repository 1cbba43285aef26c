"""How codes and scales become numbers."""

from .base import Format
from .nvfp4 import Nvfp4
from .scaled import Scaled

FORMATS: dict[str, Format] = {
    "fp8": Scaled("F8_E4M3"),
    "fp8-e5m2": Scaled("F8_E5M2"),
    "nvfp4": Nvfp4(),
}
"""The formats that can be asked for."""

FALLBACKS = {"nvfp4": "fp8"}
"""The next wider format, for a layer that cannot take the one asked for."""
