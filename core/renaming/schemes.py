"""The list of architectures, and recognising a model that has the names of diffusers."""

from __future__ import annotations

from collections.abc import Collection

from . import minimax, one_stream, two_streams, video
from .scheme import Scheme
from .unet import unet_scheme

SCHEMES = (
    minimax.H3,
    one_stream.Z_IMAGE,
    one_stream.KREA2,
    one_stream.PIXART,
    two_streams.AURAFLOW,
    two_streams.SD3,
    two_streams.HUNYUAN_VIDEO_15,
    two_streams.HUNYUAN_VIDEO,
    two_streams.FLUX2,
    two_streams.CHROMA,
    two_streams.LONGCAT,
    two_streams.FLUX,
    video.WAN,
    video.LTX,
    video.COSMOS1,
    video.COSMOS_PREDICT2,
    video.COGVIDEOX,
)
"""The first match wins, so a derived architecture must come before the one that it is based on."""
LOADED_AS_THEY_ARE = ("Flux.1", "SD3", "Z-Image", "AuraFlow", "PixArt", "SDXL or SD1.5")
"""ComfyUI renames these models itself, which works only if they are not quantized."""
_CONTROLNET = ("controlnet_", "control_")
"""A ControlNet has its model's names, and ComfyUI's loader for it expects those of diffusers."""


def scheme_of(names: Collection[str]) -> Scheme | None:
    """The table for a model with these tensors, if they have the names of diffusers."""
    unet = unet_scheme(names) if "conv_in.weight" in names else None
    scheme = next((one for one in (*SCHEMES, unet) if one and one.applies(names)), None)
    return None if not scheme or any(name.startswith(_CONTROLNET) for name in names) else scheme
