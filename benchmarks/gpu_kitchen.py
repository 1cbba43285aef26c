"""Running a stored layer through comfy-kitchen's quantized tensors, as ComfyUI's layers do."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import torch
from comfy_kitchen import tensor as layouts
from comfy_kitchen.backends.eager import w4a8_int8
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from weightpress.core.formats.w4a8 import GROUPED_LABELS

FLOAT_LAYOUTS = {
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "float8_e5m2": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
}
"""ComfyUI rounds the inputs of these formats itself. The others leave that to their kernels."""
LAYOUTS = FLOAT_LAYOUTS | dict.fromkeys(GROUPED_LABELS, "AsymW4A8Int8Layout")
LAYOUTS |= {
    "int8_tensorwise": "TensorWiseINT8Layout",
    "convrot_w4a4": "TensorCoreConvRotW4A4Layout",
}


class KitchenLayer:
    def __init__(self, parts: dict[str, Tensor], shape: tuple[int, ...]) -> None:
        """``parts`` has the layer's tensors, by names such as ``weight_scale``."""
        self.parts, self.shape = parts, shape
        self.declared = json.loads(parts["comfy_quant"].cpu().numpy().tobytes())
        self.format = self.declared["format"]
        self.layout = LAYOUTS[self.format]

    @property
    def is_known(self) -> bool:
        """Whether the installed comfy-kitchen has this format."""
        if self.format in GROUPED_LABELS:
            return GROUPED_LABELS[self.format] in getattr(w4a8_int8, "_SUPPORTED_BITS", [4])
        return hasattr(layouts, self.layout)

    def is_native(self, capability: tuple[int, int]) -> bool:
        """Whether comfy-kitchen has a matmul in this format for a GPU of this capability."""
        return capability >= getattr(layouts, self.layout).MIN_SM_VERSION

    @torch.inference_mode()  # As in ComfyUI. Otherwise torch splits ``linear`` into other calls.
    def multiply(self, x: Tensor, capability: tuple[int, int]) -> Tensor:
        parameters = getattr(layouts, self.layout).Params(
            **self._parameters(), orig_dtype=x.dtype, orig_shape=self.shape
        )
        weight = QuantizedTensor(self.parts["weight"], self.layout, parameters)
        if self.format in FLOAT_LAYOUTS:
            if self.declared.get("full_precision_matrix_mult") or not self.is_native(capability):
                weight = weight.dequantize()
            else:
                x = self._quantized(x)
                if x.device.type == "cpu":  # torch has no matmul with scales per block there.
                    x, weight = x.dequantize(), weight.dequantize()
        return torch.nn.functional.linear(x, weight)

    def _quantized(self, x: Tensor) -> Tensor:
        options = {"scale": self.parts.get("input_scale")}
        if self.format.startswith("float8"):  # With no input scale, ComfyUI takes 1 for FP8.
            options = {"scale": self.parts.get("input_scale", 1.0)}
            options["dtype"] = self.parts["weight"].dtype
        return QuantizedTensor.from_float(x, self.layout, **options)

    def _parameters(self) -> dict[str, Any]:
        names = ("convrot", "convrot_groupsize", "group_size", "linear_dtype")
        options = {name: self.declared[name] for name in names if name in self.declared}
        if self.format in GROUPED_LABELS:
            return options | {
                "scale": self.parts["weight_s_rel"].view(torch.float8_e4m3fn),
                "s_channel": self.parts["weight_s_channel"],
                "codebook": self.parts.get("weight_codebook"),
            }
        scale = self.parts["weight_scale"]
        if self.format == "nvfp4":
            blocks = scale.view(torch.float8_e4m3fn)
            return {"scale": self.parts["weight_scale_2"], "block_scale": blocks}
        if self.format == "mxfp8":
            scale = scale.view(torch.float8_e8m0fnu)
        return options | {"scale": scale}


@contextmanager
def logged() -> Iterator[list[logging.LogRecord]]:
    """Collect comfy-kitchen's log, which tells of the backends that it takes and of fallbacks."""
    logger, handler = logging.getLogger("comfy_kitchen"), BufferingHandler(sys.maxsize)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def backends_in(records: list[logging.LogRecord]) -> set[str]:
    choices = (record for record in records if str(record.msg).startswith("Backend %s selected"))
    return {record.args[0] for record in choices}
