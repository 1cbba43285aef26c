"""GGUF outputs in the real ComfyUI-GGUF, on top of real ComfyUI."""

import base64
import json
import os
import shutil

import pytest
import torch
from comfy_script import script_in_comfyui
from comfy_server import conversion, serve
from headers import headers, write_header
from helpers import GGUF_FORMATS, block_model, decoded, noise, relative_error, write
from llama_cpp_files import llama_file, t5_file
from test_measure import measuring, panel

import weightpress as wp
from weightpress.core.job import prepare
from weightpress.core.loaders.comfyui import ComfyUI
from weightpress.core.saving.options import SaveOptions

pytestmark = pytest.mark.skipif(
    not os.environ.get("COMFYUI_GGUF_ROOT"),
    reason="set COMFYUI_ROOT and COMFYUI_GGUF_ROOT to run the host tests of GGUF",
)
WEIGHT_ERRORS = {"q8_0": 0.005, "q6_k": 0.017, "q5_k": 0.035, "q4_k": 0.07, "q3_k": 0.144}
WEIGHT_ERRORS |= {"q2_k": 0.26, "q5_0": 0.04, "q4_0": 0.081}
ENCODERS = "t5 umt5 llama mistral qwen2.5-vl qwen3 qwen3-vl qwen3.5 gemma2 gemma3 gemma4"


@pytest.fixture(scope="module")
def pack():
    with script_in_comfyui("gguf_pack.py") as ask:
        yield ask


def lora_for(report, path):
    layers = [tensor for tensor in report.tensors if tensor.format.startswith("gguf")]
    lora = {}
    for seed, layer in enumerate(layers):
        stem, (rows, columns) = f"diffusion_model.{layer.name.removesuffix('.weight')}", layer.shape
        lora[f"{stem}.lora_up.weight"] = noise(rows, 4, seed=seed) * 12
        lora[f"{stem}.lora_down.weight"] = noise(4, columns, seed=-seed) * 50 / columns**0.5
    return write(path, lora)


@pytest.mark.parametrize("name", ["flux", "wan", "ltx", "z-image", "qwen-image"])
def test_every_type_samples_with_a_lora(pack, tmp_path, name):
    def sampled(path, *lora):
        pack("sample", name, path, *lora)
        if path != source:
            path.unlink()
        return torch.load(f"{path}.pt")

    pack("make", name, source := tmp_path / "source.safetensors")
    dry = wp.save(wp.quantize(wp.load(source), "q8_0"), dry_run=True)
    lora = lora_for(dry, tmp_path / "lora.safetensors")
    exact = sampled(source, lora)
    effect, errors = relative_error(sampled(source), exact), {}
    for format in GGUF_FORMATS:
        report = wp.save(wp.quantize(wp.load(source), format))
        assert report.loader.verdict == "loads"
        # The modulation of the first and the last block has at least 8 bits.
        others = (t for t in report.tensors if "_mod." not in t.name)
        assert {t.format for t in others} - {"bf16", "fp32"} == {f"gguf {format.upper()}"}
        if format == "q3_k":
            expected = sampled(wp.save(wp.dequantize(wp.load(report.output), "fp16")).output, lora)
        result = sampled(report.output, lora)
        errors[format] = relative_error(result, exact)
        assert format != "q3_k" or relative_error(result, expected) < errors[format] / 20
    source.unlink()
    assert all(0 < errors[format] < 2 * WEIGHT_ERRORS[format] for format in errors), errors
    assert effect > 10 * errors["q8_0"]


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_the_pack_decodes_our_bytes_to_our_values(pack, model, format):
    output = wp.save(wp.quantize(wp.load(model), format)).output
    ours = decoded(output)
    for dtype, tolerance in (("float32", 1e-7), (None, 2e-3)):  # By default it computes in FP16.
        pack("decode", output, dtype)
        theirs = torch.load(f"{output}.pt")
        assert theirs.keys() == ours.keys() == block_model().keys()
        assert max(relative_error(theirs[name], ours[name]) for name in ours) <= tolerance


@pytest.mark.parametrize("make", [t5_file, llama_file])
def test_a_text_encoder_is_read_as_the_pack_reads_it(pack, tmp_path, make):
    path, _ = make(tmp_path / "encoder.gguf")
    pack("decode", path, "float32", True)
    ours, theirs = decoded(path), torch.load(f"{path}.pt")
    assert ours.keys() == theirs.keys() - {"rope_freqs.weight"}
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.fixture(scope="module")
def encoders():
    with script_in_comfyui("gguf_encoders.py") as ask:
        yield ask


