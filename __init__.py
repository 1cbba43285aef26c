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
    from .core.analysis.compare import compare as compare
    from .core.analysis.listing import inspect as inspect
    from .core.base.errors import WeightpressError as WeightpressError
    from .core.calibration.recorder import Recorder as Recorder
    from .core.calibration.statistics import Calibration as Calibration
    from .core.calibration.statistics import load_calibration as load_calibration
    from .core.checkpoint import Checkpoint as Checkpoint
    from .core.fitting.fit import fit as fit
    from .core.job import save as save
    from .core.job import save_recipe as save_recipe
    from .core.measuring.measure import measure as measure
    from .core.opening import load as load
    from .core.planning.amax import apply_amax as apply_amax
    from .core.planning.convert import convert as convert
    from .core.planning.convert import dequantize as dequantize
    from .core.planning.merge_lora import apply_lora as apply_lora
    from .core.planning.request import quantize as quantize
    from .core.reports.report import Report as Report
    from .core.torch_api.io import load_safetensors as load_safetensors
    from .core.torch_api.io import open_safetensors as open_safetensors
    from .core.torch_api.io import save_safetensors as save_safetensors
    from .core.torch_api.models import load_fp8_scales as load_fp8_scales
    from .core.torch_api.models import load_quantized_model as load_quantized_model
    from .core.torch_api.models import save_quantized_model as save_quantized_model
    from .core.torch_api.small_floats import largest_float as largest_float
    from .core.torch_api.small_floats import round_to_float as round_to_float

_PUBLIC = {
    "Calibration": ".core.calibration.statistics",
    "Checkpoint": ".core.checkpoint",
    "Report": ".core.reports.report",
    "WeightpressError": ".core.base.errors",
    "apply_amax": ".core.planning.amax",
    "apply_lora": ".core.planning.merge_lora",
    "compare": ".core.analysis.compare",
    "convert": ".core.planning.convert",
    "dequantize": ".core.planning.convert",
    "fit": ".core.fitting.fit",
    "inspect": ".core.analysis.listing",
    "load": ".core.opening",
    "load_calibration": ".core.calibration.statistics",
    "quantize": ".core.planning.request",
    "save": ".core.job",
    "save_recipe": ".core.job",
    # These need torch.
    "Recorder": ".core.calibration.recorder",
    "measure": ".core.measuring.measure",
    "largest_float": ".core.torch_api.small_floats",
    "round_to_float": ".core.torch_api.small_floats",
    "load_safetensors": ".core.torch_api.io",
    "open_safetensors": ".core.torch_api.io",
    "save_safetensors": ".core.torch_api.io",
    "load_fp8_scales": ".core.torch_api.models",
    "load_quantized_model": ".core.torch_api.models",
    "save_quantized_model": ".core.torch_api.models",
}
_FOR_COMFYUI = {"NODE_CLASS_MAPPINGS": ".nodes", "NODE_DISPLAY_NAME_MAPPINGS": ".nodes"}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if (module := (_PUBLIC | _FOR_COMFYUI).get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(module, __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
