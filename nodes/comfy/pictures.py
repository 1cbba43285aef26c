"""Decoding the finished latents of a measurement, and comparing the pictures."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...core.base.errors import Message
from ...core.measuring.result import Measurement

_THUMBNAIL_SIDE = 512


def with_pictures(result: Measurement, vae: Any) -> tuple[Measurement, Tensor | None]:
    """Add each candidate's PSNR and thumbnail.

    Also returns one picture of the last run for the reference and for each candidate, at full size.
    If the VAE gives no pictures, a warning says so, and the other figures stay.
    """
    try:
        exact = [_decoded(latent, vae) for latent in result.reference_finished]
    except (RuntimeError, ValueError, IndexError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        cause = f"The VAE does not decode this model's latents to pictures ({reason})."
        warning = Message(cause, "Wire the model's own VAE, or none.")
        return replace(result, notes=[*result.notes, warning]), None
    shown, rows = [_middle(exact[-1])], []
    for row in result.candidates:
        pictures = [_decoded(latent, vae) for latent in row.finished]
        shown.append(_middle(pictures[-1]))
        psnr = None if row.finished_error is None else _psnr(exact, pictures)
        rows.append(replace(row, psnr=psnr, picture=thumbnail(shown[-1])))
    result = replace(result, candidates=rows, reference_picture=thumbnail(shown[0]))
    return result, torch.stack(shown)


def _decoded(latent: Tensor, vae: Any) -> Tensor:
    """The images of a batch, or the frames of its videos, as [count, height, width, channels]."""
    pictures: Tensor = vae.decode(latent)
    if pictures.ndim not in (4, 5) or pictures.shape[-1] not in (3, 4):
        raise ValueError(f"its output has the shape {list(pictures.shape)}")
    return pictures.flatten(0, -4).to("cpu", torch.float32).nan_to_num().clamp(0, 1)


def _middle(pictures: Tensor) -> Tensor:
    """The first frame of a video is often given, so it would show no difference."""
    return pictures[len(pictures) // 2].clone()


def _psnr(exact: Sequence[Tensor], pictures: Sequence[Tensor]) -> float | None:
    """The PSNR over all runs in dB, or None if the pictures are the same."""
    squares = [float((a - b).square().mean()) for a, b in zip(exact, pictures, strict=True)]
    return -10 * math.log10(sum(squares) / len(squares)) if any(squares) else None


def thumbnail(picture: Tensor) -> str:
    image = Image.fromarray((255 * picture[..., :3]).round().byte().numpy())
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(data := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