@pytest.mark.parametrize("name", ENCODERS.split())
def test_a_text_encoder_encodes_like_its_source(encoders, tmp_path, name):
    def encoded(path):
        packed = encoders("encode", name, path, complaints=("Dequantizing token_embd",))
        return torch.load(f"{path}.pt"), packed

    spelled = [base64.b64encode(bytes([byte])).decode() for byte in range(256)]
    tekken = {
        "config": {"default_vocab_size": 276, "default_num_special_tokens": 20},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(spelled)],
        "special_tokens": [{"rank": rank, "token_str": f"<{rank}>"} for rank in range(20)],
    }
    encoders("make", name, source := tmp_path / "source.safetensors", json.dumps(tekken))
    (exact, _), original = encoded(source), decoded(source)
    for format, tables in (("q8_0", True), ("q4_k", False)):
        output = wp.save(wp.quantize(wp.load(source), format, tables=tables)).output
        result, packed = encoded(output)
        assert packed >= 21
        error = relative_error(result, exact)
        assert 0 < error < 5 * WEIGHT_ERRORS[format]
        if tables:  # All of that error is the rounding's: Load CLIP gives the same on these values.
            plain = wp.save(wp.dequantize(wp.load(output), "fp16")).output
            assert relative_error(result, encoded(plain)[0]) < error / 100
        read_back = decoded(output)
        assert read_back.keys() == original.keys()
        assert all(read_back[key].equal(original[key]) for key in original if "." not in key)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", headers())
def test_each_real_size_model_that_is_said_to_load_does(pack, tmp_path, name):
    source = wp.load(write_header(tmp_path / "source.safetensors", headers()[name]))
    checkpoint = wp.quantize(source, "q4_k_m")
    try:
        layout = prepare(checkpoint, SaveOptions(), ComfyUI()).layout
    except wp.WeightpressError as error:
        assert any(words in str(error) for words in ("text encoder", "no such loader", "no layer"))
        return
    if layout.verdict.verdict != "loads":
        assert layout.verdict.verdict == "unverified"
        return
    (file,) = layout.files
    with (path := tmp_path / "sparse.gguf").open("wb") as handle:
        handle.write(file.header.data)
        handle.truncate(file.header.file_size)
    if layout.verdict.identity.node == "CLIPLoaderGGUF":  # Its tokenizer is not in the header.
        names = {name for entry in file.entries for name in entry.names.values()}
        assert set(pack("encoder_names", path)) == names
        return
    _, _, packed = pack("describe", path)
    weights = [entry.weight for entry in file.entries]
    shapes = [list(w.shape) for w in weights if w.format.quantized or w.format.id == "bf16"]
    assert packed == sorted(shapes)


def test_a_v_prediction_model_stays_one(pack, tmp_path):
    header = next(h for name, h in headers().items() if name.startswith("all-in-one SDXL"))
    tensors = header["tensors"] | {"v_pred": ("F32", (0,))}
    source = wp.load(write_header(tmp_path / "source.safetensors", {"tensors": tensors}))
    output = wp.save(wp.quantize(source, "q4_0")).output
    assert pack("describe", output, complaints=("unet unexpected: ['v_pred']",))[:2] == [
        "SDXL",
        "V_PREDICTION",
    ]
    output.unlink()


def test_from_the_nodes_to_the_packs_loader(comfy):
    name = comfy.make("wan").name
    step = "WeightpressQuantize", {"format": "q5_k_m", "effort": "auto"}
    report = panel(comfy.run(**conversion(name, step)), "save")
    assert (report["output"], report["loader"]["verdict"]) == ("tiny_wan_Q5_K_M.gguf", "loads")
    assert not [note for note in report["notes"] if note["warning"]]
    assert report["output"] in comfy.choices(report["loader"]["node"], "unet_name")
    latent = comfy.sample(report["output"], "UnetLoaderGGUF")[0]
    assert 0 < relative_error(latent, comfy.sample(name)[0]) < 0.03


def test_measure_ranks_gguf_as_sampling_does_and_a_file_as_its_plan(comfy):
    name, formats = comfy.make("flux").name, ("q4_k", "q8_0", "q3_k")
    steps = [("WeightpressQuantize", {"format": format, "effort": "auto"}) for format in formats]
    files = [panel(comfy.run(**conversion(name, step)), "save")["output"] for step in steps]
    exact = comfy.sample(name)[0]
    sampled = [relative_error(comfy.sample(file, "UnetLoaderGGUF")[0], exact) for file in files]
    result = panel(comfy.run(**measuring(name, *files, *({"format": f} for f in formats))))
    figures = [
        (one["error"], one["bytes"], one["seconds_per_step"]) for one in result["candidates"]
    ]
    assert figures[:3] == figures[3:] and figures[0][2] is None
    assert sorted(range(3), key=figures.__getitem__) == sorted(range(3), key=sampled.__getitem__)


def test_a_comfyui_without_the_pack_is_told_so(tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_GGUF_ROOT")
    step = "WeightpressQuantize", {"format": "q8_0", "effort": "auto"}
    with serve("COMFYUI_ROOT", tmp_path) as comfy:
        report = panel(comfy.run(**conversion(comfy.make("flux").name, step)), "save")
    assert any("ComfyUI-GGUF is missing" in warning for warning in report["warnings"])


def test_a_text_encoder_is_saved_where_the_packs_loader_looks(comfy, tmp_path):
    source = wp.dequantize(wp.load(llama_file(tmp_path / "llama.gguf")[0]))
    wp.save(source, comfy.base / "models/text_encoders/small_llama.safetensors")
    nodes = conversion("", ("WeightpressQuantize", {"format": "q8_0", "effort": "auto"}))
    nodes["load"][1]["ckpt_name"] = "text_encoders/small_llama.safetensors"
    saved = panel(comfy.run(**nodes), "save")["saved"]
    assert saved["node"] == "CLIPLoaderGGUF"
    assert saved["name"] in comfy.choices(saved["node"], "clip_name")
