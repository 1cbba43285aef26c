"""Measuring checkpoints on the stock sampler's calls, in a real server."""

import base64
import io
import json
import uuid

import pytest
from comfy_server import WorkflowFailed, conversion
from faulty_files import undeclared
from helpers import read, relative_error, write
from PIL import Image
from workflows import hooks, prompt, sampling

import weightpress as wp

FORMATS = ("nvfp4", "fp8", "w4a8", "int8-convrot")


def measuring(name, *candidates, gpu="", text=None, **sampler):
    """Record and measure. A candidate is a file's name, or the inputs of a Quantize node."""
    nodes = sampling(name, 1, **({"text": text} if text else {}))
    del nodes["calibrate"], nodes["snapshot"]
    nodes["record"] = "WeightpressRecordCalls", {"model": ["loader", 0], "steps": 2, "runs": 1}
    nodes["sampler"][1].update({"model": ["record", 0], "steps": 4} | sampler)
    nodes["load"] = "LoadCheckpointFP8", {"ckpt_name": f"diffusion_models/{name}"}
    inputs = {"model": ["record", 0], "latent": ["sampler", 0], "gpu": gpu}
    for number, candidate in enumerate(candidates, 1):
        if isinstance(candidate, str):
            node = "LoadCheckpointFP8", {"ckpt_name": f"diffusion_models/{candidate}"}
        else:
            node = "WeightpressQuantize", {"checkpoint": ["load", 0], "effort": "auto"} | candidate
        nodes[f"c{number}"] = node
        inputs["checkpoint" if number == 1 else f"checkpoint_{number}"] = [f"c{number}", 0]
    return nodes | {"measure": ("WeightpressMeasure", inputs)}


def panel(outputs, node="measure"):
    return json.loads(outputs[node]["weightpress"][0])


def errors(comfy, *arguments, **options):
    result = panel(comfy.run(**measuring(*arguments, **options)))
    return [candidate["error"] for candidate in result["candidates"]]


def saved(comfy, name, format):
    step = "WeightpressQuantize", {"format": format, "effort": "auto"}
    return panel(comfy.run(**conversion(name, step)), "save")["output"]


@pytest.mark.needs_comfyui("0.31", "w4a8")
def test_it_ranks_formats_as_sampling_does_and_a_file_as_its_plan(comfy):
    name = comfy.make("flux").name
    files = [saved(comfy, name, format) for format in FORMATS]
    exact = comfy.sample(name)[0]
    sampled = [relative_error(comfy.sample(file)[0], exact) for file in files]
    plans = panel(comfy.run(**measuring(name, *({"format": format} for format in FORMATS))))
    stored = panel(comfy.run(**measuring(name, *files, name)))
    measured = [candidate["error"] for candidate in plans["candidates"]]
    assert sorted(range(4), key=measured.__getitem__) == sorted(range(4), key=sampled.__getitem__)
    assert [candidate["error"] for candidate in stored["candidates"]] == [*measured, 0]
    sizes = [(comfy.models / file).stat().st_size for file in files]
    assert [candidate["bytes"] for candidate in plans["candidates"]] == sizes
    assert plans["calls"] == 2 and plans["run_on"] == "as run on the CPU"
    assert all(candidate["seconds_per_step"] > 0 for candidate in plans["candidates"])


