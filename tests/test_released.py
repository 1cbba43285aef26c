"""What was written against a release, or stored with it, still works.

Each folder in ``fixtures/released`` was made by the code of the commit that it is named after.
"""

import hashlib
import json

import pytest
import torch
from fake_host import node_definitions
from helpers import FIXTURES, converted, decoded, relative_error
from interface import interface

import weightpress as wp

RELEASES = sorted((FIXTURES / "released").iterdir())
RECIPE_FORMATS = {"b5495dd": ["int8", "nvfp4"], "7520d26": ["int8-convrot", "w5a8"]}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def stored(release, name):
    return json.loads((release / name).read_text("utf-8"))


def each_in_interface(section):
    """Runs a test with the name and the released form of each entry of an interface's section."""
    cases = [
        pytest.param(name, old, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, old in stored(release, "interface.json")[section].items()
    ]
    return pytest.mark.parametrize(("name", "old"), cases)


def each_file(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parts[-3]}-{p.stem}")


@pytest.fixture(scope="module")
def now():
    return json.loads(json.dumps(interface()))


@each_in_interface("nodes")
def test_a_node_only_gains_inputs_choices_and_outputs_at_the_end(now, name, old):
    new = now["nodes"][name]
    assert new["outputs"][: len(old["outputs"])] == old["outputs"]
    assert len(new["inputs"]) >= len(old["inputs"])
    for before, after in zip(old["inputs"], new["inputs"], strict=False):
        section, key, kind, default = after
        kind = kind[: len(before[2])] if isinstance(kind, list) else kind
        # A saved workflow holds its own value, so only new nodes get this default.
        if default == "recommended":
            default = before[3]
        assert [section, key, kind, default] == before
    assert all(section == "optional" for section, *_ in new["inputs"][len(old["inputs"]) :])


@each_in_interface("flags")
def test_a_command_keeps_its_flags_and_their_choices(now, name, old):
    for flag, (choices, takes_value) in old.items():
        assert set(choices) <= set(now["flags"][name][flag][0])
        assert now["flags"][name][flag][1] == takes_value


@each_in_interface("functions")
def test_a_function_keeps_its_parameters_and_their_defaults(now, name, old):
    new = now["functions"][name]
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert all(parameter in new for parameter in old)
    assert all("empty" not in parameter[2] for parameter in new if parameter not in old)


@each_in_interface("json")
def test_json_keeps_its_keys(now, name, old):
    assert set(old) <= set(now["json"][name])


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in stored(release, "decoded.json")
    ],
)
def test_a_stored_checkpoint_decodes_to_the_same_values(release, name):
    tensors = decoded(release / "checkpoints" / name)
    values = {key: tensor.float().numpy().tobytes() for key, tensor in tensors.items()}
    digests = {key: hashlib.sha256(data).hexdigest()[:16] for key, data in values.items()}
    assert digests == stored(release, "decoded.json")[name]


@each_release
def test_a_stored_recipe_calibration_and_artefact_are_used(release):
    model = wp.load(release / "model.safetensors")
    report = wp.save(wp.quantize(model, recipe=release / "recipe.yaml"), dry_run=True)
    formats = {tensor["name"]: tensor["format"] for tensor in report.to_dict()["tensors"]}
    assert [formats[f"blocks.0.{name}.weight"] for name in "ab"] == RECIPE_FORMATS[release.name]
    amax = stored(release, "artefact.json")["amax_values"]
    scale = torch.tensor(amax["blocks.0.a.input_quantizer"] / 448)
    by_artefact = converted(wp.apply_amax(model, release / "artefact.json"))
    assert relative_error(by_artefact["blocks.0.a.input_scale"], scale) < 1e-6
    calibration = wp.load_calibration(release / "calibration.safetensors")
    calibrated = converted(wp.quantize(model, preset="all", calibration=calibration))
    assert relative_error(calibrated["blocks.0.a.input_scale"], 2 * scale) < 1e-6


@each_file("workflows/*.json")
def test_a_stored_workflows_values_reach_the_same_inputs(path):
    """A workflow holds its widgets' values by position, and lists their names beside them."""
    definitions = node_definitions()
    ours = [node for node in json.loads(path.read_bytes())["nodes"] if node["type"] in definitions]
    for node in ours:
        inputs = definitions[node["type"]]["input"]
        inputs = inputs["required"] | inputs.get("optional", {})
        widgets = [
            name for name, (kind, options) in inputs.items() if "default" in options or kind == []
        ]
        names = [slot["name"] for slot in node["inputs"] if "widget" in slot]
        assert widgets[: len(names)] == names
        for name, value in zip(names, node.get("widgets_values", []), strict=True):
            choices = inputs[name][0]
            assert not isinstance(choices, list) or not choices or value in choices
    assert ours
