"""Finding a checkpoint's files: shards of a variant, missing parts, and crowded folders."""

import pytest
from helpers import block_model, converted, raw, scaled, write, write_json

import weightpress as wp
from weightpress.core.containers import folders

STEM = "diffusion_pytorch_model"
VARIANTS = [
    (STEM + "-{}.fp16.safetensors", f"{STEM}.safetensors.fp16.index.json"),
    (STEM + "-{}.fp16.safetensors", f"{STEM}.safetensors.index.fp16.json"),
    (STEM + ".fp16-{}.safetensors", f"{STEM}.safetensors.index.fp16.json"),
    (STEM + "-{}.fp16.safetensors", None),
    (STEM + "-{}_fp8 (1).safetensors", None),
]


def write_shards(folder, name, index):
    model = block_model()
    files = {key: name.format(f"{n % 2 + 1:05}-of-00002") for n, key in enumerate(model)}
    for file in set(files.values()):
        write(folder / file, {key: model[key] for key in model if files[key] == file})
    if index:
        write_json(folder / index, {"weight_map": files})
    return sorted(folder / file for file in set(files.values()))


@pytest.mark.parametrize(("name", "index"), VARIANTS)
def test_a_shard_stands_for_its_whole_set(tmp_path, name, index):
    first, second = write_shards(tmp_path, name, index)
    expected = {key: raw(tensor) for key, tensor in block_model().items()}
    for path in (tmp_path, first, second):
        assert {key: raw(tensor) for key, tensor in converted(wp.load(path)).items()} == expected
    second.unlink()
    with pytest.raises(wp.WeightpressError, match="1 of its 2 shards are missing"):
        wp.load(first)


@pytest.mark.parametrize(("name", "index"), VARIANTS[:3])
def test_a_folder_made_from_a_variant_has_the_plain_names(tmp_path, name, index):
    write_shards(tmp_path / "in", name, index)
    write_json(tmp_path / "in/config.json", {"width": 256})
    wp.save(wp.convert(wp.load(tmp_path / "in")), tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        f"{STEM}-00001-of-00002.safetensors",
        f"{STEM}-00002-of-00002.safetensors",
        f"{STEM}.safetensors.index.json",
    ]


@pytest.mark.parametrize("has_index", [True, False])
def test_an_expert_that_is_not_downloaded_is_named(tmp_path, refused, has_index):
    pipeline, kind = tmp_path / "wan", ["diffusers", "WanTransformer3DModel"]
    write(pipeline / f"transformer_2/{STEM}.safetensors", block_model())
    write_json(pipeline / "transformer_2/config.json", {})
    if has_index:
        write_json(pipeline / "model_index.json", {"transformer": kind, "transformer_2": kind})
    else:
        (pipeline / "transformer").mkdir()
        write_json(pipeline / "transformer/config.json", {})
    for part in ([], ["--part", "transformer"], ["--part", "diffusion_model"]):
        assert "its part transformer are missing" in refused("quantize", pipeline, *part)
    assert converted(wp.load(pipeline, part="transformer_2")).keys() == block_model().keys()


def test_an_expert_that_the_index_lists_as_null_is_not_missing(tmp_path):
    write(tmp_path / f"transformer/{STEM}.safetensors", block_model())
    index = {"transformer": ["diffusers", "WanTransformer3DModel"], "transformer_2": [None, None]}
    write_json(tmp_path / "model_index.json", index)
    assert converted(wp.load(tmp_path)).keys() == block_model().keys()


def test_opening_files_beside_a_config_reads_each_header_a_few_times(tmp_path, monkeypatch):
    write_json(tmp_path / "config.json", {"quantization_config": {"quant_method": "fp8"}})
    plain = {"blocks.0.attn.weight": block_model()["blocks.0.attn.weight"][:4]}
    codes = {name: scaled(weight)[0] for name, weight in plain.items()}
    paths = [write(tmp_path / f"m{n}.safetensors", codes if n % 8 else plain) for n in range(40)]
    paths += [write(tmp_path / f"a{n}.safetensors", plain) for n in range(40)]
    reads, read_file = [], folders.read_file
    monkeypatch.setattr(folders, "read_file", lambda path: reads.append(path) or read_file(path))
    for path in paths:
        wp.load(path)
    assert len(reads) <= len(paths)
