"""What a recorded calibration changes in a named format: protected layers, and modulation."""

import pytest
import torch
from helpers import write
from small_model import record

import weightpress as wp

WIDTH, SMALL = 256, "blocks.2.small.weight"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(WIDTH, 8 * WIDTH, bias=False)
        self.back = torch.nn.Linear(8 * WIDTH, WIDTH, bias=False)
        self.modulation = torch.nn.Linear(WIDTH, WIDTH, bias=False)


class Model(torch.nn.Module):
    """All of the signal passes through one small layer. The others only add to it."""

    def __init__(self, condition_rank=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(6))
        self.blocks[2].small = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.mixing = torch.randn(condition_rank, WIDTH) / condition_rank**0.5
        self.bfloat16().float()

    def forward(self, x):
        condition = x[:, : len(self.mixing)] @ self.mixing
        for block in self.blocks:
            x = x + 0.5 * block.back(block.fc(x).tanh()) + 0.1 * block.modulation(condition + 0)
        return self.blocks[2].small(x)


def batch(seed):
    return torch.randn(512, WIDTH, generator=torch.Generator().manual_seed(seed))


def calibrated(model, folder, runs=4):
    source = write(
        folder / "m.safetensors", {k: v.bfloat16() for k, v in model.state_dict().items()}
    )
    calibration = record(model, *map(batch, range(runs)), probes=1).snapshot()

    def plan(*format, **options):
        options = {"calibration": calibration, "target": "any"} | options
        return wp.quantize(wp.load(source), *format, **options)

    return plan


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return calibrated(Model(), tmp_path_factory.mktemp("protection"))


def formats(checkpoint):
    return {tensor.name: tensor.format for tensor in wp.save(checkpoint, dry_run=True).tensors}


@pytest.mark.parametrize("format", ["int8-convrot", "fp8", "w4a8", "nvfp4", "q4_k"])
def test_the_layer_that_matters_is_protected_within_2_percent(plan, tmp_path, format):
    (recipe := tmp_path / "recipe.yaml").write_text(f"format: {format}")
    protected, as_asked = plan(format, for_loras=True), plan(recipe=recipe, for_loras=True)
    better, worse = wp.measure(Model(), batch(9), [protected, as_asked]).candidates
    assert better.error < 0.8 * worse.error and better.bytes <= 1.02 * worse.bytes
    assert "with the most effect on the output" in (text := str(wp.save(protected, dry_run=True)))
    assert "larger: blocks.2.small (" in text and formats(as_asked)[SMALL].lower().endswith(format)


def test_an_example_is_followed_as_it_is(plan):
    example = wp.save(plan("w4a8", calibration=None), overwrite=True).output
    assert formats(plan(like=example))[SMALL] == "w4a8"


def test_a_recipe_keeps_exact_inputs(plan, tmp_path):
    first = wp.save(made := plan("nvfp4"), tmp_path / "first.safetensors").output
    wp.save_recipe(made, recipe := tmp_path / "recipe.yaml")
    assert "exact_inputs" in recipe.read_text()
    again = wp.save(plan(recipe=recipe), tmp_path / "again.safetensors").output
    assert again.read_bytes() == first.read_bytes()


def test_the_measured_cost_decides_for_modulation(plan, tmp_path):
    inner, first = "blocks.3.modulation.weight", "blocks.0.modulation.weight"
    chosen = formats(plan("w4a8"))
    assert (chosen[inner], chosen[first]) == ("w4a8", "int8-convrot")
    assert formats(plan(bits=4.7))[inner] == "w4a8"
    assert formats(plan("w4a8", for_loras=True))[inner] == "int8-convrot"
    for other in (calibrated(Model(WIDTH), tmp_path), calibrated(Model(), tmp_path, runs=1)):
        assert formats(other("w4a8"))[inner] == "int8-convrot"
