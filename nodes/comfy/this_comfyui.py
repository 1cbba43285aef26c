"""What the running ComfyUI, and its GPU, can do."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ...core.checkpoint import Checkpoint
from ...core.containers.base import Container
from ...core.formats import FORMATS
from ...core.hardware.gpus import Gpu, amd_gpu, apple_gpu, nvidia_gpu
from ...core.loaders.comfyui import ComfyUI
from ...core.loaders.host import Host, Probe
from ...core.output.destination import Destination
from ...core.weights.encoded import benefits_from_gpu
from ...core.weights.plan import Plan
from ...kernels import GPU_BYTES
from . import folders


def gpu() -> Gpu | None:
    """The GPU that ComfyUI samples on, and what it runs natively with this build of torch."""
    import comfy.model_management
    import torch

    device = comfy.model_management.get_torch_device()
    if device.type == "cpu":
        return None
    if device.type == "mps":
        found = apple_gpu("Apple GPU")
    elif device.type != "cuda":
        found = Gpu(comfy.model_management.get_torch_device_name(device), frozenset())
    elif torch.version.hip:
        properties = torch.cuda.get_device_properties(device)
        found = amd_gpu(properties.name, properties.gcnArchName)
    else:
        properties = torch.cuda.get_device_properties(device)
        has_cuda_13 = int((torch.version.cuda or "0").partition(".")[0]) >= 13
        found = nvidia_gpu(properties.name, (properties.major, properties.minor), has_cuda_13)
    return found._replace(memory=comfy.model_management.get_total_memory(device))


def make_room(plan: Plan, backend: str) -> None:
    """Ask ComfyUI's memory manager to free the VRAM that the job needs, if it uses the GPU."""
    import comfy.model_management as management

    uses_gpu = benefits_from_gpu(plan.weights.values()) if backend == "auto" else backend != "numba"
    if uses_gpu and (device := management.get_torch_device()).type == "cuda":
        management.free_memory(GPU_BYTES, device)


def asked_about(source: Container) -> ComfyUI:
    """This ComfyUI, to be asked about a model from ``source``."""
    import folder_paths
    from comfy.quant_ops import QUANT_ALGOS

    return ComfyUI(
        host=Host(_probe),
        folder=None if source.loaded else folders.kind_for(source),
        declared_formats=QUANT_ALGOS,
        lacks_gguf_pack="unet_gguf" not in folder_paths.folder_names_and_paths,
    )


def asked_quickly(source: Container) -> ComfyUI:
    """For the advice on a node. It has its own probe, since a workflow may be running meanwhile.

    A ComfyUI that has the table's formats is asked only about models that the table lacks.
    """
    comfyui = asked_about(source)
    has_newest_format = not comfyui.notes_on([FORMATS["w4a8"]])
    return replace(comfyui, host=Host(_advice_probe, only_if_unknown=has_newest_format))


def destination(checkpoint: Checkpoint) -> Destination:
    """One file, for this ComfyUI."""
    return checkpoint.usual_destination(asked_about(checkpoint.opened.container))


def _new_probe() -> Probe:
    from ...core.probe import asking

    return asking.Probe()


_probe, _advice_probe = cache(_new_probe), cache(_new_probe)
