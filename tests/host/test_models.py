"""Between checkpoints and ComfyUI's MODEL and CLIP, in a real server."""

import json
import uuid

import pytest
import torch
from comfy_server import WorkflowFailed
from helpers import clip_l, converted, decoded, metadata_of, noise, read, relative_error, write

import weightpress as wp

QKV, LINEAR1 = "double_blocks.0.img_attn.qkv", "single_blocks.0.linear1"
FC1 = "text_model.encoder.layers.0.mlp.fc1"


def fresh():
    return f"{uuid.uuid4().hex}.safetensors"


def lora_of(shapes, up=".lora_up.weight", down=".lora_down.weight"):
    tensors = {}
    for seed, (module, (rows, columns)) in enumerate(shapes.items()):
        tensors[module + up] = noise(rows, 4, seed=seed) * 20
        tensors[module + down] = noise(4, columns, seed=seed + 50)
        tensors[f"{module}.alpha"] = torch.tensor(3.0)
    return tensors


_DIFFUSERS = {
    "transformer_blocks.0.attn.to_k": (256, 256),
    "transformer_blocks.0.attn.add_v_proj": (256, 256),
    "transformer_blocks.0.ff.net.0.proj": (1024, 256),
    "single_transformer_blocks.0.attn.to_q": (256, 256),
    "single_transformer_blocks.0.proj_mlp": (1024, 256),
    "norm_out.linear": (512, 256),
}
LORAS = {
    "kohya": lora_of({"lora_unet_" + QKV.replace(".", "_"): (768, 256)}),
    "diffusers": lora_of(
        {f"transformer.{k}": v for k, v in _DIFFUSERS.items()}, ".lora_B.weight", ".lora_A.weight"
    ),
    "comfy": lora_of({f"diffusion_model.{LINEAR1}": (1792, 256)})
    | {
        f"diffusion_model.{QKV}.diff_b": noise(768),
        "diffusion_model.single_blocks.0.norm.key_norm.diff": noise(128),
    },
    "lycoris": lora_of({f"diffusion_model.{QKV}": (96, 64)}, ".lokr_w2_a", ".lokr_w2_b")
    | {f"diffusion_model.{QKV}.lokr_w1": noise(8, 4) * 50}
    | lora_of({f"diffusion_model.{LINEAR1}": (1792, 256)}, ".hada_w1_a", ".hada_w1_b")
    | lora_of({f"diffusion_model.{LINEAR1}": (1792, 256)}, ".hada_w2_a", ".hada_w2_b"),
}


def put_lora(comfy, tensors):
    return write(comfy.base / "models" / "loras" / fresh(), tensors)


def unet(path):
    return "UNETLoader", {"unet_name": path.name, "weight_dtype": "default"}


def with_lora(model, path, kind="LoraLoaderModelOnly"):
    return kind, {"model": [model, 0], "lora_name": path.name, "strength_model": 0.8}


def saving(checkpoint, name=""):
    inputs = {"filename": name, "folder": "auto", "overwrite": False}
    return "SaveSafetensors", {"checkpoint": [checkpoint, 0], **inputs}


def baking(model, name):
    return {"bake": ("WeightpressFromModel", {"model": [model, 0]}), "save": saving("bake", name)}


def sampling(model):
    options = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    links = {"positive": ["inputs", 0], "negative": ["inputs", 0], "latent_image": ["inputs", 1]}
    return {
        "inputs": ("ProbeInputs", {"model": [model, 0]}),
        "sampler": ("KSampler", {"model": [model, 0], "denoise": 1, **options, **links}),
    }


def dumped(comfy, probe, inputs, /, **nodes):
    name = fresh()
    comfy.run(**nodes, dump=(probe, {**inputs, "name": name}))
    return read(comfy.base / "output" / name)


def patched(comfy, **nodes):
    return dumped(comfy, "ProbePatchedModel", {"model": [[*nodes][-1], 0]}, **nodes)