@pytest.mark.needs_comfyui("0.31", "w4a8")
@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_the_finished_figure_is_that_of_sampling_the_saved_file(comfy, sampler):
    name = comfy.make("flux").name
    file = saved(comfy, name, "w4a8")

    def workflow(model):
        """The sampler's model has a setting that comes after Record Calls."""
        options = {"sampler_name": sampler, "cfg": 3, "negative": ["negative", 0]}
        nodes = measuring(model, {"format": "w4a8"}, file, name, **options)
        nodes["shift"] = "ModelSamplingSD3", {"model": ["record", 0], "shift": 5}
        nodes["sampler"][1]["model"] = ["shift", 0]
        return nodes | {"negative": prompt(3)}

    def latent(model):
        nodes = {key: node for key, node in workflow(model).items() if key != "measure"}
        dump = {"model": ["loader", 0], "latent": ["sampler", 0], "name": f"{uuid.uuid4()}.sft"}
        comfy.run(**nodes, dump=("ProbeDump", dump))
        return read(comfy.base / "output" / dump["name"])["latent"]

    result = panel(comfy.run(**workflow(name)))
    sampled = relative_error(latent(file), latent(name))
    measured = [candidate["finished_error"] for candidate in result["candidates"]]
    assert sampled > 0 and measured == pytest.approx([sampled, sampled, 0], rel=1e-5)
    assert result["runs"] == 1 and result["reference_picture"] is None


def test_a_vae_gives_pictures_and_quick_gives_only_one_steps_error(comfy):
    name = comfy.make("flux").name
    comfy.run(make=("ProbeMakeVae", {"name": "measuring.safetensors"}))
    nodes = measuring(name, {"format": "int8-convrot"}, {"format": "w4a4"})
    nodes["vae"] = "VAELoader", {"vae_name": "measuring.safetensors"}
    nodes["measure"][1]["vae"] = ["vae", 0]
    outputs = comfy.run(**nodes, shown=("PreviewImage", {"images": ["measure", 7]}))
    fine, coarse = panel(outputs)["candidates"]
    assert fine["psnr"] > coarse["psnr"] and len(outputs["shown"]["images"]) == 3
    for picture in (panel(outputs)["reference_picture"], fine["picture"], coarse["picture"]):
        assert Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2]))).size == (64, 64)
    nodes["measure"][1]["quick"] = True
    outputs = comfy.run(**nodes)
    estimate = panel(outputs)["candidates"][0]
    assert (estimate["error"], estimate["finished_error"]) == (fine["error"], None)
    assert "a quick estimate" in outputs["measure"]["text"][0]


@pytest.mark.needs_comfyui("0.31", "w4a8")
def test_recording_changes_no_image_and_the_report_carries_the_figure(comfy):
    name = comfy.make("flux").name
    nodes = measuring(name, {"format": "fp8"}, {"format": "w4a8"}, steps=2)
    save = {"checkpoint": ["measure", 2], "filename": "", "folder": "auto", "overwrite": False}
    dump = {"model": ["loader", 0], "latent": ["sampler", 0], "name": "calls.safetensors"}
    outputs = comfy.run(**nodes, save=("SaveSafetensors", save), dump=("ProbeDump", dump))
    assert (
        panel(outputs, "save")["output_error"]["error"] == panel(outputs)["candidates"][1]["error"]
    )
    assert read(comfy.base / "output" / dump["name"])["latent"].equal(comfy.sample(name)[0])


@pytest.mark.parametrize("family", ["flux", "wan"])
@pytest.mark.ci
def test_a_named_gpu_rounds_inputs_as_the_stock_kernels_do(comfy, family):
    """On the CPU, comfy-kitchen rounds the inputs of the integer formats only."""
    name = comfy.make(family).name
    candidates = [{"format": format} for format in ("int8-convrot", "w4a4", "nvfp4")]
    here, ampere, blackwell = (
        errors(comfy, name, *candidates, gpu=gpu) for gpu in ("", "RTX 3060", "RTX 5090")
    )
    assert ampere == pytest.approx(here, rel=0.05)
    assert blackwell[1] < 0.8 * here[1] and blackwell[2] > 1.2 * here[2]


