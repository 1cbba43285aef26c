"""The recommendation, for models of their real size on typical PCs."""

import json
import re

import pytest
from downloads import sparse_model
from helpers import block_model, noise, read, without_origin, write
from stub_host import StubHost

import weightpress as wp
from weightpress.core.analysis.format_table import format_table
from weightpress.core.base.sizes import parse_size
from weightpress.core.hardware.gpu_names import named_gpu
from weightpress.core.hardware.machine import Machine, parse_ram
from weightpress.core.loaders.comfyui import ComfyUI
from weightpress.core.planning.options import QuantizeOptions
from weightpress.core.planning.recommend import recommend
from weightpress.core.planning.request import variants_of

PCS = [
    ("RTX 2060", "16GB"),
    ("RTX 4060 Laptop", "16GB"),
    ("RTX 3060", "32GB"),
    ("RTX 5090", "64GB"),
    ("Radeon RX 7900 XTX", "32GB"),
    ("Apple M3 24GB", None),
]
ADVICE = """
Wan2.x i2v      | fp8          | mix   | mix   | int8 | int8 | int8  | q6_k
Wan2.x i2v      | 16           | mix   | mix   | int8 | int8 | int8  | q6_k
umt5-xxl        | fp8          | keep  | keep  | keep | keep | keep  | keep
umt5-xxl        | 16           | int8  | int8  | int8 | int8 | int8  | q8_0
Qwen-Image      | plain        | mix   | mix   | int8 | int8 | keep! | q4_k_m
Qwen-Image      | 16           | mix   | mix   | int8 | int8 | mix   | q4_k_m
Qwen2.5-VL 7B   | fp8          | keep  | keep  | keep | keep | keep  | keep
Qwen2.5-VL 7B   | 16           | int8  | int8  | int8 | int8 | int8  | q8_0
Flux.2 dev      | fp8          | w4a8! | w4a8! | mix  | int8 | w4a8  | q4_k_m!
Flux.2 dev      | 16           | w4a8! | w4a8! | mix  | int8 | w4a8  | q4_k_m!
Mistral3 24B    | 16           | mix   | mix   | int8 | int8 | mix   | q4_k_m
Z-Image         | 16           | int8  | int8  | int8 | int8 | int8  | q8_0
Qwen3 4B zimage | 16           | int8  | int8  | int8 | int8 | int8  | q8_0
LTX-2 AV        | fp8          | mix   | mix   | int8 | int8 | keep! | q4_k_m
LTX-2 AV        | 16           | mix   | mix   | int8 | int8 | mix   | q4_k_m
Gemma3 12B      | nvfp4        | keep  | keep  | keep | keep | keep  | keep
Gemma3 12B      | 16           | int8  | int8  | int8 | int8 | int8  | q8_0
MiniMax H3      | int8-convrot | w4a8! | w4a8! | mix  | keep | w4a8! | q4_k_m!
MiniMax H3      | 16           | w4a8! | w4a8! | mix  | int8 | w4a8! | q4_k_m!
Qwen3-VL 32B H3 | nvfp4        | keep! | keep! | keep | keep | keep  | keep!
Qwen3-VL 32B H3 | 16           | w4a8! | w4a8! | int8 | int8 | mix   | w4a8!
Flux.1          | q4_k_m       | keep! | keep! | keep | keep | keep  | keep
Flux.1          | 16           | int8  | int8  | int8 | int8 | int8  | q8_0
"""
"""Each row has a model, its form, and the advice for each PC. A ! marks what does not fit."""
ROWS = [[cell.strip() for cell in line.split("|")] for line in ADVICE.strip().splitlines()]


def short(table):
    (row,) = (row for row in table["rows"] if row["recommended"])
    name = (
        "keep"
        if row["present"]
        else row["format"] or ("mix" if "+" in row["label"] else row["label"].split()[0])
    )
    return name.removesuffix("-convrot") + ("" if row["fits"] else "!"), row


def sparse(tmp_path, model, form="16"):
    path = tmp_path / ("m.gguf" if form[0] == "q" else "m.safetensors")
    return sparse_model(path, model, {"16": None, "plain": "unscaled fp8"}.get(form, form))


def planned(tmp_path, model, gpu, output=None, save=None, ram="32GB", **options):
    checkpoint = wp.quantize(
        wp.load(sparse(tmp_path, model)), "recommended", gpu=gpu, ram=ram, **options
    )
    return wp.save(checkpoint, output and tmp_path / output, dry_run=True, **(save or {}))


def formats_in(report):
    return {tensor.format for tensor in report.tensors if tensor.converted} - {"fp32"}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row[0]} {row[1]}")
