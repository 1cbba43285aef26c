"""Calibrating through the stock sampler, in a real server."""

import pytest
import torch
from comfy_server import WorkflowFailed, conversion
from helpers import clip_l, noise, read, relative_error, write
from workflows import hooks, prompt, sampling

import weightpress as wp

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_records_over_prompts_and_changes_no_image(comfy, family):
    name = comfy.make(family).name
    nodes = sampling(name, 1)
    dump = {"model": ["loader", 0], "latent": ["sampler", 0], "name": "recorded.safetensors"}
    shown = comfy.run(**nodes, dump=("ProbeDump", dump))["snapshot"]["text"][0]
    assert shown.startswith("1 run,") and "with probes" in shown, shown
    shown = comfy.run(**sampling(name, 2))["snapshot"]["text"][0]
    assert shown.startswith("2 runs,") and "Only 1 of the calibration's 2 runs" in shown
    nodes = sampling(name, 3)
    nodes["snapshot"][1]["reset"] = True
    assert comfy.run(**nodes)["snapshot"]["text"][0].startswith("3 runs,")
    with pytest.raises(WorkflowFailed, match="Nothing was recorded"):
        comfy.run(**sampling(name, 3))
    assert hooks(comfy, nodes) == [0, False]
    assert torch.equal(read(comfy.base / "output" / dump["name"])["latent"], comfy.sample(name)[0])


def test_lora_calibrate_fit_save_and_sample(comfy):
    source, layer = comfy.make("flux"), "diffusion_model.single_blocks.0.linear1"
    up, down = noise(7 * 256, 4) * 10, noise(4, 256, seed=1) * 10
    pair = {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}
    write(comfy.base / "models" / "loras" / "style.safetensors", pair)
    lora = {"model": ["loader", 0], "lora_name": "style.safetensors", "strength_model": 1}
    lora, size = ("LoraLoaderModelOnly", lora), int(0.52 * source.stat().st_size)
    saving = {"folder": "diffusion_models", "overwrite": True}
    fit = {"checkpoint": ["baked", 0], "format": "auto", "effort": "auto", "size": str(size)}
    amax = {"calibration": ["snapshot", 0], "filename": "styled", "overwrite": True}
    for seed in range(2, 6):
        comfy.run(**sampling(source.name, seed, lora=lora, text=prompt(seed)))
    comfy.run(
        **sampling(source.name, 6, lora=lora),
        baked=("WeightpressFromModel", {"model": ["lora", 0]}),
        plain=("WeightpressQuantize", fit),
        fitted=("WeightpressQuantize", fit | {"calibration": ["snapshot", 0]}),
        a=("SaveSafetensors", {"checkpoint": ["plain", 0], "filename": "plain", **saving}),
        b=("SaveSafetensors", {"checkpoint": ["fitted", 0], "filename": "fitted", **saving}),
        amax=("WeightpressSaveAmax", amax),
    )
    assert 0.95 * size < (comfy.models / "fitted.safetensors").stat().st_size <= size
    exact = comfy.sample(source.name, lora=lora)[0]
    plain, fitted = (
        relative_error(comfy.sample(f"{name}.safetensors")[0], exact)
        for name in ("plain", "fitted")
    )
    assert fitted < 0.8 * plain
    assert "styled.json" in comfy.choices("ApplyAmaxArtefact", "artefact")
    comfy.run(**conversion(source.name, ("ApplyAmaxArtefact", {"artefact": "styled.json"})))
    step = "QuantizeFP8Scaled", {"format": "fp8", "calibration": ["saved", 0]}
    saved = "WeightpressLoadCalibration", {"name": "styled.safetensors"}
    outputs = comfy.run(saved=saved, **conversion(source.name, step))
    assert "saves memory but not time" not in outputs["save"]["text"][0]


def test_inputs_of_5000_do_not_clip(comfy):
    source, errors = comfy.make("flux"), {}
    loud = "ProbeLoud", {"conditioning": ["inputs", 0], "peak": 5000}
    for name, extra in {
        "loud": {"calibration": ["snapshot", 0]},
        "clipped": {"fp8_matmul": True},
    }.items():
        step = "QuantizeFP8Scaled", {"format": "fp8", "preset": "all", **extra}
        nodes = sampling(source.name, 1, probes=0, text=loud)
        comfy.run(**nodes, **conversion(source.name, step, filename=name))
        probe = {"name": f"{name}.safetensors", "source": source.name, "layer": "txt_in"}
        errors[name], full_precision = comfy.run(p=("ProbeMatmulError", probe))["p"]["error"]
        assert not full_precision
    assert errors["loud"] < 0.05 and errors["clipped"] > 0.5, errors


def test_cancel_and_nan_leave_no_hook(comfy):
    name = comfy.make("flux").name
    cancelled = sampling(name, 7, sampled=("ProbeCancelling", {"model": ["calibrate", 0]}))
    with pytest.raises(WorkflowFailed, match="interrupted"):
        comfy.run(**cancelled)
    assert hooks(comfy, cancelled) == [0, False]
    broken = sampling(name, 7, text=("ProbeLoud", {"conditioning": ["inputs", 0], "peak": 0}))
    with pytest.raises(WorkflowFailed, match=r"txt_in.*NaN"):
        comfy.run(**broken)
    assert hooks(comfy, broken) == [0, False]


