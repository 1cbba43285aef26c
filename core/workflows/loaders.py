"""The nodes whose widgets we know: above all, the loaders of stock ComfyUI and ComfyUI-GGUF."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .graph import PRIMITIVES, SWITCH

ENCODERS, LORAS = "text_encoders", "loras"


class Loader(NamedTuple):
    files: Mapping[str, str]
    """For each widget that names a file, the kind of its model folder. These come first."""
    settings: Mapping[str, str | None] = {}
    """The other widgets, in order. One with a default is absent from the loader's twin."""
    gives_model: bool = False
    """Whether its first output is the diffusion model of its file."""
    is_gguf: bool = False
    twin: str | None = None
    """The loader that does the same for the other kind of file, GGUF or safetensors."""

    @property
    def widgets(self) -> list[str]:
        return [*self.files, *self.settings]


def _encoders(count: int) -> dict[str, str]:
    return {f"clip_name{number}": ENCODERS for number in range(1, count + 1)}


_UNET, _CLIP = {"unet_name": "diffusion_models"}, {"clip_name": ENCODERS}
_CHECKPOINT, _LORA = {"ckpt_name": "checkpoints"}, {"lora_name": LORAS}
_GGUF_SETTINGS = dict.fromkeys(("dequant_dtype", "patch_dtype", "patch_on_device"))

LOADERS = {
    "UNETLoader": Loader(_UNET, {"weight_dtype": "default"}, True, twin="UnetLoaderGGUF"),
    "UnetLoaderGGUF": Loader(_UNET, {}, True, is_gguf=True, twin="UNETLoader"),
    "UnetLoaderGGUFAdvanced": Loader(_UNET, _GGUF_SETTINGS, True, is_gguf=True),
    "CheckpointLoaderSimple": Loader(_CHECKPOINT, gives_model=True),
    "ImageOnlyCheckpointLoader": Loader(_CHECKPOINT, gives_model=True),
    "unCLIPCheckpointLoader": Loader(_CHECKPOINT, gives_model=True),
    "CLIPLoader": Loader(_CLIP, {"type": None, "device": "default"}, twin="CLIPLoaderGGUF"),
    "CLIPLoaderGGUF": Loader(_CLIP, {"type": None}, is_gguf=True, twin="CLIPLoader"),
    # ComfyUI-GGUF cannot mix GGUF with stock quantized files, so these loaders have no twin.
    "DualCLIPLoader": Loader(_encoders(2), {"type": None, "device": None}),
    "TripleCLIPLoader": Loader(_encoders(3)),
    "QuadrupleCLIPLoader": Loader(_encoders(4)),
    "DualCLIPLoaderGGUF": Loader(_encoders(2), {"type": None}, is_gguf=True),
    "TripleCLIPLoaderGGUF": Loader(_encoders(3), is_gguf=True),
    "QuadrupleCLIPLoaderGGUF": Loader(_encoders(4), is_gguf=True),
    "LTXAVTextEncoderLoader": Loader({"text_encoder": ENCODERS, **_CHECKPOINT}, {"device": None}),
    "LTXVAudioVAELoader": Loader(_CHECKPOINT),
    "LoraLoader": Loader(_LORA, {"strength_model": None, "strength_clip": None}),
    "LoraLoaderModelOnly": Loader(_LORA, {"strength_model": None}),
    "VAELoader": Loader({"vae_name": "vae"}),
    "CLIPVisionLoader": Loader({"clip_name": "clip_vision"}),
    "ControlNetLoader": Loader({"control_net_name": "controlnet"}),
    "DiffControlNetLoader": Loader({"control_net_name": "controlnet"}),
    "StyleModelLoader": Loader({"style_model_name": "style_models"}),
    "ModelPatchLoader": Loader({"name": "model_patches"}),
    "AudioEncoderLoader": Loader({"audio_encoder_name": "audio_encoders"}),
    "UpscaleModelLoader": Loader({"model_name": "upscale_models"}),
    "LatentUpscaleModelLoader": Loader({"model_name": "latent_upscale_models"}),
}
LORA_LOADERS = "LoraLoader", "LoraLoaderModelOnly"

WIDGETS = {
    **{type: loader.widgets for type, loader in LOADERS.items()},
    **{type: ["value"] for type in PRIMITIVES},
    SWITCH: ["switch"],
}
"""A saved workflow has its widgets' values in this order, and often no names for them."""
