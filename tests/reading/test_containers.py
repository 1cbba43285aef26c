import contextlib
import json

import pytest
import torch
from helpers import block_model, converted, raw, read, write, write_json
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import weightpress as wp


def by_hand(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F32", shape=(1,), span=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


DAMAGED = {
    "empty or cut short": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "not a safetensors file": b"\xff" * 100,
    "cut short inside its header": by_hand({"a": entry()})[:20],
    "tensor 'a': the file is cut short here, by 3 bytes": by_hand({"a": entry()}, b"0"),
    "not valid JSON": by_hand(b"{"),
    "recursion": by_hand(b"[" * 100_000),
    "not UTF-8": by_hand(b'{"\xff": 1}'),
    "not Unicode": by_hand({"\ud800": entry()}, b"0000"),
    "not a JSON object": by_hand([]),
    "'a' occurs twice": by_hand(b'{"a": 1, "a": 2}'),
    "other than text": by_hand({"__metadata__": {"a": 1}}),
    "dtype 'F33' is unknown": by_hand({"a": entry("F33")}, b"0000"),
    "[-1] is not a list of sizes": by_hand({"a": entry(shape=[-1])}, b"0000"),
    "[True] is not a list of sizes": by_hand({"a": entry(shape=[True])}, b"0000"),
    "too large": by_hand({"a": entry(shape=[0, 2**62, 2**62], span=(0, 0))}),
    "not two positions": by_hand({"a": entry(span=[0])}, b"0000"),
    "not the size of F32 [2]": by_hand({"a": entry(shape=[2])}, b"0000"),
    "overlaps": by_hand({"a": entry(), "b": entry(span=(2, 6))}, b"000000"),
    "leaves a gap": by_hand({"a": entry(span=(4, 8))}, b"00000000"),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damaged_file(tmp_path, refused, cause):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(DAMAGED[cause])
    error = refused("quantize", path)
    assert cause in error and "bad.safetensors" in error and "again" in error


@given(at=st.integers(0, 180), byte=st.sampled_from(b'019-.e,:"[]{} \0\xff'))
@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_what_we_accept_the_library_accepts(tmp_path, at, byte):
    header = {"__metadata__": {"k": "v"}, "a": entry(), "b": entry("U8", (2, 5), (4, 14))}
    data = bytearray(by_hand(header, bytes(40))[:-26].ljust(181))
    data[at] = byte
    path = tmp_path / "changed.safetensors"
    path.write_bytes(data[: len(by_hand(header)) + 14])
    with contextlib.suppress(wp.WeightpressError):
        names = set(wp.load(path).opened.weights)
        if "bytes follow the last tensor" in str(wp.inspect(path)):
            return
        with safe_open(path, "numpy") as file:
            assert set(file.keys()) == names


def test_every_dtype_and_shape_passes_through_aligned(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e5m2"
    tensors = {
        f"{name} {shape} é<\n": torch.ones(shape).to(getattr(torch, name))
        for name in names.split()
        for shape in [(), (0,), (3, 0), (3,), (2, 3, 5)]
    }
    report = wp.save(wp.load(write(tmp_path / "in.safetensors", tensors)))
    result, data = read(report.output), report.output.read_bytes()
    assert {name: raw(t) for name, t in result.items()} == {n: raw(t) for n, t in tensors.items()}
    start = 8 + int.from_bytes(data[:8], "little")
    assert start % 256 == 0 and report.output_bytes == len(data)
    for name, stored in json.loads(data[8:start]).items():
        if name != "__metadata__":
            assert stored["data_offsets"][0] % tensors[name].element_size() == 0


@pytest.fixture
def shards(tmp_path):
    weight_map = {}
    for number, (name, tensor) in enumerate(block_model().items(), 1):
        weight_map[name] = f"part-{number:05}-of-00006.safetensors"
        write(tmp_path / "set" / weight_map[name], {name: tensor}, {f"key{number}": "value"})
    write_json(tmp_path / "set" / "part.safetensors.index.json", {"weight_map": weight_map})
    return tmp_path / "set"


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("opened", ["", "part-00003-of-00006.safetensors"])
def test_shards_open_from_the_folder_or_any_one(shards, opened, indexed):
    if not indexed:
        (shards / "part.safetensors.index.json").unlink()
    checkpoint = wp.load(shards / opened)
    assert len(checkpoint.metadata) == 6
    result = converted(checkpoint)
    assert all(raw(result[name]) == raw(tensor) for name, tensor in block_model().items())


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard(shards, refused, indexed):
    (shards / "part-00004-of-00006.safetensors").unlink()
    if not indexed:
        (shards / "part.safetensors.index.json").unlink()
    assert "missing: part-00004-of-00006.safetensors" in refused("quantize", shards)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x", "C:x", "..\\x", "", 5, ["x"], "a\0"])
def test_index_cannot_leave_its_folder(shards, refused, name):
    index = write_json(shards / "part.safetensors.index.json", {"weight_map": {"a": name}})
    assert "not a file in its own folder" in refused("quantize", index)


def test_index_naming_an_absent_tensor(shards, refused):
    weight_map = {"ghost": "part-00001-of-00006.safetensors"}
    write_json(shards / "part.safetensors.index.json", {"weight_map": weight_map})
    assert "tensor 'ghost'" in refused("quantize", shards)


def test_tensor_in_two_shards(tmp_path, refused):
    for number in (1, 2):
        write(tmp_path / f"x-0000{number}-of-00002.safetensors", block_model())
    assert "not of one set" in refused("quantize", tmp_path)


def test_folder_with_none_or_several(tmp_path, refused):
    assert "no checkpoint" in refused("inspect", tmp_path)
    for name in "ab":
        write(tmp_path / f"{name}.safetensors", block_model())
    assert "a.safetensors, b.safetensors" in refused("quantize", tmp_path)
    assert "no such file" in refused("inspect", tmp_path / "c.safetensors")