def test_a_clip_calibrates_through_its_clones(comfy):
    path = write(comfy.base / "models" / "text_encoders" / "to_calibrate.safetensors", clip_l())
    links = {"clip": ["skip", 0], "conditioning": ["encode", 0], "reset": False}
    fp8 = {"checkpoint": ["load", 0], "format": "fp8", "target": "any"}
    outputs = comfy.run(
        loader=("CLIPLoader", {"clip_name": path.name, "type": "stable_diffusion"}),
        calibrate=("WeightpressCalibrate", {"clip": ["loader", 0], "memory_gb": 0.05, "probes": 1}),
        skip=("CLIPSetLastLayer", {"clip": ["calibrate", 1], "stop_at_clip_layer": -2}),
        other=("CLIPTextEncode", {"clip": ["loader", 0], "text": "not recorded"}),
        encode=("CLIPTextEncode", {"clip": ["skip", 0], "text": "a red fox"}),
        both=(
            "ConditioningCombine",
            {"conditioning_1": ["other", 0], "conditioning_2": ["encode", 0]},
        ),
        snapshot=("WeightpressSnapshot", links | {"conditioning": ["both", 0]}),
        load=("LoadCheckpointFP8", {"ckpt_name": f"text_encoders/{path.name}"}),
        fp8=("QuantizeFP8Scaled", fp8 | {"calibration": ["snapshot", 0]}),
        plan=("WeightpressInspect", {"checkpoint": ["fp8", 0]}),
    )
    shown, plan = (outputs[node]["text"][0] for node in ("snapshot", "plan"))
    assert shown.startswith("1 run,") and "with probes" in shown, shown
    assert "tensors to fp8" in plan and "Calibrated   on 1 run" in plan and "never ran" not in plan


def test_a_quantized_model_calibrates(comfy):
    comfy.run(
        **conversion(
            comfy.make("flux").name, ("QuantizeFP8Scaled", {"format": "fp8"}), filename="q"
        )
    )
    shown = comfy.run(**sampling("q.safetensors", 1))["snapshot"]["text"][0]
    assert "with probes" in shown, shown


def test_layers_that_comfyui_multiplies_without_calling_are_recorded(comfy):
    step = "WeightpressQuantize", {"format": "int8-convrot", "effort": "auto"}
    source = comfy.make("wan").name
    comfy.run(**conversion(source, step, filename="wan_rotated"))
    dump = {"model": ["loader", 0], "latent": ["sampler", 0], "name": "fused.safetensors"}
    outputs = comfy.run(
        **sampling("wan_rotated.safetensors", 1, probes=0),
        dump=("ProbeDump", dump),
        **conversion(source, (step[0], step[1] | {"calibration": ["snapshot", 0]})),
    )
    assert "never ran" not in outputs["save"]["text"][0]
    latent, _, layers = comfy.sample("wan_rotated.safetensors")
    assert "blocks.0.ffn.2.weight" in layers
    assert torch.equal(read(comfy.base / "output" / dump["name"])["latent"], latent)


def test_an_offloaded_model_gives_the_same_statistics(comfy):
    name, results = comfy.make("flux").name, []
    for offload in (False, True):
        nodes = sampling(name, 1, lora=("ProbeOffloading", {"model": ["loader", 0], "on": offload}))
        amax = {"calibration": ["snapshot", 0], "filename": "offload", "overwrite": True}
        shown = comfy.run(**nodes, amax=("WeightpressSaveAmax", amax))["snapshot"]["text"][0]
        assert "with probes" in shown, shown
        stored = read(comfy.base / "output" / "weightpress" / "offload.safetensors")
        results.append({key: tensor.clone() for key, tensor in stored.items()})
    assert results[0].keys() == results[1].keys()
    for key in (key for key in results[0] if key.endswith((".effect", ".rows"))):
        assert relative_error(results[1][key].float(), results[0][key].float()) < 1e-3, key


def test_the_memory_compiler_is_off_only_while_recording_and_probing(comfy):
    name, compiled = comfy.make("flux").name, ("ProbeCompiled", {"model": ["loader", 0]})
    shown = comfy.run(**sampling(name, 1, lora=compiled))["snapshot"]["text"][0]
    assert "with probes" in shown, shown
    with pytest.raises(WorkflowFailed, match="compiler is on"):
        comfy.sample(name, lora=compiled)


def test_a_lora_that_is_applied_on_each_call_counts_in_the_weight_s_amax(comfy):
    source, layer = comfy.make("flux"), "single_blocks.0.linear1"
    up, down = noise(7 * 256, 4) * 100, noise(4, 256, seed=1) * 100
    pair = {"lora_up": up, "lora_down": down}
    pair = {f"diffusion_model.{layer}.{role}.weight": tensor for role, tensor in pair.items()}
    write(comfy.base / "models" / "loras" / "strong.safetensors", pair)
    lora = {"model": ["loader", 0], "lora_name": "strong.safetensors", "strength_model": 1}
    amax = {"calibration": ["snapshot", 0], "filename": "deferred", "overwrite": True}
    comfy.run(
        **sampling(source.name, 1, probes=0, lora=("ProbeDeferredPatches", {"model": ["l", 0]})),
        l=("LoraLoaderModelOnly", lora),
        amax=("WeightpressSaveAmax", amax),
    )
    saved = wp.load_calibration(comfy.base / "output" / "weightpress" / "deferred.safetensors")
    weight = read(source)[f"{layer}.weight"].float()
    patched = (weight + up.float() @ down.float()).abs().max().item()
    assert saved.layers[layer].weight_amax == pytest.approx(patched, rel=1e-3)
    assert patched > 2 * weight.abs().max()
