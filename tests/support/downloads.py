"""Sparse files that stand for the models of official templates, in 16 bits and as downloaded."""

import numpy as np
from headers import extend_sparsely, headers, write_header

import weightpress as wp
from weightpress.core.job import prepare
from weightpress.core.loaders.comfyui import ComfyUI
from weightpress.core.saving.options import SaveOptions


def sparse_model(path, name, format=None, **options):
    """The real-size header of a model in a format. Only its small tensors have any content."""
    header = headers()[name]
    if format == "unscaled fp8":
        tensors = {n: ("F8_E4M3", shape) for n, (_, shape) in header["tensors"].items()}
        return write_header(path, header | {"tensors": tensors})
    if format is None:
        return write_header(path, header)
    source = write_header(path.with_name(f".{path.stem}.safetensors"), header)
    plan = wp.quantize(wp.load(source), format, **options)
    (file,) = prepare(plan, SaveOptions(), ComfyUI()).layout.files
    with path.open("wb") as output:
        output.write(file.header.data)
        extend_sparsely(output, file.header.file_size)
        for entry in file.entries:
            for role, tensor_name in entry.names.items():
                if entry.weight.format.quantized and not entry.weight.layout[role].shape:
                    output.seek(file.header.offsets[tensor_name])
                    output.write(np.float32(0.01).tobytes())
            for tensor_name, tensor in entry.extras.items():
                output.seek(file.header.offsets[tensor_name])
                output.write(tensor.data)
    source.unlink()
    return path
