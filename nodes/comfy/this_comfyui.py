"""What the running ComfyUI, and its GPU, can do."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from ...core.containers.base import Container
from ...core.formats import FORMATS
from ...core.hardware.gpus import CPU, Gpu, amd_gpu, apple_gpu, nvidia_gpu
from ...core.loaders.comfyui import ComfyUI
from ...core.loaders.host import Host, Probe
from ...core.weights.encoded import benefits_from_gpu
from ...core.weights.plan import Plan
from ...kernels import GPU_BYTES
from . import folders
from .check_results import with_results


def gpu() -> Gpu | None:
    """The GPU that ComfyUI samples on, with the results of its check. An unchecked CPU is None."""
    found = with_results(device())
    return None if found.name == CPU.name and not (found.speeds or found.failing) else found


def device() -> Gpu:
    """What ComfyUI samples on, and what it says of that with this torch and comfy-kitchen."""
    import comfy.model_management as management
    import torch

    chosen = management.get_torch_device()
    if chosen.type == "cpu":
        return CPU
    if chosen.type == "mps":
        found = apple_gpu("Apple GPU")
        if hasattr(management, "supports_int8_compute"):  # These releases decode INT8 there.
            found = found._replace(failing=found.failing - {"int8", "int8-convrot"})
    elif chosen.type != "cuda":
        found = Gpu(management.get_torch_device_name(chosen), frozenset())
    elif torch.version.hip:
        properties = torch.cuda.get_device_properties(chosen)
        found = amd_gpu(properties.name, properties.gcnArchName)
    else:
        found = _nvidia(torch.cuda.get_device_properties(chosen), torch.version.cuda)
    from comfy.memory_management import aimdo_enabled

    return found._replace(memory=management.get_total_memory(chosen), dynamic_vram=aimdo_enabled)


def _nvidia(properties: Any, cuda_version: str | None) -> Gpu:
    """The installed comfy-kitchen says on which GPUs each of its layouts has a kernel."""
    from comfy.quant_ops import QUANT_ALGOS, get_layout_class

    capability = properties.major, properties.minor
    has_cuda_13 = int((cuda_version or "0").partition(".")[0]) >= 13
    found = nvidia_gpu(properties.name, capability, has_cuda_13)
    too_new = set()
    for format in FORMATS.values():
        if format.support and (known := QUANT_ALGOS.get((format.declaration or {}).get("format"))):
            least = get_layout_class(known["comfy_tensor_layout"]).MIN_SM_VERSION
            if least and capability < least:
                too_new.add(format.support.matmul)
    is_unified = bool(getattr(properties, "is_integrated", False))
    return found._replace(native=found.native - too_new, is_unified=is_unified)


def make_room(plan: Plan, backend: str) -> None:
    """Ask ComfyUI's memory manager to free the VRAM that the job needs, if it uses the GPU."""
    import comfy.model_management as management

    uses_gpu = benefits_from_gpu(plan.weights.values()) if backend == "auto" else backend != "numba"
    if uses_gpu and (device := management.get_torch_device()).type == "cuda":
        management.free_memory(GPU_BYTES, device)


def unasked() -> ComfyUI:
    """This ComfyUI, with the table of known models in place of its own loaders."""
    import folder_paths
    from comfy.quant_ops import QUANT_ALGOS

    has_gguf_pack = "unet_gguf" in folder_paths.folder_names_and_paths
    return ComfyUI(declared_formats=QUANT_ALGOS, lacks_gguf_pack=not has_gguf_pack)


def asked_about(source: Container) -> ComfyUI:
    """This ComfyUI, to be asked about a model from ``source``."""
    folder = None if source.loaded else folders.kind_for(source)
    return replace(unasked(), host=Host(_probe), folder=folder)


def asked_quickly(source: Container) -> ComfyUI:
    """For the advice on a node. It has its own probe, since a workflow may be running meanwhile.

    A ComfyUI that has the table's formats is asked only about models that the table lacks.
    """
    comfyui = asked_about(source)
    has_newest_format = not comfyui.notes_on([FORMATS["w4a8"]])
    return replace(comfyui, host=Host(_advice_probe, only_if_unknown=has_newest_format))


def _new_probe() -> Probe:
    from ...core.probe import asking

    return asking.Probe()


_probe, _advice_probe = cache(_new_probe), cache(_new_probe)
