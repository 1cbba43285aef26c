"""What is known about how ComfyUI loads one model, and who found it out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..base.errors import Audience, Message
from ..probe.messages import Role

Checker = Literal["host", "table"]

TITLES = {
    "UNETLoader": "Load Diffusion Model",
    "UnetLoaderGGUF": "Unet Loader (GGUF) of the node pack ComfyUI-GGUF",
    "CLIPLoaderGGUF": "CLIPLoader (GGUF) of the node pack ComfyUI-GGUF",
    "CheckpointLoaderSimple": "Load Checkpoint",
    "CLIPLoader": "Load CLIP",
    "DualCLIPLoader": "Load CLIP (Dual)",
    "VAELoader": "Load VAE",
    "ControlNetLoader": "Load ControlNet Model",
    "ModelPatchLoader": "Load Model Patch",
    "CLIPVisionLoader": "Load CLIP Vision",
    "AudioEncoderLoader": "Load Audio Encoder",
    "StyleModelLoader": "Load Style Model",
    "GLIGENLoader": "Load GLIGEN Model",
    "LoadBackgroundRemovalModel": "Load Background Removal Model",
    "LoadMoGeModel": "Load MoGe Model",
    "UpscaleModelLoader": "Load Upscale Model",
    "LatentUpscaleModelLoader": "Load Latent Upscale Model",
    "PhotoMakerLoader": "Load PhotoMaker Model",
    "FrameInterpolationModelLoader": "Load Frame Interpolation Model",
    "OpticalFlowLoader": "Load Optical Flow Model",
}


@dataclass(frozen=True)
class Identity:
    """The node that opens a model, and what it takes the model for."""

    node: str
    model: str
    checked_by: Checker
    comfyui: str
    """The release that was asked, or in which the table's entry was seen."""
    clip_type: str | None = None
    """For a text encoder, a value of the loader's ``type`` with which the host loaded it."""

    @property
    def title(self) -> str:
        return TITLES.get(self.node, self.node)


@dataclass(frozen=True)
class Survey:
    """Which tensors of a model its loader can load quantized. Of the others, nothing is known."""

    identity: Identity
    roles: Mapping[str, Role]
    """The tensors whose scale the loader applies."""
    unscaled: Collection[str]
    """The tensors that the loader uses, but whose scale it would ignore."""
    unused: Collection[str]
    widths_read: Collection[str]
    """The tensors by whose number of columns the loader detects the model."""
    lacking: str | None = None
    """A layer or a block that the model in the table has, and this one does not."""


@dataclass(frozen=True)
class Verdict:
    """Whether a stock loader opens a file correctly."""

    verdict: Literal["loads", "wrong", "unverified"]
    reason: Message | None = None
    """Why the verdict is not ``loads``."""
    identity: Identity | None = None
    checked_by: Checker | None = None
    comfyui: str | None = None
    notes: Sequence[Message] = ()
    refuses: bool = False
    """True if the source loads and the result would not, so that the result must not be written."""

    @classmethod
    def of(
        cls,
        verdict: Literal["loads", "wrong", "unverified"],
        identity: Identity,
        reason: Message | None = None,
    ) -> Verdict:
        return cls(verdict, reason, identity, identity.checked_by, identity.comfyui)

    def text(self, audience: Audience) -> str:
        reason = self.reason.without_folder().text(audience) if self.reason else ""
        if self.verdict == "unverified":
            return f"not verified. {reason}"
        if self.identity is None:
            return f"{reason} No stock loader opens it correctly."
        opens = f"{self.identity.title}, as {self.identity.model}"
        if self.checked_by == "host":
            opens += f" (checked with your ComfyUI {self.identity.comfyui})"
        elif self.verdict == "loads":
            opens += f" (by weightpress's table of models seen in ComfyUI {self.identity.comfyui})"
        else:
            opens += " (by weightpress's table)"
        if self.verdict == "loads":
            return opens
        return f"{reason} It does not load correctly in {opens}."

    def row(self, audience: Audience) -> tuple[str, str]:
        """A line for a summary."""
        return "Loads in" if self.verdict == "loads" else "Loader", self.text(audience).strip()

    def to_dict(self, audience: Audience) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "checked_by": self.checked_by,
            "node": self.identity.node if self.identity else None,
            "model": self.identity.model if self.identity else None,
            "comfyui": self.comfyui,
            "text": self.text(audience).strip(),
        }
