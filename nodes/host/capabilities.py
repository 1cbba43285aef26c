"""What the running ComfyUI, and its GPU, can do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from ...core.base.errors import Message
from ...core.checkpoint import Checkpoint
from ...core.comfyui.gpus import Gpu, amd_gpu, apple_gpu, nvidia_gpu
from ...core.comfyui.host import Host, Probe
from ...core.comfyui.host_loader import HostLoader
from ...core.comfyui.releases import missing_formats
from ...core.containers.base import Container
from ...core.formats import FORMATS
from ...core.formats.base import Format
from ...core.model.encoded import benefits_from_gpu
from ...core.model.plan import Plan
from ...core.output.destination import Destination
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


def unloadable(formats: Iterable[Format]) -> list[Message]:
    """A warning for each of these formats that this ComfyUI does not have."""
    try:
        from comfy.quant_ops import QUANT_ALGOS as known
    except ImportError:
        known = {}
    return missing_formats(formats, known)


def notes_on(formats: Iterable[Format], is_gguf: bool) -> list[Message]:
    """Warnings about what this ComfyUI lacks to open a file with these formats."""
    return [*unloadable(formats), *(gguf_pack_notes() if is_gguf else ())]


def loader(source: Container) -> HostLoader:
    """This ComfyUI's stock loaders, to be asked about a model from ``source``."""
    folder = None if source.loaded else folders.kind_for(source)
    return HostLoader(host=Host(_probe), folder=folder)


def loads(format: Format) -> bool:
    return not unloadable([format])


def quick_loader(source: Container) -> HostLoader:
    """For the advice on a node. It has its own probe, since a workflow may be running meanwhile.

    A ComfyUI that has the table's formats is asked only about models that the table lacks.
    """
    host = Host(_advice_probe, only_if_unknown=loads(FORMATS["w4a8"]))
    return replace(loader(source), host=host)


def destination(checkpoint: Checkpoint) -> Destination:
    """One file, for this ComfyUI."""
    return checkpoint.usual_destination(loader(checkpoint.opened.container))


def gguf_pack_notes() -> list[Message]:
    """A warning if this ComfyUI has no loader for GGUF files."""
    import folder_paths

    if "unet_gguf" in folder_paths.folder_names_and_paths:
        return []
    cause = "This ComfyUI cannot open GGUF files, because the node pack ComfyUI-GGUF is missing."
    return [Message(cause, "Install that pack, restart, and use its Unet Loader (GGUF).")]


def _new_probe() -> Probe:
    from ...core.probe import asking

    return asking.Probe()


_probe, _advice_probe = cache(_new_probe), cache(_new_probe)
