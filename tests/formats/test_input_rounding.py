"""A measurement's rounding of inputs, against the layers that comfy-kitchen runs for ComfyUI."""

import pytest
import torch
from helpers import STOCK_FORMATS, declaration_of, noise, read, relative_error, write
from one_layer import LAYER, NAME, kitchen, kitchen_decodes, skip_without_bits

import weightpress as wp
from weightpress.core.hardware.gpu_names import named_gpu
from weightpress.core.hardware.matmul import input_rounding

WIDTH = 512


def kitchen_multiplies(x, tensors):
    """What ComfyUI computes for the layer on a GPU that runs its format natively."""
    declared, f32 = declaration_of(tensors, LAYER), torch.float32
    codes, scale = tensors[NAME], tensors.get(f"{NAME}_scale")
    size, input_scale = declared.get("convrot_groupsize", 256), tensors.get(f"{LAYER}.input_scale")
    weight = kitchen_decodes(tensors)
    if declared.get("full_precision_matrix_mult"):
        return x @ weight.T
    match declared["format"]:
        case "float8_e4m3fn" | "float8_e5m2":
            input_scale = torch.ones(()) if input_scale is None else input_scale
            quantized = kitchen.quantize_per_tensor_fp8(x, input_scale, codes.dtype)
            return kitchen.dequantize_per_tensor_fp8(quantized, input_scale, f32) @ weight.T
        case "mxfp8":
            return kitchen.dequantize_mxfp8(*kitchen.quantize_mxfp8(x), f32) @ weight.T
        case "nvfp4":
            input_scale = x.abs().max() / (448 * 6) if input_scale is None else input_scale
            quantized, blocks = kitchen.quantize_nvfp4(x, input_scale)
            return kitchen.dequantize_nvfp4(quantized, input_scale, blocks, f32) @ weight.T
        case "int8_tensorwise":
            return kitchen.int8_linear(
                x, codes, scale, None, f32, bool(declared.get("convrot")), size
            )
        case "convrot_w4a4":
            return kitchen.convrot_w4a4_linear(x, codes, scale, None, size)
    parts = (tensors.get(f"{NAME}_{role}") for role in ("s_rel", "s_channel", "codebook"))
    return kitchen.w4a8_int8_linear(x, codes, *parts, convrot_groupsize=size, out_dtype=f32)


class OneLayer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.blocks = torch.nn.ModuleList(
            [torch.nn.ModuleDict({"fc": torch.nn.Linear(WIDTH, 128, False)})]
        )
        self.blocks[0].fc.weight.data = weight.float()
        self.results = []

    def forward(self, x):
        self.results.append(self.blocks[0].fc(x))
        return self.results[-1]


def tokens(seed):
    """Inputs with a few channels far larger than the rest, as real ones have."""
    x = 50 * noise(128, WIDTH, seed=seed, dtype=torch.float32)
    x[:, ::100] *= 20
    return x


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("format", STOCK_FORMATS)
def test_a_measured_layer_gives_what_comfy_kitchens_gives(tmp_path, format, calibrated):
    if format in ("w3a8", "w5a8", "w6a8"):
        skip_without_bits(int(format[1]))
    weight, x = noise(128, WIDTH), tokens(1)
    model, options = OneLayer(weight), {"fp8_matmul": format.startswith("fp8")}
    if calibrated:
        recorder = wp.Recorder(model, probes=0)
        with recorder.recording():
            model(tokens(2))
        options = {"calibration": recorder.snapshot()}
    source = wp.load(write(tmp_path / "in.safetensors", {NAME: weight}))
    path = wp.save(wp.quantize(source, format, preset="all", **options)).output
    if calibrated and format == "fp8-e5m2":
        assert declaration_of(read(path), LAYER)["full_precision_matrix_mult"]
    (result,) = wp.measure(model, x, path).candidates
    theirs, unrounded = kitchen_multiplies(x, read(path)), x @ kitchen_decodes(read(path)).T
    # A value that lies between two codes may round either way, so the results are not identical.
    assert (model.results[-1] - theirs).norm() <= 0.05 * (
        unrounded - theirs
    ).norm() + 1e-5 * theirs.norm()
    assert result.error == pytest.approx(relative_error(theirs, x @ weight.float().T), rel=0.005)


@pytest.mark.parametrize(
    ("format", "gpu", "rounded_to"),
    [
        ("nvfp4", "RTX 5090", "nvfp4"),
        ("nvfp4", "RTX 4090", None),
        ("mxfp8", "RTX 4090", None),
        ("fp8", "RTX 4090", "fp8"),
        ("fp8", "RTX 3060", None),
        ("fp8-e5m2", "RTX 4090", "fp8-e5m2"),
        ("fp8-e5m2", "RTX 3060", None),
        ("w4a4", "RTX 3060", "w4a4"),
        ("w4a4", "RTX 5090", "int8-convrot"),
        ("w4a8", "RTX 3060", "int8-convrot"),
    ],
)
def test_each_gpu_rounds_only_what_it_multiplies_natively(tmp_path, format, gpu, rounded_to):
    source = wp.load(write(tmp_path / "in.safetensors", {NAME: noise(128, WIDTH)}))
    layer = wp.quantize(source, format, preset="all", fp8_matmul=True).plan().weights[NAME]
    rounding = input_rounding(layer, named_gpu(gpu))
    assert (rounding and rounding.format.id) == rounded_to
