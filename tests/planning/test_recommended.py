"""The recommended format, for models of their real size."""

import pytest
from headers import headers, write_header
from helpers import block_model, write

import weightpress as wp


def planned(tmp_path, model, gpu, output=None, save=None, **options):
    source = wp.load(write_header(tmp_path / "m.safetensors", headers()[model]))
    checkpoint = wp.quantize(source, "recommended", gpu=gpu, **options)
    return wp.save(checkpoint, output and tmp_path / output, dry_run=True, **(save or {}))


@pytest.mark.parametrize(
    ("model", "gpu", "name", "reason"),
    [
        ("Flux.1", "RTX 5090", "int8_convrot.safetensors", "fits its memory"),
        ("Flux.1", "RX 7900 XTX", "int8_convrot.safetensors", "native on RX 7900 XTX"),
        ("Flux.1", "8.6", "int8_convrot.safetensors", "memory is unknown"),
        ("Flux.1", "RTX 3060 8GB", "w4a8.safetensors", "offload"),
        ("Flux.1", "RTX 2060", "int8_convrot.safetensors", "offload"),
        ("Flux.1", "RX 6700", "Q5_K_M.gguf", "no format is native"),
        ("Flux.1", "GTX 1660", "Q4_K_M.gguf", "offload"),
        ("Flux.1", "Apple M3 32GB", "Q8_0.gguf", "Apple M3"),
        ("Flux.1", "Intel Arc B580", "Q5_K_M.gguf", "Arc"),
        ("umt5-xxl", "RTX 3060", "int8_convrot.safetensors", "least error"),
        ("umt5-xxl", "Apple M3", "fp8_scaled.safetensors", "not native"),
    ],
)
def test_it_goes_by_the_gpu_and_its_memory(tmp_path, model, gpu, name, reason):
    report = planned(tmp_path, model, gpu)
    assert report.output.name == f"m_{name}" and reason in str(report)


def test_it_goes_by_the_release_and_the_outputs_name(tmp_path):
    def formats(gpu, **options):
        return {t.format for t in planned(tmp_path, "Wan 1.3B", gpu, **options).tensors} - {"bf16"}

    assert formats("RTX 5090", save={"comfyui_release": "0.20"}) == {"fp8"}
    assert formats("RTX 5090", save={"convention": "legacy"}) == {"fp8", "f8_e4m3 (no scale)"}
    assert formats("Apple M3", output="x.safetensors") == {"fp8"}
    assert formats("RTX 5090", output="x.gguf") == {"gguf Q8_0", "fp32"}


def test_a_size_that_int8_exceeds_gives_a_mix_with_w4a8(tmp_path):
    source = wp.load(write(tmp_path / "m.safetensors", block_model()))
    limit = wp.save(wp.quantize(source, "int8-convrot"), dry_run=True).output_bytes - 1000
    report = wp.save(wp.quantize(source, "recommended", gpu="RTX 3060", size=limit))
    assert {t.format.split()[0] for t in report.tensors} == {"bf16", "int8-convrot", "w4a8"}
    assert report.output.stat().st_size <= limit


def test_a_like_file_decides(model):
    like = wp.save(wp.quantize(wp.load(model), "mxfp8")).output
    report = wp.save(wp.quantize(wp.load(model), "recommended", like=like), dry_run=True)
    assert {tensor.format for tensor in report.tensors} == {"bf16", "mxfp8", "fp8"}


def test_with_no_format_it_writes_fp8_and_names_the_better_one(run, model):
    code, out, _ = run("quantize", model, "--gpu", "RTX 3060")
    assert code == 0 and "_fp8_scaled" in out and "int8-convrot is native" in out
    assert "recommended" not in run("quantize", model, "--gpu", "3060", "--format", "int8")[1]