@pytest.mark.needs_comfyui("0.31", "w4a8")
def test_prompts_of_the_calibration_do_not_count(comfy):
    name = comfy.make("flux").name
    step = (
        "WeightpressQuantize",
        {"format": "w4a8", "effort": "auto", "calibration": ["snapshot", 0]},
    )
    comfy.run(**sampling(name, 5, text=prompt(1)), **conversion(name, step, filename="seen"))
    with pytest.raises(WorkflowFailed, match="a new seed is not enough"):
        errors(comfy, name, "seen.safetensors", text=prompt(1))
    options = {"text": prompt(2), "cfg": 3, "sampler_name": "dpm_2"}
    result = panel(comfy.run(**measuring(name, "seen.safetensors", **options)))
    assert result["candidates"][0]["calibrated_runs"] == 1 and result["calls"] == 2


@pytest.mark.parametrize("gpu", ["", "RTX 5090"])
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("another model", "of another model than the reference"),
        ("no calls", "No call was recorded"),
        ("no recorder", "Take it from Record Calls"),
        ("memory", "does not fit in the free memory"),
        ("cancel", "interrupted"),
    ],
)
def test_bad_input_leaves_no_hook_or_model(comfy, trouble, message, gpu):
    name, other = comfy.make("flux").name, comfy.make("wan")
    if trouble == "another model":
        other = wp.save(wp.quantize(wp.load(other)), overwrite=True).output
    nodes = measuring(
        name, other.name if trouble == "another model" else {"format": "fp8"}, gpu=gpu
    )
    if trouble == "no calls":
        nodes["sampler"][1]["model"] = ["loader", 0]
        nodes["record"][1]["runs"] = 2  # A new recorder, and not the cached one.
    elif trouble == "no recorder":
        nodes["measure"][1]["model"] = ["loader", 0]
    elif trouble != "another model":
        nodes["trouble"] = "ProbeTrouble", {"checkpoint": ["c1", 0], "how": trouble}
        nodes["measure"][1]["checkpoint"] = ["trouble", 0]
    with pytest.raises(WorkflowFailed, match=message):
        comfy.run(**nodes)
    assert hooks(comfy, nodes) == [0, False]
    left = "ProbeLeftovers", {"nonce": str(uuid.uuid4())}
    models, is_stock = comfy.run(loader=nodes["loader"], left=left)["left"]["left"]
    assert models <= 1 and is_stock


@pytest.mark.ci
def test_a_file_that_had_to_be_repaired_gets_a_warning(comfy):
    source = comfy.make("flux")
    write(comfy.models / "faulty.safetensors", *undeclared(read(source), "single_blocks.0.linear1"))
    (note,) = panel(comfy.run(**measuring(source.name, "faulty.safetensors")))["notes"]
    assert note["warning"] and "that of a converted copy" in note["cause"]


def test_the_references_settings_apply_and_its_caches_are_emptied(comfy):
    name = comfy.make("flux").name
    nodes = measuring(name, {"format": "w4a4"}, name)
    nodes["caching"] = "ProbeCaching", {"model": ["loader", 0]}
    nodes["record"][1]["model"] = ["caching", 0]
    result = panel(comfy.run(**nodes))
    assert result["candidates"][1]["error"] == 0 and not result["notes"]


@pytest.mark.needs_comfyui("0.31", "w4a8")
def test_a_quantized_reference_gets_a_warning_and_another_depth_is_refused(comfy):
    source = comfy.make("flux")
    (note,) = panel(comfy.run(**measuring(saved(comfy, source.name, "w4a8"), source.name)))["notes"]
    assert note["warning"] and "quantized itself" in note["cause"]
    tensors = read(source)
    block = {name: tensor for name, tensor in tensors.items() if "single_blocks.0" in name}
    tensors |= {name.replace(".0.", ".1.", 1): tensor.clone() for name, tensor in block.items()}
    write(comfy.models / "deeper.safetensors", tensors)
    with pytest.raises(WorkflowFailed, match=r"another model.*single_blocks\.1"):
        errors(comfy, source.name, "deeper.safetensors")