def test_the_advice_for_the_files_of_the_templates(tmp_path, row):
    model, form, *expected = row
    path = sparse(tmp_path, model, form)
    source, found = wp.load(path), []
    for gpu, ram in PCS:
        table = format_table(source, {"gpu": gpu, "ram": ram}, ComfyUI(), brief=True)
        (cell, chosen), reason = short(table), table["recommendation"]["reason"]
        found.append(cell)
        assert chosen["speed"] != "fails"
        if form != "16" and table["rows"][0]["speed"] != "fails":
            assert chosen["bytes"] <= 1.02 * path.stat().st_size
        size, verb, room = re.search(r"Its (\S+ GB).*? (fit|exceed) the (\S+ GB)", reason).groups()
        assert (verb == "fit") == chosen["fits"]
        assert parse_size(size) <= parse_size(room) if chosen["fits"] else size != room
        report = wp.save(wp.quantize(source, "recommended", gpu=gpu, ram=ram), dry_run=True)
        assert (report.output_bytes, report.kept) == (chosen["bytes"], chosen["present"])
    assert found == expected


def test_it_goes_by_the_release_the_outputs_name_and_the_gpus_kernels(tmp_path):
    def formats(gpu, **options):
        return formats_in(planned(tmp_path, "Wan 1.3B", gpu, **options))

    assert formats("RTX 5090", save={"comfyui_release": "0.20"}) == {"gguf Q8_0"}
    assert formats("RTX 5090", output="x.sft", save={"comfyui_release": "0.20"}) == {"fp8"}
    assert formats("RTX 5090", save={"convention": "legacy"}) == {"fp8"}
    assert formats("Apple M3", output="x.safetensors") == set()
    assert formats("RTX 5090", output="x.gguf") == formats("RX 6700 XT") == {"gguf Q8_0"}
    # Q8_0 would not fit this GPU, but a stock format streams from main memory.
    assert formats_in(planned(tmp_path, "Flux.1", "GTX 1660")) == {"fp8"}


def test_loras_prefer_gguf_below_8_bits(tmp_path):
    plain, for_loras = (
        planned(tmp_path, "Flux.1", "RX 7700 XT 13GB", for_loras=on) for on in (False, True)
    )
    assert "w4a8" in formats_in(plain) and "Bake your LoRAs" in str(plain)
    assert for_loras.output.name == "m_Q6_K.gguf" and "Bake" not in str(for_loras)


def test_a_bundled_encoder_does_not_count_and_an_all_in_one_file_is_never_gguf(tmp_path):
    report = planned(tmp_path, "all-in-one Flux+T5+clip", "RX 7900 XT")
    assert formats_in(report) == {"int8-convrot"} and "without the text encoder" in str(report)
    assert planned(tmp_path, "all-in-one Flux+T5+clip", "RX 6700 XT").output.suffix != ".gguf"


def test_a_workflow_is_limited_by_what_runs_at_one_time(tmp_path):
    machine = Machine.of("RTX 3060", "32GB")
    names = "Wan2.x i2v", "Wan2.x i2v", "umt5-xxl"
    opened = [wp.load(sparse_model(tmp_path / f"{n}.sft", name)) for n, name in enumerate(names)]
    high, low, encoder = (variants_of(one, QuantizeOptions(), machine, ComfyUI()) for one in opened)
    advice = recommend([[encoder], [high], [low]], machine)
    assert [one.variant.label for one in advice.best] == ["int8-convrot"] * 3
    assert "read from the disk again" in advice.note
    assert 0.95 < sum(one.variant.bytes for one in advice.smaller) / machine.ram_room <= 1
    together = recommend([[high, low]], machine)
    assert sum(one.variant.bytes for one in together.best) <= machine.ram_room and not together.note
    bounded = recommend([[encoder], [high], [low]], machine, size=33_000_000_000).best
    assert 32e9 < sum(one.variant.bytes for one in bounded) <= 33e9


def test_a_size_gives_a_mix_or_the_runs_own_refusal(tmp_path):
    source = wp.load(write(tmp_path / "m.safetensors", block_model()))
    limit = wp.save(wp.quantize(source, "int8-convrot"), dry_run=True).output_bytes - 1000
    report = wp.save(wp.quantize(source, "recommended", gpu="RTX 3060", size=limit))
    assert {t.format.split()[0] for t in report.tensors} == {"bf16", "int8-convrot", "w4a8"}
    assert report.output.stat().st_size <= limit
    with pytest.raises(wp.WeightpressError, match="the smallest file"):
        format_table(source, {"gpu": "RTX 3060", "size": "100kB"}, ComfyUI())


