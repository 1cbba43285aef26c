"""Inspect, convert, Compare and the nodes agree on what is wrong with a file."""

import json

import faulty_files
import gguf
import pytest
import torch
from helpers import E4M3, block_model, declare, noise, read_gguf, scaled, write
from stub_host import StubHost

import weightpress as wp

NOTHING_WRONG = "Nothing was found wrong"
LAYER = "blocks.0.attn"


@pytest.fixture
def host(tmp_path, monkeypatch):
    return StubHost(tmp_path, monkeypatch)


def repair(host, tensors, **inputs):
    """What the template's Save node shows, and the names of the files in the folder after it."""
    source = write(host.models / "diffusion_models" / "m.safetensors", tensors)
    text = host.run("SaveSafetensors", checkpoint=host.load(source), **inputs).outputs[0]
    return text, sorted(path.name for path in source.parent.iterdir())


def with_value(value, dtype=torch.bfloat16):
    table = noise(40, 50).float()
    table[3, 4] = value
    return block_model() | {"table": table.to(dtype)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float, torch.double, E4M3])
@pytest.mark.parametrize("command", ["convert", "quantize", "dequantize"])
def test_nan_in_a_copied_tensor_is_named(tmp_path, run, command, dtype):
    source = write(tmp_path / "m.safetensors", with_value(-torch.nan, dtype))
    _, out, errors = run(command, source)
    assert "tensor 'table'" in errors and "NaN at [3, 4]" in errors and NOTHING_WRONG not in out


def test_infinity_is_named_when_it_is_cast_or_compared(tmp_path):
    source = wp.load(write(tmp_path / "m.safetensors", with_value(-torch.inf, torch.float)))
    assert "infinity at [3, 4]" in str(wp.save(wp.quantize(source, base_dtype="fp16")))
    comparison = wp.compare(source, source)
    assert "infinity at [3, 4]" in str(comparison) and not comparison.mismatched


def test_compare_names_a_nan_that_both_files_have(tmp_path):
    source = wp.load(write(tmp_path / "m.safetensors", with_value(torch.nan)))
    document = wp.compare(source, source).to_dict()
    assert document["mismatched"] == ["table"] and "NaN at [3, 4]" in document["notes"][0]["cause"]


def test_nan_in_a_copied_scale_is_named(model, tmp_path):
    stored = wp.save(wp.quantize(wp.load(model), "q8_0")).output
    data = bytearray(stored.read_bytes())
    (tensor,) = (t for t in gguf.GGUFReader(stored).tensors if t.name == f"{LAYER}.weight")
    data[tensor.data_offset + 34 * 5 + 1] = 0x7E
    (damaged := tmp_path / "damaged.gguf").write_bytes(data)
    assert "NaN in its scales" in str(wp.save(wp.convert(wp.load(damaged))))


def test_only_what_was_read_is_vouched_for(model, run):
    assert "the values were not read" in run("inspect", model)[1]
    assert f"{NOTHING_WRONG} in the input's header" in run("convert", model, "--dry-run")[1]
    assert f"{NOTHING_WRONG} with the input" in run("convert", model)[1]


@pytest.mark.parametrize("form", ["fp8", "int8 per row"])
def test_a_scale_of_zero_under_real_codes_is_lost(tmp_path, refused, form):
    tensors = faulty_files.quantized(block_model(), LAYER) | {
        f"{LAYER}.weight_scale": torch.zeros(())
    }
    if form != "fp8":
        tensors[f"{LAYER}.weight"] = (scaled(noise(256, 256))[0].float() / 4).to(torch.int8)
        tensors[f"{LAYER}.weight_scale"] = torch.zeros(256, 1)
        tensors[f"{LAYER}.comfy_quant"] = declare(format="int8_tensorwise")
    source = write(tmp_path / "m.safetensors", tensors)
    (problem,) = wp.inspect(source).to_dict()["problems"]
    assert "the scale is lost" in problem["message"] and problem["command"] is None
    assert "the scale is lost" in refused("convert", source)


@pytest.mark.parametrize(("format", "dtype"), [("fp8", None), ("q8_0", None), (None, "fp16")])
def test_tiny_weights_get_their_true_error(tmp_path, format, dtype):
    tiny = {"blocks.0.a.weight": noise(256, 256).float() * 1e-40}
    source = wp.load(write(tmp_path / "m.safetensors", block_model() | tiny))
    keep = ["blocks.0.a.weight"] if dtype else []
    report = wp.save(wp.quantize(source, format, keep=keep, base_dtype=dtype))
    compared = wp.compare(source, wp.load(report.output)).losses["blocks.0.a.weight"].relative
    assert report.worst.name == "blocks.0.a.weight"
    assert report.worst.error == pytest.approx(compared, rel=1e-3) and compared > 0.1


def test_repairing_a_healthy_file_writes_nothing_unless_it_gets_a_name(host):
    text, files = repair(host, block_model())
    assert "no file was written" in text and files == ["m.safetensors"]
    assert repair(host, block_model(), filename="copy")[1] == ["copy.safetensors", "m.safetensors"]


def test_repairing_reads_the_values(host):
    text, files = repair(host, with_value(torch.nan))
    assert "NaN at [3, 4]" in text and "none found" not in text and files == ["m.safetensors"]


def test_the_node_and_python_say_what_they_mended(host):
    text, files = repair(host, faulty_files.undeclared(block_model(), LAYER)[0])
    assert "Mended" in text and NOTHING_WRONG not in text and len(files) == 2
    source = wp.load(host.models / "diffusion_models" / "m.safetensors")
    assert "Mended" in str(wp.save(wp.convert(source), dry_run=True, overwrite=True))


def test_what_cannot_be_mended_is_not_copied(model, run, refused):
    data = model.read_bytes()
    model.write_bytes(data[: len(data) // 5].ljust(len(data), b"\0"))
    assert "cannot mend that" in refused("convert", model)
    assert run("convert", model, "--target", "any")[0] == 0


def test_a_gguf_file_stays_gguf_with_no_output_name(host, model, run):
    folder = host.models / "diffusion_models"
    source = wp.save(wp.quantize(wp.load(model), "q8_0"), folder / "X_Q8_0.gguf").output
    assert run("convert", source)[0] == 0
    assert read_gguf(folder / "X_Q8_0_converted.gguf")[0] == read_gguf(source)[0]
    shown = host.run("SaveSafetensors", checkpoint=host.load(source)).ui["weightpress"][0]
    assert json.loads(shown)["output"] == "X_Q8_0_converted.gguf"
