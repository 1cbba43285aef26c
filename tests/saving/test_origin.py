"""An output's origin decides what is skipped, what is already saved, and what is stale."""

import json
import os
import re

import pytest
import torch
from helpers import block_model, noise, read, write
from safetensors import safe_open
from stub_host import StubHost

import weightpress as wp
from weightpress.kernels.backend import Backend

LAYER = "blocks.1.mlp.weight"


def origin(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["weightpress_origin"]


def lora_file(path, seed=0):
    down, up = noise(4, 256, seed=seed), noise(256, 4, seed=9)
    return write(path, {"blocks.0.attn.lora_A.weight": down, "blocks.0.attn.lora_B.weight": up})


def change_in_place(path, name):
    """Change one value in the middle of a tensor, and keep the file's size and time."""
    status, tensors = path.stat(), read(path)
    tensors[name].view(-1)[tensors[name].numel() // 2] += 0.001
    write(path, tensors, {"config": "{}"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def test_the_origin_goes_by_content_and_not_by_name_container_or_chunks(tmp_path, monkeypatch):
    tensors = block_model() | {"blocks.2.wide.weight": noise(300, 1100, seed=7)}
    first = write(tmp_path / "a.safetensors", tensors)
    torch.save(dict(sorted(tensors.items())), second := tmp_path / "other name.pt")
    outputs = [wp.save(wp.quantize(wp.load(first))).output]
    monkeypatch.setattr(Backend, "chunk_elements", 7000)
    outputs += [wp.save(wp.quantize(wp.load(first)), tmp_path / "b.sft", backend="torch").output]
    outputs += [wp.save(wp.quantize(wp.load(second))).output]
    assert re.fullmatch("[0-9a-f]{32}:[0-9a-f]{32}", origin(outputs[0]))
    assert len({origin(path) for path in outputs}) == 1


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "q4_k"])
def test_a_skipped_output_is_untouched_and_keeps_its_figures(model, tmp_path, format):
    plan = wp.quantize(wp.apply_lora(wp.load(model), lora_file(tmp_path / "l.sft")), format)
    written = wp.save(plan, skip_existing=True)
    time = written.output.stat().st_mtime_ns
    skipped = wp.save(plan, skip_existing=True, overwrite=True)
    assert (written.skipped, skipped.skipped) == (False, True)
    assert skipped.output.stat().st_mtime_ns == time and "Already saved" in str(skipped)
    assert skipped.error == pytest.approx(written.error, rel=1e-4)
    assert skipped.lora.survives == pytest.approx(written.lora.survives, rel=1e-4)


@pytest.mark.parametrize("options", [{"shard_size": "200kB"}, {"convention": "sidecar"}], ids=str)
def test_an_output_of_several_files_is_skipped_only_whole(model, options):
    plan = wp.quantize(wp.load(model))
    written = wp.save(plan, **options)
    assert wp.save(plan, skip_existing=True, **options).error == pytest.approx(written.error, 1e-4)
    written.files[1].unlink()
    assert not wp.save(plan, skip_existing=True, overwrite=True, **options).skipped


@pytest.mark.parametrize("change", ["row", "copied", "lora", "strength", "effort"])
def test_a_stale_output_is_not_skipped(model, tmp_path, run, refused, change):
    lora, output = lora_file(tmp_path / "l.safetensors"), tmp_path / "out.safetensors"
    command = ["quantize", model, "--format", "int8", "-o", output, "--skip-existing"]
    flags = {"--lora": f"{lora}:0.8", "--effort": "fast"}
    assert run(*command, *(word for pair in flags.items() for word in pair))[0] == 0
    old = output.read_bytes()
    if change in ("row", "copied"):
        change_in_place(model, LAYER if change == "row" else "img_in.weight")
    elif change == "lora":
        lora_file(lora, seed=1)
    else:
        flags |= {"--lora": f"{lora}:0.7"} if change == "strength" else {"--effort": "best"}
    command += [word for pair in flags.items() for word in pair]
    cause = "these options" if change in ("strength", "effort") else "other weights"
    assert cause in refused(*command)
    assert "Wrote" in run(*command, "--overwrite")[1] and output.read_bytes() != old


def test_another_calibration_is_another_origin(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(64, 64))
    source, origins = write(tmp_path / "m.safetensors", module.state_dict()), []
    for seed in (0, 1):
        recorder = wp.Recorder(module, probes=0)
        with recorder.recording():
            module(noise(200, 64, seed=seed).float())
        recorder.snapshot().save(stored := tmp_path / f"{seed}.safetensors")
        for calibration in (recorder.snapshot(), stored):
            plan = wp.quantize(wp.load(source), "int8", preset="all", calibration=calibration)
            origins.append(origin(wp.save(plan, overwrite=True).output))
    assert origins[0] == origins[1] != origins[2] == origins[3]


@pytest.mark.parametrize("damage", ["no origin", "layer", "copied"])
def test_a_file_with_no_origin_or_with_damage_is_not_finished(model, damage):
    plan = wp.quantize(wp.load(model))
    output = wp.save(plan).output
    data, tensors = output.read_bytes(), read(output)
    if damage == "no origin":
        data = data.replace(b"weightpress_origin", b"weightpress_0rigin")
    else:
        tensor = tensors[LAYER if damage == "layer" else "img_in.weight"]
        rows = tensor[100:110].view(torch.uint8).numpy().tobytes()
        data = data.replace(rows, bytes(len(rows)))
    output.write_bytes(data)
    with pytest.raises(wp.WeightpressError, match="exists already"):
        wp.save(plan, skip_existing=True)


def test_the_save_node_writes_an_unchanged_workflow_once(tmp_path, monkeypatch):
    host = StubHost(tmp_path, monkeypatch)
    source = write(host.models / "diffusion_models" / "m.sft", block_model(), {"config": "{}"})

    def save():
        (plan,) = host.run("QuantizeFP8Scaled", checkpoint=host.load(source)).outputs
        shown = host.run("SaveSafetensors", checkpoint=plan, save_report=True).ui["weightpress"]
        report = json.loads(shown[0])
        assert 0.02 < report["error"] < 0.03
        return report["output"].removeprefix("m_fp8_scaled"), report["skipped"]

    assert [save(), save()] == [(".safetensors", False), (".safetensors", True)]
    change_in_place(source, LAYER)
    assert [save(), save()] == [("_00001.safetensors", False), ("_00001.safetensors", True)]
    assert len(list((host.output / "weightpress").iterdir())) == 2
