"""What was written against the latest release, or stored with it, still works."""

import hashlib
import json

import pytest
import torch
from fake_host import node_definitions
from helpers import FIXTURES, converted, declaration_of, decoded, relative_error
from interface import interface

import weightpress as wp

RELEASED = FIXTURES / "released"
THEN = json.loads((RELEASED / "interface.json").read_text())
DECODED = json.loads((RELEASED / "decoded.json").read_text())


@pytest.fixture(scope="module")
def now():
    return json.loads(json.dumps(interface()))


@pytest.mark.parametrize("node", THEN["nodes"])
def test_a_node_only_gains_inputs_choices_and_outputs_at_the_end(now, node):
    old, new = THEN["nodes"][node], now["nodes"][node]
    assert new["outputs"][: len(old["outputs"])] == old["outputs"]
    assert len(new["inputs"]) >= len(old["inputs"])
    for before, after in zip(old["inputs"], new["inputs"], strict=False):
        section, name, kind, default = after
        kind = kind[: len(before[2])] if isinstance(kind, list) else kind
        if (
            default == "recommended"
        ):  # A saved workflow holds its value, so only new nodes get this.
            default = before[3]
        assert [section, name, kind, default] == before
    assert all(section == "optional" for section, *_ in new["inputs"][len(old["inputs"]) :])


@pytest.mark.parametrize("command", THEN["flags"])
def test_a_command_keeps_its_flags_and_their_choices(now, command):
    for flag, (choices, takes_value) in THEN["flags"][command].items():
        assert set(choices) <= set(now["flags"][command][flag][0])
        assert now["flags"][command][flag][1] == takes_value


@pytest.mark.parametrize("function", THEN["functions"])
def test_a_function_keeps_its_parameters_and_their_defaults(now, function):
    old, new = THEN["functions"][function], now["functions"][function]
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert all(parameter in new for parameter in old)
    assert all("empty" not in parameter[2] for parameter in new if parameter not in old)


@pytest.mark.parametrize("document", THEN["json"])
def test_json_keeps_its_keys(now, document):
    assert set(THEN["json"][document]) <= set(now["json"][document])


@pytest.mark.parametrize("name", DECODED)
def test_a_stored_checkpoint_decodes_to_the_same_values(name):
    tensors = decoded(RELEASED / "checkpoints" / name)
    values = {key: tensor.float().numpy().tobytes() for key, tensor in tensors.items()}
    digests = {key: hashlib.sha256(data).hexdigest()[:16] for key, data in values.items()}
    assert digests == DECODED[name]


def test_a_stored_recipe_calibration_and_artefact_are_used():
    model = wp.load(RELEASED / "model.safetensors")
    by_recipe = converted(wp.quantize(model, recipe=RELEASED / "recipe.yaml"))
    formats = [declaration_of(by_recipe, f"blocks.0.{name}")["format"] for name in "ab"]
    assert formats == ["int8_tensorwise", "nvfp4"]
    amax = json.loads((RELEASED / "artefact.json").read_text())["amax_values"]
    scale = torch.tensor(amax["blocks.0.a.input_quantizer"] / 448)
    by_artefact = converted(wp.apply_amax(model, RELEASED / "artefact.json"))
    assert relative_error(by_artefact["blocks.0.a.input_scale"], scale) < 1e-6
    calibration = wp.load_calibration(RELEASED / "calibration.safetensors")
    calibrated = converted(wp.quantize(model, preset="all", calibration=calibration))
    assert relative_error(calibrated["blocks.0.a.input_scale"], 2 * scale) < 1e-6


@pytest.mark.parametrize("path", sorted(RELEASED.glob("workflows/*.json")), ids=lambda p: p.stem)
def test_a_stored_workflows_values_reach_the_same_inputs(path):
    """A workflow holds its widgets' values by position, and lists their names beside them."""
    definitions = node_definitions()
    ours = [node for node in json.loads(path.read_text())["nodes"] if node["type"] in definitions]
    for node in ours:
        inputs = definitions[node["type"]]["input"]
        inputs = inputs["required"] | inputs.get("optional", {})
        widgets = [
            name for name, (kind, options) in inputs.items() if "default" in options or kind == []
        ]
        stored = [slot["name"] for slot in node["inputs"] if "widget" in slot]
        assert widgets[: len(stored)] == stored
        for name, value in zip(stored, node.get("widgets_values", []), strict=True):
            choices = inputs[name][0]
            assert not isinstance(choices, list) or not choices or value in choices
    assert ours
