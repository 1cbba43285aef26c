"""Convert model checkpoints between precisions: a ComfyUI node pack, and a library.

    import weightpress as wp
    report = wp.save(wp.quantize(wp.load("model.safetensors")), "model_fp8.safetensors")
    print(report)

Names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
WEB_DIRECTORY = "web"

if TYPE_CHECKING:
    from .core.artefact import apply_amax as apply_amax
    from .core.calibration.recorder import Recorder as Recorder
    from .core.calibration.statistics import Calibration as Calibration
    from .core.calibration.statistics import load_calibration as load_calibration
    from .core.checkpoint import Checkpoint as Checkpoint
    from .core.checkpoint import load as load
    from .core.compare import compare as compare
    from .core.inspection import inspect as inspect
    from .core.lora import apply_lora as apply_lora
    from .core.messages import WeightpressError as WeightpressError
    from .core.plan import convert as convert
    from .core.plan import dequantize as dequantize
    from .core.quantize import quantize as quantize
    from .core.recipes import save_recipe as save_recipe
    from .core.report import Report as Report
    from .core.save import save as save
    from .core.small_floats import largest_float as largest_float
    from .core.small_floats import round_to_float as round_to_float
    from .core.torch_io import load_safetensors as load_safetensors
    from .core.torch_io import open_safetensors as open_safetensors
    from .core.torch_io import save_safetensors as save_safetensors
    from .core.torch_models import load_fp8_scales as load_fp8_scales
    from .core.torch_models import load_quantized_model as load_quantized_model
    from .core.torch_models import save_quantized_model as save_quantized_model

_PUBLIC = {
    "Calibration": ".core.calibration.statistics",
    "Checkpoint": ".core.checkpoint",
    "Report": ".core.report",
    "WeightpressError": ".core.messages",
    "apply_amax": ".core.artefact",
    "apply_lora": ".core.lora",
    "compare": ".core.compare",
    "convert": ".core.plan",
    "dequantize": ".core.plan",
    "inspect": ".core.inspection",
    "load": ".core.checkpoint",
    "load_calibration": ".core.calibration.statistics",
    "quantize": ".core.quantize",
    "save": ".core.save",
    "save_recipe": ".core.recipes",
    # These need torch.
    "Recorder": ".core.calibration.recorder",
    "largest_float": ".core.small_floats",
    "round_to_float": ".core.small_floats",
    "load_safetensors": ".core.torch_io",
    "open_safetensors": ".core.torch_io",
    "save_safetensors": ".core.torch_io",
    "load_fp8_scales": ".core.torch_models",
    "load_quantized_model": ".core.torch_models",
    "save_quantized_model": ".core.torch_models",
}
_FOR_COMFYUI = {"NODE_CLASS_MAPPINGS": ".nodes", "NODE_DISPLAY_NAME_MAPPINGS": ".nodes"}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if (module := (_PUBLIC | _FOR_COMFYUI).get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(module, __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