def assert_rounded_once(ours, exact):
    """A sum in another order may fall on the other side of a tie, but hardly ever."""
    ours = {name.replace("_norm.scale", "_norm.weight"): value for name, value in ours.items()}
    assert ours.keys() == {name for name in exact if not name.endswith("_scale")}
    for name, value in ours.items():
        assert value.dtype == torch.bfloat16, name
        assert relative_error(value, exact[name].bfloat16()) < 3e-4, name


@pytest.mark.parametrize("style", LORAS)
@pytest.mark.ci
def test_a_baked_lora_is_comfyui_s_own(comfy, run, style):
    source, lora, name = comfy.make("flux"), put_lora(comfy, LORAS[style]), fresh()
    nodes = {"loader": unet(source), "lora": with_lora("loader", lora)}
    exact = patched(comfy, **nodes)
    assert relative_error(exact[f"{QKV}.weight"], read(source)[f"{QKV}.weight"]) > 0.01 or (
        relative_error(exact[f"{LINEAR1}.weight"], read(source)[f"{LINEAR1}.weight"]) > 0.01
    )
    assert "of it survives" in comfy.run(**nodes, **baking("lora", name))["save"]["text"][0]
    assert read(comfy.models / name).keys() == read(source).keys()
    assert_rounded_once(read(comfy.models / name), exact)
    by_command = comfy.models / fresh()
    assert run("convert", source, "--lora", f"{lora}:0.8", "-o", by_command)[0] == 0
    assert_rounded_once(read(by_command), exact)
    with_patches = comfy.sample(source.name, lora=nodes["lora"])[0]
    assert relative_error(comfy.sample(name)[0], with_patches) < 0.01


@pytest.mark.parametrize("family", ["SD1.5", "SDXL"])
def test_diffusers_names_of_a_unet(comfy, tmp_path, family):
    outputs = comfy.run(probe=("ProbeUnetNames", {"family": family}))
    table, shapes = json.loads(outputs["probe"]["json"][0])
    table = {k: v for k, v in table.items() if v in shapes and k.endswith(".weight")}
    table = {k: v for k, v in table.items() if "class_embedding" not in k}
    assert len(table) > 300
    model = {f"model.diffusion_model.{name}": torch.zeros(1) for name in shapes}
    lora = {
        "lora_unet_" + name[:-7].replace(".", "_") + ".diff": torch.tensor([n + 1.0])
        for n, name in enumerate(table)
    }
    checkpoint = wp.load(write(tmp_path / "unet.safetensors", model))
    result = converted(wp.apply_lora(checkpoint, write(tmp_path / "lora.safetensors", lora)))
    found = [result[f"model.diffusion_model.{name}"].item() for name in table.values()]
    assert found == list(range(1, len(table) + 1))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.ci
def test_the_preview_samples_as_the_saved_file(comfy, format):
    source, name = comfy.make("flux"), fresh()
    nodes = {
        "loader": unet(source),
        "lora": with_lora("loader", put_lora(comfy, LORAS["kohya"])),
        "bake": ("WeightpressFromModel", {"model": ["lora", 0]}),
        "small": ("WeightpressQuantize", {"checkpoint": ["bake", 0], "format": format}),
        "preview": ("WeightpressToModel", {"checkpoint": ["small", 0]}),
        "copy": ("ProbeSecondCopy", {"model": ["preview", 0]}),
    }
    required = comfy.call("/object_info/WeightpressQuantize")["WeightpressQuantize"]["input"]
    defaults = {k: v[1]["default"] for k, v in required["required"].items() if "default" in v[1]}
    nodes["small"] = "WeightpressQuantize", defaults | nodes["small"][1]
    before, latents = set((comfy.base / "models").rglob("*")), []
    for model in ("preview", "copy"):
        inputs = {"model": [model, 0], "latent": ["sampler", 0]}
        latents.append(dumped(comfy, "ProbeDump", inputs, **nodes, **sampling(model))["latent"])
    assert set((comfy.base / "models").rglob("*")) == before
    comfy.run(**nodes, save=saving("small", name))
    saved, _, layers = comfy.sample(name)
    assert layers and all(torch.equal(latent, saved) for latent in latents)