@pytest.mark.needs_comfyui("0.31", "w4a8")
def test_rows_keep_the_number_of_their_input_when_one_is_muted(comfy):
    formats = ({"format": format} for format in ("fp8", "nvfp4", "w4a8"))
    nodes = measuring(comfy.make("flux").name, *formats)
    del nodes["measure"][1]["checkpoint_2"], nodes["c2"]
    save = {"checkpoint": ["measure", 3], "filename": "", "folder": "auto", "overwrite": False}
    outputs = comfy.run(**nodes, save=("SaveSafetensors", save))
    first, last = panel(outputs)["candidates"]
    assert (first["number"], last["number"]) == (1, 3)
    assert outputs["measure"]["text"][0].splitlines()[2].startswith(" 3 ")
    assert panel(outputs, "save")["output_error"]["error"] == last["error"]
    # ComfyUI does not run a node that is wired to the empty output. It tells only the browser why.
    empty = "SaveSafetensors", save | {"checkpoint": ["measure", 2]}
    assert "save" not in comfy.run(**nodes, save=empty)


@pytest.mark.needs_comfyui("0.31", "w4a8")
def test_a_new_negative_prompt_alone_gets_a_warning(comfy):
    name = comfy.make("flux").name
    inputs = {"format": "w4a8", "effort": "fast", "calibration": ["snapshot", 0]}
    saving = conversion(name, ("WeightpressQuantize", inputs), filename="positive")
    comfy.run(**sampling(name, 5, probes=0, text=prompt(1)), **saving)

    def warnings(positive, negative):
        nodes = measuring(name, "positive.safetensors", text=prompt(positive), cfg=3)
        nodes["sampler"][1]["negative"] = ["negative", 0]
        notes = panel(comfy.run(**nodes, negative=prompt(negative)))["notes"]
        return [note["cause"] for note in notes if note["warning"]]

    (warning,) = warnings(positive=1, negative=2)
    assert "Only the negative prompt is new" in warning
    assert not warnings(positive=2, negative=1)


@pytest.mark.ci
def test_the_memory_compiler_is_off_while_it_replays(comfy):
    nodes = measuring(comfy.make("flux").name, {"format": "fp8"})
    # Calibrate turns the compiler off for the sampler, but a replay skips its wrapper.
    nodes["compiled"] = "ProbeCompiled", {"model": ["loader", 0]}
    nodes["off"] = "WeightpressCalibrate", {"model": ["compiled", 0], "memory_gb": 1, "probes": 0}
    nodes["record"][1]["model"] = ["off", 0]
    assert 0 < panel(comfy.run(**nodes))["candidates"][0]["error"] < 0.1


def test_a_live_snapshot_gets_advice_that_works_and_a_double_one_fails_at_once(comfy):
    name = comfy.make("flux").name
    live = {"format": "int8", "calibration": ["snapshot", 0]}
    nodes = sampling(name, 1, probes=0) | measuring(name, live)
    nodes["record"][1]["model"] = ["calibrate", 0]
    with pytest.raises(WorkflowFailed, match="wire Load Calibration in its place"):
        comfy.run(**nodes)
    nodes = sampling(name, 2)
    nodes["snapshot"][1]["clip"] = ["calibrate", 1]
    with pytest.raises(WorkflowFailed, match="A snapshot is of one model"):
        comfy.queue(**nodes)


def test_a_file_in_a_folder_that_its_loader_does_not_list_gets_a_warning(comfy):
    step = "QuantizeFP8Scaled", {"format": "fp8"}
    nodes = conversion(comfy.make("flux").name, step, folder="text_encoders")
    assert "looks only in diffusion_models" in str(panel(comfy.run(**nodes), "save")["warnings"])


def test_a_file_that_lacks_a_tensor_is_not_called_repaired(comfy):
    tensors = read(comfy.make("flux"))
    del tensors["single_blocks.0.linear2.weight"]
    write(comfy.models / "lacking.safetensors", tensors)
    with pytest.raises(WorkflowFailed, match="cannot mend"):
        comfy.run(**conversion("lacking.safetensors"))
