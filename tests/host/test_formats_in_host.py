"""Every format, and every family, in the stock loader."""

import pytest
import torch
from comfy_server import WorkflowFailed, conversion
from helpers import decoded, noise, read, relative_error, write

import weightpress as wp

LABELS = {
    "fp8": "float8_e4m3fn",
    "fp8-e5m2": "float8_e5m2",
    "int8": "int8_tensorwise",
    "int8-convrot": "int8_tensorwise",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "w4a8": "asym_w4a8_int8",
    "w4a4": "convrot_w4a4",
}
MARKS = {"w4a8": pytest.mark.needs_comfyui("0.31", "w4a8")}
FORMATS = [pytest.param(name, marks=MARKS.get(name, pytest.mark.ci)) for name in LABELS]
LAYERS = {"flux": "single_blocks.0.linear1", "wan": "blocks.0.ffn.0"}


def quantizing(**inputs):
    return "WeightpressQuantize", {"format": "auto", "effort": "auto"} | inputs


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", LAYERS)
def test_loads_samples_and_takes_a_lora(comfy, family, format):
    source, name, layer = comfy.make(family), f"{family}_{format}.safetensors", LAYERS[family]
    outputs = comfy.run(**conversion(source.name, quantizing(format=format), filename=name))
    assert "cannot load" not in outputs["save"]["text"][0]
    latent, weights, layers = comfy.sample(name)
    assert layers[f"{layer}.weight"][0] == LABELS[format]
    # ComfyUI undoes a rotation with a float32 matmul, which sums in another order.
    tolerance = 1e-6 if format in ("int8-convrot", "w4a8", "w4a4") else 0
    for key, ours in decoded(comfy.models / name).items():
        theirs = weights[key.replace("_norm.scale", "_norm.weight")]
        torch.testing.assert_close(theirs, ours.float(), rtol=0, atol=tolerance)
    plain = comfy.sample(source.name)[0]
    assert 0 < relative_error(latent, plain) < 0.2

    rows, columns = weights[f"{layer}.weight"].shape
    up, down = noise(rows, 4) * 20, noise(4, columns, seed=1) * 20
    lora = {
        f"diffusion_model.{layer}.lora_up.weight": up,
        f"diffusion_model.{layer}.lora_down.weight": down,
    }
    if not (path := comfy.base / "models" / "loras" / f"{family}.safetensors").exists():
        write(path, lora)
    loader = (
        "LoraLoaderModelOnly",
        {"model": ["loader", 0], "lora_name": path.name, "strength_model": 1},
    )
    patched, expected = (comfy.sample(model, lora=loader)[0] for model in (name, source.name))
    assert relative_error(patched - latent, expected - plain) < 0.5


@pytest.mark.ci
def test_a_format_that_the_host_lacks_names_the_release(comfy):
    outputs = comfy.run(**conversion(comfy.make("wan").name, quantizing(format="w6a8")))
    for node in ("step0", "save"):
        assert "cannot load w6a8" in outputs[node]["text"][0]
        assert "release after 0.33" in outputs[node]["text"][0]
    assert "speed here" in outputs["step0"]["text"][0]


@pytest.mark.ci
def test_like_and_recipes_in_the_graph(comfy):
    source, recipe = comfy.make("wan").name, "format: int8\nlayers: {ffn: nvfp4}"
    comfy.run(**conversion(source, quantizing(recipe_text=recipe), filename="a", save_recipe=True))
    comfy.run(**conversion(source, quantizing(recipe="a.yaml"), filename="b"))
    example = "LoadCheckpointFP8", {"ckpt_name": "diffusion_models/a.safetensors"}
    comfy.run(example=example, **conversion(source, quantizing(like=["example", 0]), filename="c"))
    assert len({(comfy.models / f"{name}.safetensors").read_bytes() for name in "abc"}) == 1
    assert read(comfy.models / "a.safetensors")["blocks.0.ffn.0.weight"].dtype == torch.uint8
    with pytest.raises(WorkflowFailed, match=r"recipe_text: .*'fp3' is unknown"):
        comfy.run(**conversion(source, quantizing(recipe_text="format: fp3")))


@pytest.mark.parametrize("family", ["flux", "sd3", "z-image"])
def test_diffusers_names_become_what_the_loader_makes_of_them(comfy, family):
    name = f"diffusers_{family}.safetensors"
    comfy.make("flux")
    comfy.run(probe=("ProbeDiffusers", {"family": family, "name": name}))
    theirs = read(comfy.base / "output" / name)
    planned = wp.quantize(wp.load(comfy.models / name), "int8")
    output = wp.save(planned).output
    ours = {key.replace("_norm.scale", "_norm.weight"): t for key, t in decoded(output).items()}
    assert ours.keys() == theirs.keys()
    assert max(relative_error(ours[key], theirs[key]) for key in ours) < 0.01
    if family == "flux":
        assert relative_error(comfy.sample(output.name)[0], comfy.sample(name)[0]) < 0.02
