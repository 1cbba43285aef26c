"""Files whose header is sound, but whose download went wrong."""

import pytest
import torch
from faulty_files import repair
from helpers import block_model, noise, raw, read, write

import weightpress as wp


def problems(path):
    return [problem["kind"] for problem in wp.inspect(path).to_dict()["problems"]]


def test_bytes_after_the_last_tensor(model, run):
    model.write_bytes(model.read_bytes() + b"appended by some tool")
    assert "21 bytes follow the last tensor" in run("quantize", model)[2]
    clean = read(repair(model, "trailing_bytes", run))
    assert {n: raw(t) for n, t in clean.items()} == {n: raw(t) for n, t in block_model().items()}


@pytest.mark.parametrize("span", [(0.2, 1), (0.93, 1), (0.41, 0.52), (0.01, 0.3)], ids=str)
def test_a_part_that_never_arrived(model, run, span):
    data = bytearray(model.read_bytes())
    start, stop = (int(share * len(data)) for share in span)
    data[start:stop] = bytes(stop - start)
    model.write_bytes(data)
    assert problems(model) == ["zero_filled"]
    code, _, warning = run("quantize", model)
    size = float(warning.split("about ")[1].split()[0])
    assert code == 0 and size == pytest.approx((stop - start) / 1000, abs=0.02)
    assert "are zero bytes" in warning


def test_a_real_models_zeros_are_no_problem(tmp_path, run):
    padded, widened = noise(400, 256), noise(256, 512)
    padded[300:], widened[:, 16:] = 0, 0
    tensors = block_model() | {"embed_tokens.weight": padded, "x_embedder.weight": widened}
    for number in range(2):
        tensors[f"zero_convs.{number}.weight"] = torch.zeros(128, 256, 1, 1).bfloat16()
        tensors[f"zero_convs.{number}.bias"] = torch.zeros(128).bfloat16()
    path = write(tmp_path / "m.safetensors", tensors)
    assert problems(path) == []
    assert run("convert", path)[2] == ""
