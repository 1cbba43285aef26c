"""GGUF's types, as the gguf package decodes them."""

import gguf
import pytest
import torch
from helpers import GGUF_FORMATS, decoded, noise, read_gguf, relative_error, write

import weightpress as wp

LLAMA_CPP_ERRORS = {"q8_0": 0.00535, "q6_k": 0.01775, "q5_k": 0.03611, "q4_k": 0.07133}
LLAMA_CPP_ERRORS |= {"q3_k": 0.1508, "q2_k": 0.2965, "q5_0": 0.04266, "q4_0": 0.08592}
"""The error of llama.cpp's own encoder (build 9222) on Gaussian values."""
NAME = "blocks.0.attn.weight"
every_type = pytest.mark.parametrize("format", GGUF_FORMATS)


def saved(tmp_path, weight, format, backend="numba", **options):
    source = write(tmp_path / "source.safetensors", {NAME: weight})
    checkpoint = wp.quantize(wp.load(source), format, preset="all", **options)
    return wp.save(checkpoint, backend=backend, overwrite=True)


def rounded(tmp_path, weight, format, **options):
    types, values = read_gguf(saved(tmp_path, weight, format, **options).output)
    assert types == {NAME: format.upper()}
    return values[NAME]


@every_type
def test_the_error_is_below_llama_cpps_and_is_what_the_report_says(tmp_path, format):
    weight = noise(512, 1024)
    report = saved(tmp_path, weight, format, effort="best")
    theirs = read_gguf(report.output)[1][NAME]
    assert relative_error(theirs, weight) == pytest.approx(report.error, rel=1e-3)
    assert report.error < 0.99 * LLAMA_CPP_ERRORS[format]
    assert torch.equal(decoded(report.output)[NAME], theirs)
    default, fast = (saved(tmp_path, weight, format, effort=e).error for e in ("auto", "fast"))
    assert report.error <= default < LLAMA_CPP_ERRORS[format]
    assert report.error < fast < 1.15 * report.error


@every_type
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_the_kernel_and_the_reference_give_the_same_bytes(tmp_path, format, effort, small_chunks):
    weight = noise(45, 768) * torch.logspace(-2, 2, 768).bfloat16()
    files = [
        saved(tmp_path, weight, format, backend, effort=effort).output.read_bytes()
        for backend in ("numba", "torch")
    ]
    assert files[0] == files[1]


@every_type
def test_odd_rows_stay_close(tmp_path, format):
    weight = noise(32, 512, dtype=torch.float32)
    weight[0], weight[1], weight[2] = 0, 0.5, -0.5
    weight[3], weight[4] = weight[3].abs() + 1, -weight[4].abs() - 1
    weight[5, 7], weight[6, 300] = 100, -100
    weight[7] *= 1e4
    weight[8] *= 1e-30
    result = rounded(tmp_path, weight, format)
    assert not result[0].any() and result[8].abs().max() < 1e-6
    assert max(relative_error(result[n], weight[n]) for n in (1, 2)) < 1e-3
    errors = [relative_error(result[n], weight[n]) for n in range(3, 8)]
    assert max(errors) < 1.2 * LLAMA_CPP_ERRORS[format]


@every_type
def test_small_weights_keep_their_precision(tmp_path, format):
    weight = noise(32, 512, dtype=torch.float32) * 1e-2
    assert (
        relative_error(rounded(tmp_path, weight, format), weight) < 1.5 * LLAMA_CPP_ERRORS[format]
    )


@every_type
@pytest.mark.parametrize("value", [1e9, -7e4, float("inf"), float("nan")])
def test_a_value_beyond_float16_never_gives_a_file(refused, tmp_path, format, value):
    weight = noise(256, 256, dtype=torch.float32)
    weight[20, 100] = value
    source = write(tmp_path / "source.safetensors", {NAME: weight})
    assert f"tensor '{NAME}'" in refused("quantize", source, "--format", format)


@pytest.mark.parametrize(
    ("format", "columns", "expected"),
    [
        ("q6_k", 320, "Q8_0"),
        ("q4_k", 320, "Q5_0"),
        ("q2_k", 288, "Q4_0"),
        ("q4_k", 264, "BF16"),
        ("q8_0", 264, "BF16"),
    ],
)
def test_a_width_that_does_not_divide_falls_back(tmp_path, format, columns, expected):
    tensors = {NAME: noise(256, columns), "blocks.1.attn.weight": noise(256, 256)}
    report = wp.save(wp.quantize(wp.load(write(tmp_path / "m.safetensors", tensors)), format))
    types, values = read_gguf(report.output)
    assert types == {NAME: expected, "blocks.1.attn.weight": format.upper()}
    assert relative_error(values[NAME], tensors[NAME]) < LLAMA_CPP_ERRORS[format]
    assert "multiple of" in next(tensor.reason for tensor in report.tensors if tensor.name == NAME)


@every_type
def test_a_calibration_lowers_the_error_on_new_inputs(tmp_path, format):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False))
    mixing = torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None]
    recorder = wp.Recorder(model, probes=0)
    for _ in range(8):
        with recorder.recording():
            model(torch.randn(256, 256) @ mixing)
    source = write(tmp_path / "m.safetensors", model.state_dict())
    inputs, errors = torch.randn(256, 256) @ mixing, []
    for calibration in (None, recorder.snapshot()):
        plan = wp.quantize(wp.load(source), format, calibration=calibration, preset="all")
        weight = read_gguf(wp.save(plan, overwrite=True).output)[1]["0.weight"]
        errors.append(relative_error(inputs @ weight.T, model(inputs)))
    assert errors[1] < 0.7 * errors[0]


@every_type
def test_calibrated_layers_in_a_row_give_no_numpy_warning(tmp_path, format, recwarn):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    recorder = wp.Recorder(model, probes=0)
    with recorder.recording():
        model(noise(512, 256).float())
    source = wp.load(write(tmp_path / "m.safetensors", model.state_dict()))
    report = wp.save(wp.quantize(source, format, calibration=recorder.snapshot(), preset="all"))
    assert [tensor.converted for tensor in report.tensors] == [True, True]
    assert [str(one.message) for one in recwarn if one.category is RuntimeWarning] == []


@every_type
def test_the_size_is_that_of_the_specification(tmp_path, format):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    assert saved(tmp_path, noise(64, 512), format).tensors[0].bytes == 64 * 512 // values * size
