import itertools
import math
import random
import re

import pytest
from helpers import noise, write

import weightpress as wp
from weightpress.core.hardware.matmul import has_exact_inputs
from weightpress.core.planning.budget import cheapest


@pytest.fixture
def deep(tmp_path):
    names = [f"blocks.{n}.{kind}.weight" for n in range(12) for kind in ("q", "k", "mlp.2")]
    names += ["blocks.3.modulation.lin.weight", "head.weight"]
    tensors = {name: noise(256, 256, seed=seed) for seed, name in enumerate(names)}
    return write(tmp_path / "deep.safetensors", tensors, {"config": "x" * 3000})


def formats_of(report):
    return {tensor.name: tensor.format for tensor in report.tensors}


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("size", [1_600_000, 1_900_001, 2_500_000, 3_333_333, 4_800_000])
def test_lands_just_below_the_size(deep, format, size):
    report = wp.save(wp.quantize(wp.load(deep), format, size=size, effort="fast"))
    assert 0.98 * size <= report.output.stat().st_size <= size
    assert formats_of(report)["blocks.3.modulation.lin.weight"] in ("int8-convrot", "fp8", "bf16")


def test_bits_and_the_rule_for_sensitive_layers(deep, run, tmp_path):
    assert run("quantize", deep, "--bits", 5.5, "--format", "nvfp4")[0] == 0
    report = wp.save(wp.load(tmp_path / "deep_mixed.safetensors"), dry_run=True)
    layers = [tensor for tensor in report.tensors if tensor.name.startswith("blocks")]
    bits = 8 * sum(t.bytes for t in layers) / sum(math.prod(t.shape) for t in layers)
    assert 5.4 < bits < 5.52  # The report's bytes include the declarations.
    assert {t.format for t in layers if re.match(r"blocks\.(0|11)\.", t.name)} == {"fp8"}


def test_w4a4_is_the_last_resort_and_gets_8_bit_inputs(tmp_path):
    layers = {f"blocks.{n}.q.weight": noise(256, 256, seed=n) for n in range(12)}
    source = wp.load(write(tmp_path / "m.safetensors", layers))

    def used(bits):
        return wp.quantize(source, bits=bits).plan().formats

    assert {format.id for format in used(5)} == {"w4a8", "int8-convrot"}
    assert {(format.id, format.input_bits) for format in used(4.3)} == {("w4a4", 8), ("w4a8", 8)}


def test_widths_that_w4a8_cannot_take_get_nvfp4_only_if_the_gpu_runs_it(tmp_path):
    layers = {f"blocks.{n}.q.weight": noise(256, 576, seed=n) for n in range(12)}
    source = wp.load(write(tmp_path / "m.safetensors", layers))

    def narrow_layers(gpu):
        weights = wp.quantize(source, bits=6, gpu=gpu).plan().weights.values()
        return {(one.format.id, has_exact_inputs(one)) for one in weights if one.format.packed}

    assert narrow_layers(None) == narrow_layers("RTX 5090") == {("nvfp4", True)}
    assert narrow_layers("RTX 3060") == {("w4a4", True)}


def test_a_much_better_gguf_file_is_pointed_out(deep):
    def text(**options):
        return str(wp.save(wp.quantize(wp.load(deep), **options), dry_run=True))

    assert "A GGUF file of this size" in text(bits=7)
    assert "A GGUF file of this size" not in text(bits=7, format="w4a8") + text(bits=12)


def test_a_recipe_pins_its_layers(deep, tmp_path):
    (tmp_path / "r.yaml").write_text("layers: {blocks.5.: fp8}")
    report = wp.save(wp.quantize(wp.load(deep), size="1.8MB", recipe=tmp_path / "r.yaml"))
    assert formats_of(report)["blocks.5.q.weight"] == "fp8" and report.output_bytes <= 1_800_000


def test_a_budget_out_of_reach_names_the_smallest(deep, refused, run, tmp_path):
    error = refused("quantize", deep, "--size", "1MB")
    smallest = int(re.search(r"\(([\d,]+) bytes\)", error)[1].replace(",", ""))
    assert "smallest" in refused("quantize", deep, "--size", smallest - 1)
    assert "fits as it is" in refused("quantize", deep, "--size", "1GB")
    assert "bits" in refused("quantize", deep, "--bits", "nan")
    assert "Only one" in refused("quantize", deep, "--bits", 6, "--like", deep)
    assert run("quantize", deep, "--size", smallest)[0] == 0
    assert (tmp_path / "deep_mixed.safetensors").stat().st_size == smallest
    flags = "--size", smallest, "--shard-size", "100kB", "-o", tmp_path / "shards"
    assert "the smallest file" in refused("quantize", deep, *flags)


def test_a_quantized_source_never_grows(deep, refused):
    source = wp.save(wp.quantize(wp.load(deep))).output
    assert "fits as it is" in refused("quantize", source, "--size", "3MB")
    report = wp.save(wp.quantize(wp.load(source), size="2.2MB", effort="fast"))
    layers = {(t.format, t.converted) for t in report.tensors if t.name.startswith("blocks")}
    assert layers - {("w4a4", True)} == {("fp8", False), ("w4a8", True)}
    assert 2.15e6 < report.output_bytes <= 2.2e6


@pytest.mark.parametrize("seed", range(10))
def test_the_choice_is_the_best_of_all_for_layers_of_one_size(seed):
    chance = random.Random(seed)
    sizes = {name: [4, 8, 12] for name in "abcdef"}
    costs = {name: [(w := chance.lognormvariate(0, 2)), w / 10, 0] for name in sizes}
    room = chance.randrange(24, 72)
    every = (
        dict(zip(sizes, picks, strict=True)) for picks in itertools.product(range(3), repeat=6)
    )
    fitting = [picks for picks in every if sum(sizes[n][at] for n, at in picks.items()) <= room]
    best = min(fitting, key=lambda picks: sum(costs[n][at] for n, at in picks.items()))
    assert cheapest(sizes, costs, room) == best


@pytest.mark.parametrize("target", ["comfy", "any"])
def test_a_named_release_decides_the_formats_for_any_target(model, target):
    planned = wp.quantize(wp.load(model), bits=3.9, target=target)
    report = wp.save(planned, dry_run=True, comfyui_release="0.45")
    assert "w3a8" in {tensor.format for tensor in report.tensors}
