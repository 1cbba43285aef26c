"""A new format, convention, container or family is one definition and one row of a table."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import declaration_of, decoded, noise, read, relative_error, scaled, write

import weightpress as wp
from weightpress.core.architectures import families
from weightpress.core.base.dtypes import byte_count
from weightpress.core.containers.base import Header
from weightpress.core.containers.kinds import OUTPUT_KINDS, OutputKind
from weightpress.core.conventions import READERS
from weightpress.core.conventions.scales import claim_scaled
from weightpress.core.formats import FORMATS
from weightpress.core.formats.base import Format, Matmul, Part, Support
from weightpress.core.output import destination
from weightpress.core.weights.weights import Inputs
from weightpress.kernels.backend import Scales
from weightpress.kernels.numbers import INT8, byte_table

NAME = "blocks.0.attn.weight"


@dataclass(frozen=True)
class Int8By64(Format):
    id, column_multiple, fallback = "int8x64", 64, "int8"
    support = Support((0, 40), Matmul.INT8)

    @property
    def declaration(self):
        return {"format": "int8_by_64"}

    def layout(self, shape):
        return {
            "weight": Part("I8", shape),
            "weight_scale": Part("F32", (shape[0], shape[1] // 64)),
        }

    def encode(self, values, settings, parts, backend):
        parts["weight_scale"][:] = backend.block_amax(values, (1, 64)) / np.float32(127)
        scales = Scales(parts["weight_scale"], (1, 64))
        return backend.encode(values, scales, INT8, "byte", parts["weight"].view(np.uint8))

    def decode(self, parts, out, backend):
        scales = Scales(parts["weight_scale"], (1, 64))
        return backend.decode(parts["weight"].view(np.uint8), scales, byte_table(INT8.values), out)


def test_a_format(model, run, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "int8x64", Int8By64())
    output = tmp_path / "model_a_int8x64.safetensors"
    assert "after 0.33" in run("quantize", model, "--format", "int8x64")[1]
    assert declaration_of(read(output), "blocks.0.attn") == {"format": "int8_by_64"}
    assert relative_error(decoded(output)[NAME], read(model)[NAME]) < 0.007
    assert "int8x64 (3 tensors)" in run("inspect", output)[1]


def test_a_convention(tmp_path, monkeypatch):
    def read_gain(claims):
        for layer, name in claims.ending(".gain"):
            claim_scaled(claims, f"{layer}.weight", name, Inputs())

    codes, scale = scaled(noise(256, 256))
    path = write(tmp_path / "m.safetensors", {NAME: codes, "blocks.0.attn.gain": scale})
    with pytest.raises(wp.WeightpressError):
        decoded(path)
    monkeypatch.setitem(READERS, "gain", read_gain)
    assert torch.equal(decoded(path)[NAME], codes.float() * scale)


def test_an_output_container(model, tmp_path, monkeypatch):
    def make_header(tensors, metadata):
        offsets, end = {}, 2048
        for name, dtype, shape in tensors:
            offsets[name], end = end, end + byte_count(dtype, shape)
        return Header(f"RAW{metadata}".encode().ljust(2048), offsets, end)

    raw = OutputKind((".raw",), make_header, verify=lambda staged, final, header: None)
    monkeypatch.setattr(destination, "OUTPUT_KINDS", (*OUTPUT_KINDS, raw))
    checkpoint, folder = wp.quantize(wp.load(model)), tmp_path / "out"
    assert wp.save(checkpoint, folder / "one.raw").output.read_bytes().startswith(b"RAW")
    wp.save(checkpoint, folder / "many.raw", shard_size="100KB")
    shards = set(json.loads((folder / "many.raw.index.json").read_text())["weight_map"].values())
    assert len(shards) > 1 and shards == {path.name for path in folder.glob("many-*.raw")}
    with pytest.raises(wp.WeightpressError, match=r"\.gguf or \.raw"):
        wp.save(checkpoint, folder / "model.ckpt")


def test_a_family(model, monkeypatch):
    new = families.Family("Novel", "blocks.1.mlp.", keep="mlp")
    monkeypatch.setattr(families, "FAMILIES", (new, *families.FAMILIES))
    assert "Novel needs it in 16 bits" in str(wp.save(wp.quantize(wp.load(model)), dry_run=True))