@pytest.mark.parametrize(
    "format",
    [
        "fp8",
        "int8-convrot",
        "nvfp4",
        pytest.param("w4a8", marks=pytest.mark.needs_comfyui("0.31", "w4a8")),
    ],
)
def test_a_quantized_model_with_a_lora_and_a_merge(comfy, format):
    plain, name = comfy.make("flux"), fresh()
    source = wp.save(wp.quantize(wp.load(plain), format), comfy.models / fresh()).output
    other = write(comfy.models / fresh(), {k: v.flip(0) for k, v in read(plain).items()})
    lora = put_lora(comfy, LORAS["kohya"])
    merging = {"model1": ["lora", 0], "model2": ["other", 0], "ratio": 0.75}
    nodes = {"loader": unet(source), "other": unet(other), "lora": with_lora("loader", lora)}
    comfy.run(**nodes, merge=("ModelMergeSimple", merging), **baking("merge", name))
    exact, second = decoded(source), read(other)
    up, down = (v.float() for k, v in LORAS["kohya"].items() if k.endswith("weight"))
    exact[f"{QKV}.weight"] += up @ down * 0.8 * 3 / 4
    exact = {
        key.replace("_norm.scale", "_norm.weight"): 0.75 * value.float() + second[key].float() / 4
        for key, value in exact.items()
    }
    assert_rounded_once(read(comfy.models / name), exact)


def test_a_scale_on_the_inputs_is_folded_in(comfy):
    tensors, name = converted(wp.quantize(wp.load(comfy.make("flux")), "nvfp4")), fresh()
    tensors[f"{QKV}.pre_quant_scale"] = torch.linspace(0.5, 2, 256)
    source = write(comfy.models / fresh(), tensors)
    comfy.run(loader=unet(source), **baking("loader", name))
    exact = {k.replace("_norm.scale", "_norm.weight"): v for k, v in decoded(source).items()}
    assert_rounded_once(read(comfy.models / name), exact)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.ci
def test_a_clone_that_samples_in_between_changes_nothing(comfy, quantized):
    plain, name = comfy.make("flux"), fresh()
    checkpoint = wp.quantize(wp.load(plain)) if quantized else wp.load(plain)
    source = wp.save(checkpoint, comfy.models / fresh()).output
    nodes = {"loader": unet(source), "lora": with_lora("loader", put_lora(comfy, LORAS["kohya"]))}
    exact = patched(comfy, **nodes)
    comfy.run(
        **nodes,
        bake=("WeightpressFromModel", {"model": ["lora", 0]}),
        late=("ProbeAfter", {"value": ["loader", 0], "after": ["bake", 0]}),
        clone=with_lora("late", put_lora(comfy, LORAS["diffusers"])),
        **sampling("clone"),
        later=("ProbeAfter", {"value": ["bake", 0], "after": ["sampler", 0]}),
        save=saving("later", name),
    )
    assert_rounded_once(read(comfy.models / name), exact)


@pytest.mark.ci
def test_metadata_name_and_folder(comfy):
    tensors = {f"model.diffusion_model.{k}": v for k, v in read(comfy.make("wan")).items()}
    metadata = {"config": '{"transformer": {}}', "modelspec.title": "Tiny"}
    write(comfy.base / "models" / "checkpoints" / "bundle.safetensors", tensors, metadata)
    lora = put_lora(comfy, lora_of({"diffusion_model.blocks.0.ffn.0": (512, 256)}))
    outputs = comfy.run(
        loader=("CheckpointLoaderSimple", {"ckpt_name": "bundle.safetensors"}),
        lora=with_lora("loader", lora),
        shift=("ModelSamplingSD3", {"model": ["lora", 0], "shift": 5}),
        **baking("shift", ""),
    )
    assert "are left out: model_sampling" in outputs["save"]["text"][0]
    assert metadata_of(comfy.models / "bundle_baked_converted.safetensors") == metadata


