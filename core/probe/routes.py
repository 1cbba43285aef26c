"""ComfyUI's loader nodes, and how to call what each of them calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

FILE, COMPANION = "model.safetensors", "companion.safetensors"
"""The paths that the loaders are given. The companion is a second, unquantized text encoder."""


class Node(NamedTuple):
    folder: str
    """The model folder whose files it lists."""
    module: str
    call: Callable[..., object]
    """Takes that module, and for a text encoder also the ``type`` input."""


def _text_encoder(*paths: str) -> Callable[[Any, str], object]:
    return lambda sd, kind: sd.load_clip(list(paths), clip_type=sd.CLIPType[kind.upper()])


def _extra(folder: str, module: str, node: str) -> dict[str, Node]:
    """A node of ``comfy_extras`` that does its own loading."""

    def call(nodes: Any) -> object:
        instance = getattr(nodes, node)()
        load = getattr(instance, "execute", None) or getattr(instance, instance.FUNCTION)
        return load(FILE)[0]

    return {node: Node(folder, f"comfy_extras.{module}", call)}


NODES = {
    "UNETLoader": Node("diffusion_models", "comfy.sd", lambda sd: sd.load_diffusion_model(FILE)),
    "CheckpointLoaderSimple": Node(
        "checkpoints", "comfy.sd", lambda sd: sd.load_checkpoint_guess_config(FILE)
    ),
    "CLIPLoader": Node("text_encoders", "comfy.sd", _text_encoder(FILE)),
    # This loader may look for scales in its first file alone, so ours is tried as the second.
    "DualCLIPLoader": Node("text_encoders", "comfy.sd", _text_encoder(COMPANION, FILE)),
    "VAELoader": Node("vae", "comfy.sd", lambda sd: sd.load_vae_patcher(FILE)),
    "ControlNetLoader": Node("controlnet", "comfy.controlnet", lambda m: m.load_controlnet(FILE)),
    **_extra("model_patches", "nodes_model_patch", "ModelPatchLoader"),
    "CLIPVisionLoader": Node("clip_vision", "comfy.clip_vision", lambda m: m.load(FILE)),
    "AudioEncoderLoader": Node(
        "audio_encoders",
        "comfy.audio_encoders.audio_encoders",
        lambda m: m.load_audio_encoder_from_sd(m.comfy.utils.load_torch_file(FILE)),
    ),
    "StyleModelLoader": Node("style_models", "comfy.sd", lambda sd: sd.load_style_model(FILE)),
    "GLIGENLoader": Node("gligen", "comfy.sd", lambda sd: sd.load_gligen(FILE)),
    "LoadBackgroundRemovalModel": Node(
        "background_removal", "comfy.bg_removal_model", lambda m: m.load(FILE)
    ),
    "LoadMoGeModel": Node(
        "geometry_estimation",
        "comfy.ldm.moge.model",
        lambda m: m.MoGeModel(m.comfy.utils.load_torch_file(FILE)),
    ),
    **_extra("upscale_models", "nodes_upscale_model", "UpscaleModelLoader"),
    **_extra("latent_upscale_models", "nodes_hunyuan", "LatentUpscaleModelLoader"),
    **_extra("photomaker", "nodes_photomaker", "PhotoMakerLoader"),
    **_extra("frame_interpolation", "nodes_frame_interpolation", "FrameInterpolationModelLoader"),
    **_extra("optical_flow", "nodes_void", "OpticalFlowLoader"),
}
"""By node id, in the order in which they are tried."""
TEXT_ENCODER_NODES = ("CLIPLoader", "DualCLIPLoader")
