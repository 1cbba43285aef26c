import faulty_files
import pytest
import torch
from helpers import block_model, noise, write

import weightpress as wp

KINDS = "undeclared input_clips zero_scale header_prefix "
KINDS += "legacy_not_e4m3 scaled_16_bit ignored_scale packed_probe"


@pytest.mark.parametrize("kind", KINDS.split())
def test_each_fault_is_named_and_its_repair_works(tmp_path, run, kind):
    sound = block_model() | {
        "patch_embedding.weight": noise(8, 4, 2, 2),
        "txt_in.weight": noise(16, 64),
    }
    path = write(
        tmp_path / "my model.safetensors", *getattr(faulty_files, kind)(sound, "blocks.0.attn")
    )
    repaired = faulty_files.repair(path, kind, run)
    assert wp.compare(wp.load(path), wp.load(repaired)).error < 0.03
    assert (wp.inspect(path).to_dict()["oldest_comfyui"] is None) == (kind != "input_clips")


@pytest.mark.parametrize(
    ("prefix", "format", "convention", "oldest", "gpus"),
    [
        ("", "fp8", "comfy", "0.3.68", "RTX 40"),
        ("net.", "fp8", "comfy", "0.4", "RTX 40"),
        ("", "fp8", "legacy", "any", "RTX 40"),
        ("", "nvfp4", "comfy", "0.8", "RTX 50"),
    ],
)
def test_where_a_file_loads(tmp_path, prefix, format, convention, oldest, gpus):
    tensors = block_model(prefix) | {f"{prefix}head.modulation": noise(2)}
    source = wp.load(write(tmp_path / "m.safetensors", tensors))
    facts = wp.inspect(wp.save(wp.quantize(source, format), convention=convention).output).to_dict()
    assert (facts["architecture"], facts["oldest_comfyui"], facts["problems"]) == (
        "Wan",
        oldest,
        [],
    )
    assert facts["native_gpus"].startswith(gpus)


def test_shards_are_a_problem_that_convert_mends(model, tmp_path, run):
    first = wp.save(wp.load(model), tmp_path / "s.safetensors", shard_size="200kB").files[-1]
    assert [p["kind"] for p in wp.inspect(first).to_dict()["problems"]] == ["container"]


def test_the_panel_says_a_fault_of_many_layers_once(tmp_path):
    tensors = {f"blocks.{n}.a.weight": noise(64, 64).to(torch.float8_e4m3fn) for n in range(4)}
    tensors |= {f"blocks.{n}.a.weight_scale": torch.full((3,), 0.5) for n in range(4)}
    view = wp.inspect(write(tmp_path / "m.safetensors", tensors)).view("graph")
    assert len(view["problems"]) == 4 and not any(one["mendable"] for one in view["problems"])
    assert sum("The same holds for 3 more" in note["cause"] for note in view["notes"]) == 1
