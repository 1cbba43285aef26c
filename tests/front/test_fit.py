"""Fitting a workflow with no ComfyUI: reading it, planning, converting and switching."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from downloads import sparse_model
from helpers import block_model, noise, read, write
from official_templates import EXPERTS, FOLDER, WAN
from PIL import Image, PngImagePlugin

import weightpress as wp
from weightpress.core.fitting.proving import prove
from weightpress.core.fitting.steps import PromptFailed
from weightpress.core.workflows.documents import graph_of
from weightpress.core.workflows.folders import ModelFolders
from weightpress.core.workflows.sampling import needed_for, positive_encoders, varied
from weightpress.core.workflows.switching import Replacement, switched

PC = {"gpu": "RTX 3060", "ram": "32GB"}
NEW = "m_int8_convrot.safetensors"


@pytest.fixture
def models(tmp_path):
    write(tmp_path / "models/diffusion_models/m.safetensors", block_model())
    layer = next(
        name for name, value in block_model().items() if "attn" in name and value.ndim == 2
    )
    rows, columns = block_model()[layer].shape
    parts = {"up": noise(rows, 4, seed=1), "down": noise(4, columns, seed=2)}
    lora = {f"diffusion_model.{layer[:-7]}.lora_{k}.weight": v for k, v in parts.items()}
    write(tmp_path / "models/loras/style.safetensors", lora)
    return tmp_path / "models"


def api(name="m.safetensors", /, **others):
    """The sampler takes its model from the last of the other nodes."""
    nodes = {"1": ("UNETLoader", {"unet_name": name, "weight_dtype": "default"}), **others}
    nodes["sampler"] = "KSampler", {"model": [list(nodes)[-1], 0], "seed": 5}
    return {id: {"class_type": kind, "inputs": inputs} for id, (kind, inputs) in nodes.items()}


def lora(source="1", strength=0.5):
    inputs = {"model": [source, 0], "lora_name": "style.safetensors", "strength_model": strength}
    return "LoraLoaderModelOnly", inputs


def saved(*nodes):
    """Each node is (type, values, {input: number of the node that feeds it}), and maybe a mode."""
    document = {"nodes": [], "links": [], "version": 0.4}
    for id, (kind, values, wires, *mode) in enumerate(nodes, 1):
        node = {"id": id, "type": kind, "mode": mode[0] if mode else 0, "widgets_values": values}
        document["nodes"].append(node | {"inputs": [], "outputs": [{"type": "MODEL", "links": []}]})
        for slot, (name, source) in enumerate(wires.items()):
            link = len(document["links"]) + 1
            document["links"].append([link, source, 0, id, slot, "MODEL"])
            document["nodes"][source - 1]["outputs"][0]["links"].append(link)
            widget = {} if name in ("model", "") else {"widget": {"name": name}}
            document["nodes"][-1]["inputs"].append(
                {"name": name, "type": "MODEL", "link": link, **widget}
            )
    return document


def fitted(models, workflow, **options):
    (file := models.parent / "w.json").write_text(json.dumps(workflow))
    report = wp.fit(file, **{"models": models, "overwrite": True, **PC} | options).to_dict()
    new = report["finished"] and report["output"]
    return report, new and json.loads((models.parent / report["output"]).read_text())


def test_the_command_converts_switches_and_does_nothing_the_second_time(models, run, tmp_path):
    (file := tmp_path / "w.json").write_text(json.dumps(api()))
    command = "fit", file, "--models", models, "--gpu", "RTX 3060", "--report", tmp_path / "r.json"
    planned = json.loads(run(*command[:-2], "--dry-run", "--json")[1])
    assert not (tmp_path / "w_fit.json").exists()
    code, out, _ = run(*command)
    new = models / "diffusion_models" / NEW
    assert code == 0 and "no longer needs" in out and json.loads(file.read_text()) == api()
    assert json.loads((tmp_path / "w_fit.json").read_text()) == api(NEW)
    assert planned["bytes_after"] == planned["models"][0]["bytes_after"] == new.stat().st_size
    plain = wp.save(
        wp.quantize(wp.load(new.with_name("m.safetensors")), "int8-convrot"), tmp_path / "x.sft"
    )
    assert plain.output.read_bytes() == new.read_bytes()
    stamps = {path: path.stat().st_mtime_ns for path in (new, tmp_path / "w_fit.json")}
    assert "there already" in run(*command)[1]
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    report, _ = fitted(models, api(shift=("ModelSamplingSD3", {"model": ["1", 0]})))
    assert report["models"][0]["skipped"] and len(list(new.parent.iterdir())) == 2
    assert "nothing to convert" in run("fit", tmp_path / "w_fit.json", *command[2:6])[1]


def test_an_output_from_other_weights_is_neither_used_nor_replaced(models):
    fitted(models, api())
    old = (models / "diffusion_models" / NEW).read_bytes()
    write(models / "diffusion_models/m.safetensors", {k: -v for k, v in block_model().items()})
    _, new = fitted(models, api())
    assert (
        new == api(NEW.replace(".", "_00001."))
        and (models / "diffusion_models" / NEW).read_bytes() == old
    )


def test_it_needs_no_torch(models, tmp_path):
    (file := tmp_path / "w.json").write_text(json.dumps(api()))
    code = "import sys, weightpress as wp; wp.fit(sys.argv[1], models=sys.argv[2])"
    code += "; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, file, models], text=True)
    assert "torch" not in modules.split() and (tmp_path / "w_fit.json").exists()


def test_a_png_gives_its_workflow(models, tmp_path, refused):
    workflow = saved(
        ("UNETLoader", ["m.safetensors", "fp8_e4m3fn"], {}), ("KSampler", [], {"model": 1})
    )
    (texts := PngImagePlugin.PngInfo()).add_text("workflow", json.dumps(workflow))
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png", pnginfo=texts)
    wp.fit(tmp_path / "a.png", models=models, **PC)
    assert json.loads((tmp_path / "a_fit.json").read_text())["nodes"][0]["widgets_values"] == [
        NEW,
        "default",
    ]
    Image.new("RGB", (4, 4)).save(tmp_path / "b.png")
    (tmp_path / "c.png").write_text("{}")
    assert "holds no workflow" in refused("fit", tmp_path / "b.png", "--models", models)
    assert "not a PNG" in refused("fit", tmp_path / "c.png", "--models", models)


def test_names_are_followed_through_primitives_reroutes_and_bypassed_nodes(models):
    workflow = saved(
        ("PrimitiveNode", ["m.safetensors", "fixed"], {}),
        ("UNETLoader", ["m.safetensors", "default"], {"unet_name": 1}),
        ("LoraLoaderModelOnly", ["off.safetensors", 1], {"model": 2}, 4),
        ("Reroute", None, {"": 3}),
        ("SetNode", ["mine"], {"model": 4}),
        ("GetNode", ["mine"], {}),
        ("KSampler", [], {"model": 6}),
        ("UNETLoader", ["muted.safetensors", "default"], {}, 2),
        ("Note", ["See notes.safetensors"], {}),
    )
    downloads = [{"name": "m.safetensors", "url": "old"}, {"name": "other.safetensors"}]
    workflow["nodes"][1]["properties"] = {"models": downloads}
    expected = deepcopy(workflow)
    expected["nodes"][0]["widgets_values"][0] = expected["nodes"][1]["widgets_values"][0] = NEW
    del expected["nodes"][1]["properties"]["models"][0]
    report, new = fitted(models, workflow)
    assert [model["file"] for model in report["models"]] == ["m.safetensors"] and new == expected


def test_both_slashes_are_one_file_and_no_name_leaves_the_folders(models, tmp_path):
    write(models / "diffusion_models/sub/m.safetensors", block_model())
    outside = write(tmp_path / "outside.safetensors", block_model())
    names = ["sub\\m.safetensors", "sub/m.safetensors", "../../outside.safetensors", str(outside)]
    workflow = {f"{id}{n}": node for n, name in enumerate(names) for id, node in api(name).items()}
    for number in range(len(names)):
        workflow[f"sampler{number}"]["inputs"]["model"][0] += str(number)
    report, new = fitted(models, workflow)
    assert [model["action"] for model in report["models"]] == ["convert", "missing", "missing"]
    assert {
        (models / "diffusion_models" / new[id]["inputs"]["unet_name"]) for id in ("10", "11")
    } == {models / "diffusion_models/sub" / NEW}


def test_other_packs_and_missing_or_damaged_files_are_left_alone(models):
    (models / "diffusion_models/bad.safetensors").write_bytes(b"<html>")
    others = {
        "2": ("WanVideoModelLoader", {"model": "m.safetensors"}),
        "3": ("Power Lora Loader", {"lora_1": {"on": True, "lora": "<b>\x1b.safetensors"}}),
        "4": ("VAELoader", {"vae_name": "gone.safetensors"}),
        "5": ("UNETLoader", {"unet_name": "bad.safetensors"}),
        "6": ("ModelMergeSimple", {"model1": ["1", 0], "model2": ["5", 0]}),
    }
    size = fitted(models, api(), dry_run=True)[0]["bytes_after"] + len(b"<html>")
    report, new = fitted(models, api(**others), size=size)
    assert [m["action"] for m in report["models"]] == ["convert", "keep", "missing", "keep", "keep"]
    assert new == api(NEW, **others) and report["bytes_after"] == size and not report["deletable"]
    assert "\x1b" not in str(wp.fit(models.parent / "w.json", models=models, dry_run=True))


def test_a_name_that_also_feeds_another_pack_is_not_switched(models):
    name = "PrimitiveString", {"value": "m.safetensors"}
    workflow = api(
        ["name", 0], name=name, other=("Other", {"file": ["name", 0], "model": ["1", 0]})
    )
    assert "feeds other nodes" in fitted(models, workflow)[0]["models"][0]["reason"]
    del workflow["other"]["inputs"]["file"]
    assert fitted(models, workflow)[1]["name"]["inputs"] == {"value": NEW}


def test_gguf_only_where_its_pack_is(models, tmp_path):
    sparse_model(models / "diffusion_models/wan.safetensors", "Wan 1.3B")
    options = {"gpu": "GTX 1660", "dry_run": True}
    (model,) = fitted(models, api("wan.safetensors"), **options)[0]["models"]
    assert model["format"] == "fp8" and "With the node pack ComfyUI-GGUF" in str(model["notes"])
    (tmp_path / "custom_nodes/ComfyUI-GGUF").mkdir(parents=True)
    assert (
        fitted(models, api("wan.safetensors"), **options)[0]["models"][0]["output"]
        == "wan_Q8_0.gguf"
    )


def test_baking_takes_the_nodes_out_and_gives_the_merged_model(models, tmp_path):
    source = wp.load(models / "diffusion_models/m.safetensors")
    for strength in (0.5, -2):
        source = wp.apply_lora(source, models / "loras/style.safetensors", strength)
    expected = read(wp.save(wp.quantize(source, "int8-convrot"), tmp_path / "x.sft").output)
    workflow = api(a=lora(), b=lora("a", -2))
    assert fitted(models, workflow)[1] == api(NEW, a=lora(), b=lora("a", -2))
    report, new = fitted(models, workflow, bake_loras=True)
    name = report["models"][0]["output"]
    assert new == api(name) and report["deletable"] == ["m.safetensors", "style.safetensors"]
    written = read(models / "diffusion_models" / name)
    assert all(torch.equal(written[key], expected[key]) for key in expected)
    loader = "UNETLoader", ["m.safetensors", "default"], {}
    wired = saved(
        loader,
        ("LoraLoaderModelOnly", ["style.safetensors", 1], {"model": 1}),
        ("KSampler", [], {"model": 2}),
    )
    new = fitted(models, wired, bake_loras=True)[1]
    assert [node["id"] for node in new["nodes"]] == [1, 3] and new["links"] == [
        [2, 1, 0, 3, 0, "MODEL"]
    ]
    assert new["nodes"][0]["outputs"][0]["links"] == [2]


@pytest.mark.parametrize("is_on", [False, True])
def test_a_lora_that_is_not_always_on_is_not_baked(models, is_on):
    switch = "ComfySwitchNode", {"on_false": ["1", 0], "on_true": ["a", 0], "switch": is_on}
    (model, _) = fitted(models, api(a=lora(), s=switch), bake_loras=True)[0]["models"]
    assert bool(model["baked_loras"]) == is_on
    assert ("no longer turn off" if is_on else "are off") in str(model["notes"])
    second = {"second": {"class_type": "KSampler", "inputs": {"model": ["1", 0]}}}
    assert not fitted(models, api(a=lora()) | second, bake_loras=True)[0]["models"][0][
        "baked_loras"
    ]


def test_wan_at_its_real_size(tmp_path):
    for name in EXPERTS:
        (folder := tmp_path / "models/diffusion_models").mkdir(parents=True, exist_ok=True)
        sparse_model(folder / name, "Wan2.x i2v", "fp8")
    (folder := tmp_path / "models/clip").mkdir()
    sparse_model(folder / "umt5_xxl_fp8_e4m3fn_scaled.safetensors", "umt5-xxl", "fp8")

    def plan(**options):
        return wp.fit(
            FOLDER / f"{WAN}.json", comfyui=tmp_path, dry_run=True, **PC, **options
        ).to_dict()

    best = plan()
    assert [m["action"] for m in best["models"]] == ["convert"] * 2 + ["keep"] + ["missing"] * 3
    exact = wp.save(
        wp.quantize(wp.load(tmp_path / "models/diffusion_models" / EXPERTS[0]), "int8-convrot"),
        dry_run=True,
    )
    assert best["models"][0]["bytes_after"] == exact.output_bytes
    assert (
        "read from the disk again" in str(best["notes"])
        and best["smaller_bytes"] <= best["memory_bytes"]
    )
    assert 29.5e9 < plan(size="30GB")["bytes_after"] <= 30e9
    with pytest.raises(wp.WeightpressError, match="cannot be made smaller than"):
        plan(size="5GB")


def test_extra_model_paths(models, tmp_path):
    (tmp_path / "ComfyUI").mkdir()
    config = "mine:\n  base_path: ..\n  is_default: true\n"
    config += "  unet: |\n    none\n    models/diffusion_models\n"
    (tmp_path / "ComfyUI/extra_model_paths.yaml").write_text(f"#empty:\n{config}nothing:\n")
    (file := tmp_path / "w.json").write_text(json.dumps({"prompt": api()}))
    wp.fit(file, comfyui=tmp_path / "ComfyUI", **PC)
    assert (models / "diffusion_models" / NEW).exists()


def test_calibrating_varies_only_the_positive_text_and_saves_nothing():
    text = {"clip": ["clip", 0], "text": "mine"}
    prompt = api(
        clip=("CLIPLoader", {}), yes=("CLIPTextEncode", text), no=("CLIPTextEncode", dict(text))
    )
    prompt["sampler"]["inputs"] |= {
        "positive": ["yes", 0],
        "negative": ["no", 0],
        "latent_image": ["save", 0],
    }
    prompt["sampler"]["inputs"]["model"] = ["1", 0]
    prompt["save"] = {"class_type": "SaveLatent", "inputs": {"name": "x", "samples": ["empty", 0]}}
    prompt["empty"] = {"class_type": "WanImageToVideo", "inputs": {"length": 81, "batch_size": 4}}
    prompt["decode"] = {"class_type": "VAEDecode", "inputs": {"samples": ["sampler", 0]}}
    assert [node.id for node in positive_encoders(graph_of(prompt))] == ["yes"]
    end = {"end": {"class_type": "End", "inputs": {"value": ["sampler", 0]}}}
    cut = {id: node["inputs"] for id, node in needed_for(varied(prompt, "other", 1), end).items()}
    assert cut.keys() == {"1", "clip", "yes", "no", "empty", "sampler", "end"}
    assert (cut["yes"]["text"], cut["no"]["text"], cut["sampler"]["seed"]) == ("other", "mine", 1)
    assert cut["empty"] == {"length": 33, "batch_size": 1}


LOOP = api(a=("A", {"model": ["b", 0]}), b=("B", {"model": ["a", 0]}))
NESTED = {"nodes": [{"id": 1, "type": "s"}]}
WIDE = [
    {"id": f"s{n}", "nodes": [{"id": i, "type": f"s{n + 1}"} for i in range(9)]} for n in range(30)
]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"layers": {}}, "not a ComfyUI workflow"),
        ([], "not a JSON object"),
        ({"nodes": [3]}, "damaged"),
        (LOOP, "form a loop"),
        (NESTED | {"definitions": {"subgraphs": [NESTED | {"id": "s"}]}}, "form a loop"),
        ({"nodes": [{"id": 1, "type": "s0"}], "definitions": {"subgraphs": WIDE}}, "the limit"),
    ],
)
def test_what_is_no_workflow_gets_one_message(models, tmp_path, refused, document, words):
    (file := tmp_path / "w.json").write_text(json.dumps(document))
    assert words in refused("fit", file, "--models", models)


def test_what_would_fail_later_is_refused_before_the_work(models, tmp_path, refused, monkeypatch):
    workflow = api(decode=("VAEDecode", {}))
    workflow["sampler"]["inputs"] |= {"model": ["1", 0], "latent_image": ["1", 0]}
    workflow["decode"]["inputs"]["samples"] = ["sampler", 0]
    (file := tmp_path / "w.json").write_text(json.dumps(workflow))
    (tmp_path / "few.txt").write_text("a\n\nb\na\n")
    (tmp_path / "taken.json").write_text("{}")
    (tmp_path / "main.py").write_text("raise SystemExit('It is broken.')")
    fit = "fit", file, "--comfyui", tmp_path
    assert "--models" in refused("fit", file)
    assert "no model folders" in refused("fit", file, "--models", models / "loras")
    assert "the output is the input" in refused(*fit, "-o", file, "--overwrite")
    assert "exists already" in refused(*fit, "-o", tmp_path / "taken.json")
    assert "there are 2" in refused(*fit, "--calibrate", "--prompts", tmp_path / "few.txt")
    (tmp_path / "card_after.jpg").write_text("mine")
    assert "card_after.jpg: it exists" in refused(
        *fit, "--calibrate", "--report", tmp_path / "card.md"
    )
    assert "Export (API)" in refused("fit", FOLDER / f"{WAN}.json", *fit[2:], "--calibrate")
    assert "does not start. Its last words were: It is broken." in refused(
        *fit, "--calibrate", "--quiet"
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "1.00 kB is free" in refused(*fit)


def test_a_model_card_holds_no_path_and_no_markup(models, tmp_path):
    name = "a [b](c) & d.safetensors"
    write(models / "diffusion_models/private" / name, block_model())
    fitted(models, api(f"private/{name}"), report=tmp_path / "card.md")
    card = (tmp_path / "card.md").read_text()
    assert r"a \[b\]\(c\) \& d" in card and "private" not in card and tmp_path.name not in card


def test_a_lora_that_another_model_can_reach_is_not_baked(models):
    write(models / "diffusion_models/b.safetensors", block_model())
    other = "UNETLoader", {"unet_name": "b.safetensors"}
    switch = "ComfySwitchNode", {"on_false": ["1", 0], "on_true": ["b", 0], "switch": False}
    report, new = fitted(models, api(b=other, s=switch, a=lora("s")), bake_loras=True)
    assert "a" in new and not any(model["baked_loras"] for model in report["models"])


def test_a_saver_of_any_pack_hands_on_its_pictures():
    saver = "Image Save", {"prefix": ["name", 0], "images": ["1", 0]}
    prompt = api(name=("PrimitiveString", {"value": "x"}), saver=saver)
    cut = needed_for(prompt, {"end": {"class_type": "End", "inputs": {"value": ["saver", 0]}}})
    assert cut.keys() == {"1", "end"}


def test_a_loader_becomes_gguf_only_if_nothing_is_lost():
    def as_gguf(workflow, kind):
        return switched(workflow, {(kind, "m.safetensors"): Replacement("m.gguf", True)})

    on_cpu = saved(("CLIPLoader", ["m.safetensors", "wan", "cpu"], {}))
    named = saved(("UNETLoader", {"unet_name": "m.safetensors"}, {}))
    for workflow, kind in (on_cpu, "text_encoders"), (named, "diffusion_models"):
        with pytest.raises(wp.WeightpressError):
            as_gguf(workflow, kind)
    on_cpu["nodes"][0] |= {
        "properties": None,
        "widgets_values": ["m.safetensors", "wan", "default"],
    }
    assert as_gguf(on_cpu, "text_encoders")["nodes"][0]["widgets_values"] == ["m.gguf", "wan"]


def test_a_proof_names_no_folder_and_is_repeated_for_another_input_picture(tmp_path):
    prompt = api(picture=("LoadImage", {"image": "a.png"}), decode=("VAEDecode", {}))
    prompt["sampler"]["inputs"] |= {"model": ["1", 0], "latent_image": ["picture", 0]}
    prompt["decode"]["inputs"]["samples"] = ["sampler", 0]

    def proved():
        """Gives the proof, and whether anything was sampled for it."""
        phase, requests = prove(prompt, prompt, ModelFolders({}, tmp_path), tmp_path), []
        try:
            requests.append(next(phase))
            while not requests[-1].may_fail:
                requests.append(phase.send({"weightpress_result": {"fault": None}}))
            phase.throw(PromptFailed("No room for D:\\My Files\\a.sft, nor for '/home/me/b.sft'."))
        except StopIteration as end:
            return end.value, bool(requests)

    (tmp_path / "a.png").write_text("one")
    assert proved()[0]["why_no_before"] == "No room for a.sft, nor for 'b.sft'."
    assert not proved()[1]
    (tmp_path / "a.png").write_text("another")
    assert proved()[1]
