"""What holds for any weights: each format's bound, equal bytes, and lossless conversion."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import STOCK_FORMATS, converted, decoded, raw, write
from hypothesis import given, settings
from hypothesis import strategies as st

import weightpress as wp

NAME = "blocks.0.a.weight"


@st.composite
def weights(draw):
    shape = 32 * draw(st.integers(1, 5)), 64 * draw(st.integers(1, 5))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = random.standard_t(draw(st.sampled_from([1.5, 3, 100])), shape).clip(-1e3, 1e3)
    values *= random.random(shape) < draw(st.sampled_from([1, 0.5, 0.01, 0]))
    values *= 10 ** random.uniform(-draw(st.integers(0, 4)), 0, (shape[0], 1))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    size = draw(st.integers(-5, 1) if dtype == torch.float16 else st.integers(-20, 12))
    return torch.from_numpy(values * 10.0**size).to(dtype)


def plan(folder, weight, format, effort="fast"):
    source = write(Path(folder) / "m.safetensors", {NAME: weight})
    return wp.quantize(wp.load(source), format, effort=effort, preset="all")


def block_amax(x, group):
    return x.abs().unflatten(1, (-1, group)).amax(2).repeat_interleave(group, 1)


# Half a step of each format's grid, from its definition.
ELEMENT_BOUNDS = {
    "fp8": lambda x: x.abs() / 2**4 + x.abs().max() / 448 / 2**10,
    "fp8-e5m2": lambda x: x.abs() / 2**3 + x.abs().max() / 57344 / 2**17,
    "int8": lambda x: block_amax(x, x.shape[1]) / 127 / 2,
    "mxfp8": lambda x: x.abs() / 2**4 + block_amax(x, 32) / 224 / 2**10,
    "nvfp4": lambda x: block_amax(x, 16) / 6 * (1 + 2**-4) + x.abs().max() / 448 / 2**10,
}
# Rotation keeps a row's length, and no rotated value exceeds it. A level is off by at most:
ROTATED_BOUNDS = {"int8-convrot": 1 / 254, "w4a4": 1 / 14, "w4a8": 0.11, "w6a8": 0.045}
ROTATED_BOUNDS |= {"w3a8": 0.2, "w5a8": 0.075}


@pytest.mark.parametrize("format", STOCK_FORMATS)
@settings(max_examples=25)
@given(weight=weights())
def test_error_is_within_the_formats_bound(format, weight):
    with tempfile.TemporaryDirectory() as folder:
        fast, best = (
            wp.save(plan(folder, weight, format, effort), Path(folder) / effort)
            for effort in ("fast", "best")
        )
        exact = weight.double()
        error, least = (decoded(one.output)[NAME].double() - exact for one in (fast, best))
    assert least.norm() <= error.norm() * 1.001 + exact.norm() * 1e-6
    if format in ELEMENT_BOUNDS:
        assert (error.abs() <= ELEMENT_BOUNDS[format](exact) * 1.0001).all()
    else:
        size = 256 if weight.shape[1] == 256 else 64
        block = torch.ones(4, 4, dtype=torch.float64) / 2 - torch.eye(4).flip(0)
        rotation = block
        while len(rotation) < size:
            rotation = torch.kron(rotation, block)
        exact, error = ((x.unflatten(1, (-1, size)) @ rotation).flatten(1) for x in (exact, error))
        assert (
            error.abs() <= block_amax(exact, exact.shape[1]) * ROTATED_BOUNDS[format] * 1.001
        ).all()


@pytest.mark.parametrize("format", STOCK_FORMATS)
@settings(max_examples=4)
@given(weight=weights())
def test_backends_agree(fast_backend_name, format, weight):
    with tempfile.TemporaryDirectory() as folder:
        planned = plan(folder, weight[:32], format)
        ours, theirs = (converted(planned, backend=name) for name in (fast_backend_name, "torch"))
    assert list(map(raw, map(ours.get, theirs))) == list(map(raw, theirs.values()))


@settings(max_examples=40)
@given(weights(), st.sampled_from(STOCK_FORMATS), st.data())
def test_convert_changes_no_number(weight, format, data):
    conventions = ["comfy", "legacy", "deepseek", "sidecar"] if format == "fp8" else ["comfy"]
    with tempfile.TemporaryDirectory() as folder:
        path = wp.save(plan(folder, weight, format)).output
        first = decoded(path)[NAME]
        for step in range(2):
            options = {"convention": data.draw(st.sampled_from(conventions))}
            conventions = ["deepseek"] if options["convention"] == "deepseek" else conventions
            options["shard_size"] = data.draw(st.sampled_from([None, 1000]))
            path = wp.save(wp.convert(wp.load(path)), Path(folder) / str(step), **options).output
            assert raw(decoded(path)[NAME]) == raw(first)
