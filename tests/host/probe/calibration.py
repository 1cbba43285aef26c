"""Nodes that look at a model while it is calibrated."""

import gc
from unittest import mock

import comfy.cli_args
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.ops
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


@node({"conditioning": ("CONDITIONING",), "seed": ("INT", {})}, ("CONDITIONING",))
def ProbePrompt(conditioning, seed):
    ((text, rest),) = conditioning
    random = torch.Generator().manual_seed(1000 + seed)
    return ([[torch.randn(text.shape, generator=random), rest]],)


@node({"model": ("MODEL",), "on": ("BOOLEAN", {})}, ("MODEL",))
def ProbeOffloading(model, on):
    """Streams every weight through one buffer, as ComfyUI does for a model that is offloaded."""
    model, buffer = model.clone(), torch.empty(1 << 20)

    def stream(weight):
        return buffer[: weight.numel()].view(weight.shape).copy_(weight)

    for name, part in model.model.named_modules():
        if on and hasattr(part, "in_features"):
            model.add_weight_wrapper(f"{name}.weight", stream)
    return (model,)


@node({"nonce": TEXT}, output=True)
def ProbeLeftovers(nonce):
    """The number of models in memory, and whether ComfyUI's fused layer is its own."""
    gc.collect()
    models = sum(issubclass(type(one), comfy.model_base.BaseModel) for one in gc.get_objects())
    return {"ui": {"left": [models, hasattr(comfy.ops.linear_input_act, "__code__")]}}


@node({"checkpoint": ("WEIGHTPRESS_CHECKPOINT",), "how": TEXT}, ("WEIGHTPRESS_CHECKPOINT",))
def ProbeTrouble(checkpoint, how):
    """Makes the first quantized layer that runs press Cancel, or run out of memory."""

    def hook(module, arguments):
        if hasattr(getattr(module, "weight", None), "_qdata"):
            handle.remove()
            if how == "memory":
                torch.empty(1 << 60, dtype=torch.uint8)
            comfy.model_management.interrupt_current_processing()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)
    return (checkpoint,)


@node({"model": ("MODEL",)}, ("MODEL",))
def ProbeCaching(model):
    """Adds a patch that keeps its first input until cleanup, as a cache of keys does."""

    class Cache:
        image = None

        def __call__(self, state):
            self.image = state["img"] if self.image is None else self.image
            return state | {"img": state["img"] + self.image}

        def cleanup(self):
            self.image = None

    model = model.clone()
    model.set_model_patch(Cache(), "post_input")
    model.set_model_compute_dtype(torch.bfloat16)
    return (model,)


@node({"model": ("MODEL",)}, ("MODEL",))
def ProbeCompiled(model):
    """Imitates the memory compiler of newer releases: a call inside it fails, a probe's too."""

    def check(state):
        if not getattr(comfy.cli_args.args, "disable_comfy_compiler", False):
            raise RuntimeError("The memory compiler is on.")
        return state

    model = model.clone()
    model.set_model_patch(check, "post_input")
    return (model,)


@node({"model": ("MODEL",)}, ("MODEL",))
def ProbeDeferredPatches(model):
    """A copy of the model whose LoRAs lie beside the weights, as they do under dynamic VRAM."""
    load, arguments = model.cached_patcher_init
    copy = load(*arguments)
    for key in model.patches:
        layer = copy.model.get_submodule(key.removesuffix(".weight"))
        layer.weight_lowvram_function = comfy.model_patcher.LowVramPatch(key, model.patches)
    return (copy,)