@pytest.mark.ci
def test_what_cannot_be_baked_is_an_error(comfy):
    source, name = comfy.make("flux"), fresh()
    bypass = with_lora("loader", put_lora(comfy, LORAS["kohya"]), "LoraLoaderBypassModelOnly")
    with pytest.raises(WorkflowFailed, match=r"WeightpressFromModel: .*bypass LoRA"):
        comfy.run(loader=unet(source), lora=bypass, **baking("lora", name))
    misfit = with_lora("loader", put_lora(comfy, lora_of({f"diffusion_model.{QKV}": (64, 64)})))
    with pytest.raises(WorkflowFailed, match=f"'{QKV}.weight': ComfyUI cannot apply a patch"):
        comfy.run(loader=unet(source), lora=misfit, **baking("lora", name))
    assert not (comfy.models / name).exists()


@pytest.mark.ci
def test_previews_of_the_wrong_kind(comfy):
    write(comfy.models / "unknown.safetensors", {"a.weight": noise(4, 4)})
    load = "LoadCheckpointFP8", {"ckpt_name": "diffusion_models/unknown.safetensors"}
    model = "WeightpressToModel", {"checkpoint": ["load", 0]}
    with pytest.raises(WorkflowFailed, match="not recognise it as a diffusion model"):
        patched(comfy, load=load, model=model)
    clip = "WeightpressToClip", {"checkpoint": ["load", 0], "type": "sd3"}
    with pytest.raises(WorkflowFailed, match="not recognise it as a text encoder"):
        dumped(comfy, "ProbePatchedClip", {"clip": ["clip", 0]}, load=load, clip=clip)


@pytest.mark.ci
def test_clip_both_ways(comfy, run, tmp_path):
    folder = comfy.base / "models" / "text_encoders"
    source = write(folder / "tiny_clip_l.safetensors", clip_l(), {"note": "kept"})
    lora = put_lora(comfy, lora_of({"lora_te1_" + FC1.replace(".", "_"): (3072, 768)}))
    strengths = {"lora_name": lora.name, "strength_model": 0, "strength_clip": 0.8}
    nodes = {
        "model": unet(comfy.make("wan")),
        "loader": ("CLIPLoader", {"clip_name": source.name, "type": "stable_diffusion"}),
        "lora": ("LoraLoader", {"model": ["model", 0], "clip": ["loader", 0], **strengths}),
        "bake": ("WeightpressFromClip", {"clip": ["lora", 1]}),
    }
    exact = dumped(comfy, "ProbePatchedClip", {"clip": ["lora", 1]}, **nodes)[f"{FC1}.weight"]
    comfy.run(**nodes, save=saving("bake"))
    baked, by_command = folder / "tiny_clip_l_baked_converted.safetensors", tmp_path / fresh()
    assert run("convert", source, "--lora", f"{lora}:0.8", "-o", by_command)[0] == 0
    for path in (baked, by_command):
        tensors = read(path)
        assert tensors.keys() == read(source).keys() and metadata_of(path) == {"note": "kept"}
        assert relative_error(tensors[f"{FC1}.weight"], exact.half()) < 3e-5
    assert relative_error(exact, read(source)[f"{FC1}.weight"]) > 0.1
    encode = "CLIPTextEncode", {"clip": ["clip", 0], "text": "a red fox"}
    previewed, loaded = (
        dumped(
            comfy,
            "ProbeConditioning",
            {"conditioning": ["text", 0]},
            **nodes,
            clip=clip,
            text=encode,
        )
        for clip in (
            ("WeightpressToClip", {"checkpoint": ["bake", 0], "type": "stable_diffusion"}),
            ("CLIPLoader", {"clip_name": baked.name, "type": "stable_diffusion"}),
        )
    )
    assert torch.equal(previewed["text"], loaded["text"])
    nodes["bake"][1]["encoder"] = "t5xxl"
    with pytest.raises(WorkflowFailed, match="Choose clip_l"):
        comfy.run(**nodes, save=saving("bake"))
