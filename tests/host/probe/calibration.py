"""Nodes that look at a model while it is calibrated."""

from unittest import mock

import comfy.model_management
import comfy.sd
import folder_paths
import torch

from . import TEXT, node


@node({"model": ("MODEL",), "nonce": TEXT}, output=True)
def ProbeHooks(model, nonce):
    parts = model.model.modules()
    count = sum(
        bool(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m)) for m in parts
    )
    return {"ui": {"hooks": [count, comfy.model_management.in_training]}}


@node({"model": ("MODEL",)}, ("MODEL",))
def ProbeCancelling(model):
    """A model that presses Cancel in its first step."""

    def cancel(run, call):
        comfy.model_management.interrupt_current_processing()
        return run(call["input"], call["timestep"], **call["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(cancel)
    return (model,)


@node({"conditioning": ("CONDITIONING",), "peak": ("FLOAT", {"max": 1e9})}, ("CONDITIONING",))
def ProbeLoud(conditioning, peak):
    ((text, rest),) = conditioning
    return ([[text * (peak / text.abs().max() if peak else torch.nan), rest]],)


@node({"name": TEXT, "source": TEXT, "layer": TEXT}, output=True)
def ProbeMatmulError(name, source, layer):
    """A layer's error against its source on inputs that reach 5,000, as on an FP8 GPU."""
    with mock.patch("comfy.model_management.supports_fp8_compute", lambda device: True):
        ours, exact = (
            comfy.sd.load_diffusion_model(folder_paths.get_full_path("diffusion_models", file))
            for file in (name, source)
        )
    ours, exact = (model.model.diffusion_model.get_submodule(layer) for model in (ours, exact))
    inputs = torch.randn(32, ours.in_features, generator=torch.Generator().manual_seed(5))
    inputs *= 5000 / inputs.abs().max()
    error = (ours(inputs) - exact(inputs)).norm() / exact(inputs).norm()
    return {"ui": {"error": [error.item(), ours._full_precision_mm]}}
