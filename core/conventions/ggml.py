"""GGUF's convention: the file's header gives each tensor's type.

BF16 tensors other than linear layers become F32, because ComfyUI-GGUF unpacks BF16 only in those.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..base.dtypes import BITS, COMPUTE, NUMPY
from ..base.errors import WeightpressError
from ..containers.gguf import TOKEN_TABLE
from ..containers.gguf_reader import ARCHITECTURE, FILE_TYPE
from ..containers.gguf_tensors import GgmlType
from ..containers.gguf_tokenizers import STORED_AS
from ..disk.tensors import MappedTensor
from ..formats.base import Format
from ..formats.ggml import Ggml
from ..loaders.gguf import encoder_label, label_for
from ..weights.encoded import unquantized
from ..weights.plan import Plan
from ..weights.weights import Inputs, Stored, Weight
from .claims import TensorClaims
from .writer import Convention, Entry

_HELD = (*COMPUTE.values(), "I8", "I16", "I32", "I64")
_TOKEN_TABLES = ("model.embed_tokens.weight", "model.language_model.embed_tokens.weight")
_WIDER_INTEGERS = {"BOOL": "I8", "U8": "I16", "U16": "I32", "U32": "I64"}


def read(claims: TensorClaims) -> None:
    for name, tensor in claims.stored.copy().items():
        if isinstance(tensor, GgmlType):
            with claims.attempt():
                del claims.tensors[name]
                _check_decodable(claims, name, tensor)
                format = Ggml(tensor.type_name, tensor.block_values, tensor.block_bytes)
                claims.claim(name, tensor.true_shape, format, {"weight": tensor}, Inputs())


def _check_decodable(claims: TensorClaims, name: str, tensor: GgmlType) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.type_name]
    try:
        gguf.dequantize(np.zeros((1, tensor.block_bytes), np.uint8), kind)
    except NotImplementedError:
        cause = f"it is {kind.name}, which the gguf package cannot decode."
        raise claims.error(name, cause, "Update that package.") from None


@dataclass(frozen=True)
class Gguf(Convention):
    """The only convention of a GGUF output, so users do not choose it by name."""

    architecture: str | None = None
    """The label that the user gave."""
    name = "gguf"
    takes_bare_parameters = True
    usual_format = "q8_0"
    other_format_remedy = "Choose a GGUF format such as q8_0, or end the name in .safetensors."

    def holds(self, format: Format) -> bool:
        return isinstance(format, Ggml)

    def entry(self, name: str, layer: Weight) -> Entry:
        assert isinstance(layer.format, Ggml)
        stored = TOKEN_TABLE if name in _TOKEN_TABLES else name
        return Entry(name, layer, {"weight": stored}, type_name=layer.format.type_name)

    def prepared(self, plan: Plan) -> Plan:
        metadata = {ARCHITECTURE: "", **plan.metadata}  # Readers expect the label to come first.
        if self.architecture and encoder_label(plan.weights):
            cause = "ComfyUI-GGUF rearranges a text encoder by its label, so that cannot be chosen."
            raise WeightpressError(cause, "Leave {gguf_architecture} out.", plan.container.path)
        metadata[ARCHITECTURE] = self.architecture or label_for(plan)
        if (file_type := _file_type(plan.label)) is not None:
            metadata[FILE_TYPE] = str(file_type)
        changed = {
            name: _in_held_dtype(name, weight)
            for name, weight in plan.weights.items()
            if not weight.format.quantized and weight.layout["weight"].dtype not in _HELD
        }
        weights = {**plan.weights, **changed} if changed else plan.weights
        reasons = {**plan.reasons, **dict.fromkeys(changed, "GGUF does not have its dtype")}
        return replace(plan, weights=weights, metadata=metadata, reasons=reasons)


def _file_type(label: str) -> int | None:
    """The number by which sites such as Hugging Face name a file's main type."""
    import gguf

    known = gguf.LlamaFileType.__members__
    names = f"MOSTLY_{label}", f"MOSTLY_{label}_S"
    return next((int(known[name]) for name in names if name in known), None)


def _in_held_dtype(name: str, weight: Weight) -> Weight:
    dtype = weight.layout["weight"].dtype
    if weight.floating:
        return unquantized(weight, "fp32" if dtype == "F64" else "bf16")
    if dtype not in _WIDER_INTEGERS or not isinstance(weight, Stored):
        cause = f"it is {dtype}, which GGUF does not have."
        raise WeightpressError(cause, "End the name in .safetensors.", weight.path, weight.name)
    wide = STORED_AS[name] if name in STORED_AS and dtype == "U8" else _WIDER_INTEGERS[dtype]
    tensor = MappedTensor(
        wide,
        weight.shape,
        weight.tensors["weight"],
        (BITS[dtype] // 8, BITS[wide] // 8),
        lambda stored: stored.view(NUMPY[dtype]).astype(NUMPY[wide]),
    )
    return Stored.plain(weight.name, tensor)
