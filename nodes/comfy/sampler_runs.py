"""Keeping a whole run of a sampler, and repeating it on any model."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .compiler import without_memory_compiler

_OUR_KEYS = "weightpress_"
"""The keys of the wrappers that record start with this. A repeated run must not be recorded."""


def shared_patches(model: Any) -> dict[str, Any]:
    """The model's object patches that are only settings, so that another model can have them."""
    settings = {
        name: value
        for name, value in model.object_patches.items()
        if isinstance(value, str | int | float | torch.dtype | None)
    }
    return settings | {"model_sampling": model.get_model_object("model_sampling")}


class SamplerRun:
    """All that decided a run, apart from the model's weights. It does not keep those alive.

    The arguments after ``guider`` are those of ComfyUI's ``outer_sample``.
    """

    def __init__(
        self,
        guider: Any,
        noise: Tensor,
        latent: Tensor,
        sampler: Any,
        sigmas: Tensor,
        mask: Tensor | None = None,
        callback: object = None,
        is_quiet: bool = False,
        seed: int | None = None,
        *later_arguments: object,
        latent_shapes: Any = None,
        **later_options: object,
    ) -> None:
        sampled = guider.model_patcher
        self._guider = copy.copy(guider)
        self._guider.model_patcher = self._guider.model_options = self._guider.conds = None
        self._options, self._patches = sampled.model_options, shared_patches(sampled)
        self._wrappers, self._callbacks = sampled.wrappers, sampled.callbacks
        self._additional_models = sampled.additional_models
        self._tensors = [t if t is None else t.to("cpu", copy=True) for t in (noise, latent, mask)]
        self._sampler, self._sigmas, self._seed = sampler, sigmas.clone(), seed
        self._shapes = latent_shapes or [latent.shape]
        # Some samplers draw their noise from the global generators, and not from the seed.
        self._gpus = [sampled.load_device] if sampled.load_device.type == "cuda" else []
        self._random = torch.get_rng_state(), [torch.cuda.get_rng_state(g) for g in self._gpus]

    @without_memory_compiler()
    def repeat_on(self, model: Any) -> Tensor:
        """The finished latent. Of a model with video and audio, it is that of the video."""
        import comfy.model_management as management

        guider = copy.copy(self._guider)
        guider.model_patcher = self._with_settings(model)
        guider.model_options = guider.model_patcher.model_options
        noise, latent, mask = (t if t is None else self._unpacked(t) for t in self._tensors)

        def check_cancel(*step: object) -> None:
            management.throw_exception_if_processing_interrupted()

        arguments = noise, latent, self._sampler, self._sigmas.clone(), mask, check_cancel, True
        try:
            with torch.random.fork_rng(self._gpus):
                torch.set_rng_state(self._random[0])
                for gpu, state in zip(self._gpus, self._random[1], strict=True):
                    torch.cuda.set_rng_state(state, gpu)
                result = guider.sample(*arguments, self._seed)
        finally:
            management.unload_all_models()
        finished: Tensor = result.unbind()[0] if result.is_nested else result
        return finished.to("cpu", torch.float32)

    def _with_settings(self, model: Any) -> Any:
        """A clone of the model, with the settings and patches that the run was made with."""
        from comfy.model_patcher import create_model_options_clone

        model = model.clone()
        model.model_options = create_model_options_clone(self._options)
        model.wrappers, model.callbacks = _foreign(self._wrappers), _foreign(self._callbacks)
        model.additional_models = dict(self._additional_models)
        for name, value in self._patches.items():
            model.add_object_patch(name, value)
        return model

    def _unpacked(self, packed: Tensor) -> Any:
        """ComfyUI packs video and audio into one tensor before it samples. This undoes that."""
        from comfy.nested_tensor import NestedTensor
        from comfy.utils import unpack_latents

        if len(self._shapes) == 1:
            return packed.clone()
        return NestedTensor(unpack_latents(packed.clone(), self._shapes))


def _foreign(functions: Mapping[str, Mapping[Any, list[Any]]]) -> dict[str, dict[Any, list[Any]]]:
    """A copy of a model's wrappers or callbacks, without our own."""
    return {
        kind: {key: list(some) for key, some in keyed.items() if not str(key).startswith(_OUR_KEYS)}
        for kind, keyed in functions.items()
    }
