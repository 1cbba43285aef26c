"""A model class that no release of ComfyUI has, and a look at what the check must not disturb."""

import sys
import threading
from unittest import mock

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch

from . import WIDTH, node


class Tomorrow(comfy.supported_models.WAN21_T2V):
    """Wan, with one layer in each block that does not come from ComfyUI's operations."""

    required_keys = ("{}blocks.0.plain.weight",)

    def get_model(self, state_dict, prefix="", device=None):
        model = super().get_model(state_dict, prefix, device)
        for block in model.diffusion_model.blocks:
            block.plain = torch.nn.Linear(WIDTH, WIDTH, device=device)
            block.register_forward_hook(lambda block, inputs, output: block.plain(output.float()))
        return model


comfy.supported_models.models.insert(0, Tomorrow)


@node({"nonce": ("STRING", {})}, output=True)
def ProbeState(nonce):
    modules = comfy.sd, comfy.utils, comfy.model_patcher, comfy.model_management, torch.nn.Module
    functions = {
        f"{m.__name__}.{k}": id(v) for m in modules for k, v in vars(m).items() if callable(v)
    }
    loaded = len(comfy.model_management.current_loaded_models)
    return {"ui": {"state": [functions, loaded, torch.get_rng_state().tolist()]}}


@node({"nonce": ("STRING", {})}, output=True)
def ProbeDrawWhileAsking(nonce):
    """Whether a sampler that uses the global generator gets its usual numbers during a check."""
    (asking,) = (m for name, m in sys.modules.items() if name.endswith(".core.probe.asking"))
    drawn = []

    def draw():
        drawn.append(torch.rand(1).item())

    def load(module):
        torch.nn.Conv1d(2, 2, 1), torch.randn(3), torch.randn_like(torch.ones(3))
        torch.nn.init.trunc_normal_(torch.ones(3)), torch.randint(5, (3,)), torch.randperm(3)
        sampler = threading.Thread(target=draw)
        sampler.start()
        sampler.join()

    torch.manual_seed(0)
    loader = asking.NODES["UNETLoader"]._replace(call=load)
    with mock.patch.dict(asking.NODES, UNETLoader=loader):
        header = {"tensors": {}, "declarations": {}, "metadata": {}}
        error = asking.Probe().load(header, "UNETLoader")["error"]
    draw()
    generator = torch.Generator().manual_seed(0)
    usual = [torch.rand(1, generator=generator).item() for _ in range(2)]
    return {"ui": {"draws": [error, drawn, usual]}}


@node({}, output=True)
def ProbeDynamicVram():
    """Turns dynamic VRAM on, as ComfyUI's ``main.py`` does if it finds an NVIDIA GPU."""
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    layer = comfy.ops.disable_weight_init.Linear(2, 2)
    return {"ui": {"has_lazy_layers": [layer.weight is None]}}