def test_keeping_writes_no_model_unless_a_name_is_given(model, tmp_path, run):
    source = wp.save(wp.quantize(wp.load(model), "int8-convrot")).output
    before = set(tmp_path.iterdir())
    command = "quantize", source, "--format", "recommended", "--gpu", "RTX 3060", "--ram", "32"
    code, out, _ = run(*command, "--report", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert code == 0 and "Keep it as it is" in out
    assert set(tmp_path.iterdir()) - before == {tmp_path / "r.json"}
    assert (report["output"], report["output_bytes"]) == (source.name, source.stat().st_size)
    assert run(*command, "-o", tmp_path / "copy.safetensors")[0] == 0
    assert read(tmp_path / "copy.safetensors").keys() == read(source).keys()
    assert wp.compare(wp.load(source), wp.load(tmp_path / "copy.safetensors")).error == 0
    out = run("quantize", model, source, *command[2:], "--overwrite", "--dry-run")
    assert "is the input" in out[2] or "kept" in out[1]


def test_the_save_node_keeps_too(tmp_path, monkeypatch):
    host = StubHost(tmp_path, monkeypatch)
    folder = host.models / "diffusion_models"
    source = write(tmp_path / "m.safetensors", block_model())
    kept = wp.save(wp.quantize(wp.load(source), "w4a8"), folder / "m.safetensors").output
    inputs = {"checkpoint": host.load(kept), "gpu": "RTX 3060"}
    plan = host.run("WeightpressQuantize", **inputs).outputs[0]
    shown = json.loads(host.run("SaveSafetensors", checkpoint=plan).ui["weightpress"][0])
    assert shown["kept"] and list(folder.iterdir()) == [kept]
    host.run("SaveSafetensors", checkpoint=plan, filename="copy")
    assert len(without_origin(folder / "copy.safetensors")) == len(without_origin(kept))


def test_enlarging_a_quantized_file_warns_before_the_work(model, run, monkeypatch):
    source = wp.save(wp.quantize(wp.load(model), "q4_k")).output

    def interrupted(jobs):
        raise KeyboardInterrupt

    monkeypatch.setattr("weightpress.cli.writing.run", interrupted)
    assert "% larger" in run("quantize", source, "--format", "int8")[2]
    assert "larger" not in run("quantize", model, "--format", "int8")[2]


def test_a_model_that_cannot_be_quantized_is_kept(tmp_path):
    source = write(tmp_path / "m.safetensors", {"decoder.conv_in.weight": noise(8, 4, 3, 3)})
    report = wp.save(wp.quantize(wp.load(source), "recommended", gpu="RTX 3060"))
    assert report.kept and "cannot be quantized" in str(report)


def test_a_like_file_decides(model):
    like = wp.save(wp.quantize(wp.load(model), "mxfp8")).output
    report = wp.save(wp.quantize(wp.load(model), "recommended", like=like), dry_run=True)
    assert {tensor.format for tensor in report.tensors} == {"bf16", "mxfp8", "fp8"}


def test_with_no_format_it_writes_fp8_and_names_the_better_one(run, model):
    code, out, _ = run("quantize", model, "--gpu", "RTX 3060")
    assert code == 0 and "_fp8_scaled" in out and "int8-convrot is native" in out
    assert "recommended" not in run("quantize", model, "--gpu", "3060", "--format", "int8")[1]


@pytest.mark.parametrize(
    ("name", "gibibytes", "native"),
    [
        ("rtx-3060-ti", 8, 3), ("RTX 4060Ti16GB", 16, 4), ("RTX 3060 8G", 8, 3), ("3060", 12, 3),
        ("7900 XTX", 24, 3), ("AMD Radeon RX 7600 XT", 16, 3), ("RTX 3050 Ti", 4, 3),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16, 4), ("RTX 2070 with Max-Q Design", 8, 3),
        ("GeForce RTX\u2122 4090", 24, 4), ("NVIDIA RTX 4070 Ti SUPER", 16, 4),
        ("RTX 3060, 11,99 GB", 12, 3), ("GTX1660 Super", 6, 0), ("Intel(R) Arc(TM) B580", 12, 0),
        ("AMD Radeon 6700 XT", 12, 0), ("RTX A4000", 16, 3), ("RTX 2060", 6, 3), ("sm_89", None, 4),
        ("RTX 4060 Ti", None, 4), ("RX 7900", None, 3), ("RTX 3080", None, 3),
        ("Future 9 48GB", 48, 0),
        ("RTX 5090 Laptop", 24, 6), ("Quadro T2000", None, 0), ("RX 9070 XT", 16, 4),
    ],
)  # fmt: skip
def test_gpu_names_as_people_write_them(name, gibibytes, native):
    gpu = named_gpu(name)
    assert (gpu.memory and round(gpu.memory / 2**30), len(gpu.native)) == (gibibytes, native)


def test_memory_is_asked_for_and_never_guessed(tmp_path):
    with pytest.raises(wp.WeightpressError, match="Add its memory"):
        named_gpu("Future 9")
    assert "Add the memory" in str(planned(tmp_path, "Wan 1.3B", "RX 7900"))
    for name in ("Apple M4 Max 64 GB", "Ryzen AI Max+ 395 64GB", "DGX Spark 64GB"):
        assert Machine.of(name).ram == 64 << 30 and Machine.of(name).room(False) < 40 << 30
    assert {parse_ram(text) for text in ("32", "32GB", "32 GiB", "32,0 g", 32, 32 << 30)} == {
        32 << 30
    }
    with pytest.raises(wp.WeightpressError, match="not a size of main memory"):
        parse_ram("32 bananas")
