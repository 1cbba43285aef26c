"""What Model to Checkpoint says about the LoRAs and the files that a model came from."""

import json

import pytest
from comfy_server import WorkflowFailed
from faulty_files import input_clips, undeclared
from helpers import clip_l, read, write
from test_models import FC1, LINEAR1, LORAS, baking, fresh, lora_of, put_lora, saving, unet
from test_models import with_lora as lora_node

import weightpress as wp

FOREIGN = lora_of({f"diffusion_model.blocks.{n}.ffn.0": (512, 256) for n in range(3)})
FOREIGN = {name: tensor * 2 for name, tensor in FOREIGN.items()}  # No other LoRA has these values.
ENCODER = lora_of({"lora_te1_" + FC1.replace(".", "_"): (3072, 768)})


def note_on(outputs, lora):
    notes = json.loads(outputs["save"]["weightpress"][0])["notes"]
    (note,) = (note for note in notes if lora.name in note["cause"])
    return note["warning"], note["cause"]


def test_each_lora_is_named_with_how_much_of_it_reached_the_model(comfy):
    cases = {
        "2 of its 2 tensors": (LORAS["kohya"] | ENCODER, False),
        "12 of its 12 tensors": (LORAS["diffusers"], False),
        "4 of its 10 tensors": (LORAS["comfy"] | FOREIGN, True),
        "7 of its 7 tensors": (LORAS["lycoris"], False),
        "None of the LoRA": (FOREIGN, True),
        "strength of 0": (FOREIGN, False),
    }
    nodes, files = {"loader": unet(comfy.make("flux"))}, {}
    for words, (tensors, _) in cases.items():
        files[words] = put_lora(comfy, tensors)
        nodes[words] = lora_node([*nodes][-1], files[words])
    nodes["strength of 0"][1]["strength_model"] = 0
    outputs = comfy.run(**nodes, **baking([*nodes][-1], fresh()))
    for words, (_, warns) in cases.items():
        is_warning, cause = note_on(outputs, files[words])
        assert words in cause and is_warning == warns, cause


def test_a_clip_counts_the_text_encoder_s_part_of_a_lora(comfy):
    encoder = write(comfy.base / "models" / "text_encoders" / fresh(), clip_l())
    lora = put_lora(comfy, LORAS["kohya"] | ENCODER)
    inputs = lora_node("loader", lora)[1] | {"clip": ["clip", 0], "strength_clip": 1}
    outputs = comfy.run(
        loader=unet(comfy.make("flux")),
        clip=("CLIPLoader", {"clip_name": encoder.name, "type": "stable_diffusion"}),
        lora=("LoraLoader", inputs),
        bake=("WeightpressFromClip", {"clip": ["lora", 1]}),
        save=saving("bake", fresh()),
    )
    is_warning, cause = note_on(outputs, lora)
    assert "2 of its 2 tensors reached the CLIP" in cause and not is_warning


@pytest.mark.parametrize("merged", [False, True])
def test_a_file_that_comfyui_misreads_gives_inspect_s_fault(comfy, merged):
    source, name = comfy.make("flux"), fresh()
    faulty = write(comfy.models / fresh(), *undeclared(read(source), LINEAR1))
    nodes = {"loader": unet(faulty)}
    if merged:
        nodes["sound"] = unet(source)
        inputs = {"model1": ["sound", 0], "model2": ["loader", 0], "ratio": 0.5}
        nodes["merge"] = "ModelMergeSimple", inputs
    with pytest.raises(WorkflowFailed, match="WeightpressFromModel") as failure:
        comfy.run(**nodes, **baking([*nodes][-1], name))
    fault = wp.inspect(faulty).problems[0].message
    assert fault.cause in str(failure.value) and faulty.name in str(failure.value)
    assert not (comfy.models / name).exists()


def test_a_fault_that_leaves_the_weights_right_does_not_stop_it(comfy):
    path = write(comfy.models / fresh(), *input_clips(read(comfy.make("flux")), LINEAR1))
    assert wp.inspect(path).problems
    comfy.run(loader=unet(path), **baking("loader", name := fresh()))
    assert (comfy.models / name).exists()
