"""Calibration that holds prompts out, so that it also helps on new ones."""

import json

import numpy as np
import pytest
import torch
from helpers import metadata_of, read, write
from small_model import WIDTH, Model, inputs, record

import weightpress as wp
from weightpress.core.calibration.prompts import PromptLog, prompts_of
from weightpress.core.calibration.statistics import KEY, as_array
from weightpress.core.formats import FORMATS
from weightpress.core.formats.base import LayerSettings
from weightpress.core.formats.gptq import Gptq
from weightpress.kernels.cpu_choice import cpu_backend


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "m.safetensors", Model().bfloat16().state_dict())


def unrelated(seed, rows=600):
    """Inputs whose channels move together in a way of their own."""
    random = torch.Generator().manual_seed(seed)
    shared = torch.randn(rows, 100, generator=random) @ torch.randn(100, WIDTH, generator=random)
    return shared / 10 + 0.1 * torch.randn(rows, WIDTH, generator=random)


def first_input(*batches):
    return record(Model(), *batches, probes=0).snapshot().layers["blocks.0.q"].input


def test_every_fourth_new_prompt_is_held_out_and_a_repeat_keeps_its_side():
    log, sides = PromptLog(), []
    negative = torch.zeros(1, 20, 64)
    for seed in (0, 1, 1, 0, 2, 3, 4, 5):
        text = torch.randn(1, 20, 64, generator=torch.Generator().manual_seed(seed))
        log.start_run()
        calls = [((torch.randn(1, 4, 64, 64),), {"context": one}) for one in (negative, text)]
        sides.append([log.holds_out(prompts_of(call)) for call in calls])
    assert [side for _, side in sides] == [False, True, True, False, False, False, False, True]
    assert not any(side for side, _ in sides) and log.distinct_runs == 6


def test_a_new_negative_prompt_does_not_hold_out_the_later_runs():
    log, sides = PromptLog(), []
    texts = torch.randn(7, 20, 64, generator=torch.Generator().manual_seed(0))
    for batch in ([0, 1], [2, 3], [2, 4], [2, 5], [2, 6]):
        log.start_run()
        sides.append(log.holds_out(prompts_of(((), {"context": texts[batch]}))))
    assert sides == [False, True, False, False, False]


def test_a_prompt_with_one_word_changed_is_a_repeat():
    log, tokens = PromptLog(), torch.arange(100, 130)[None]
    for changed in (tokens, tokens.where(tokens != 110, 7), tokens + 15):
        log.start_run()
        log.holds_out(prompts_of(((), {"mask": torch.ones_like(tokens), "input_ids": changed})))
    assert log.distinct_runs == 2


def test_the_sample_comes_from_the_held_out_prompt_alone():
    statistics = first_input(inputs(1, 50), inputs(2, 50), inputs(3, 50))
    held_out = torch.nn.functional.layer_norm(inputs(2, 50), [WIDTH]).bfloat16().float().numpy()
    assert {row.tobytes() for row in as_array(statistics.rows)} <= {r.tobytes() for r in held_out}
    assert (statistics.held_out, statistics.samples, statistics.tokens) == (True, 100, 150)


def test_statistics_are_trusted_as_far_as_they_fit_new_prompts():
    assert first_input(inputs(1), inputs(2)).damping <= 1
    assert first_input(unrelated(1), unrelated(2)).damping >= 3
    alone = first_input(inputs(1), inputs(1))
    assert alone.damping >= 2 and not alone.held_out


@pytest.mark.parametrize("choice", [{"format": "w4a4"}, {"format": "nvfp4"}, {"bits": 6}], ids=str)
def test_prompts_that_have_nothing_in_common_do_no_harm(source, choice):
    calibration = record(Model(), *map(unrelated, range(4))).snapshot()
    options = choice | {"keep": "blocks.2"}
    plans = [wp.quantize(wp.load(source), calibration=c, **options) for c in (None, calibration)]
    plain, calibrated = wp.measure(Model(), map(unrelated, (8, 9)), plans).candidates
    assert calibrated.error < 1.02 * plain.error


@pytest.mark.parametrize(
    ("seeds", "warning"),
    [
        ((1,), "has only 1 run."),
        ((1, 1, 1, 2, 2), "Only 2 of the calibration's 5 runs"),
        ((1, 2, 3, 4), None),
    ],
)
def test_few_or_repeated_prompts_give_a_warning_also_from_a_file(source, tmp_path, seeds, warning):
    recorder = record(Model(), *(inputs(seed, 16) for seed in seeds), probes=0)
    recorder.snapshot().save(path := tmp_path / "c.safetensors")
    report = wp.save(wp.quantize(wp.load(source), "int8", calibration=path, keep="blocks.2"))
    warnings = [note.text() for note in report.notes if not note.is_note]
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_reports_say_on_how_many_runs_a_file_was_calibrated(source):
    calibration = record(Model(), inputs(1, 16), inputs(2, 16), probes=0).snapshot()
    report = wp.save(wp.quantize(wp.load(source), calibration=calibration))
    assert report.to_dict()["calibrated_runs"] == 2 and "on 2 runs" in str(report)
    assert "turns on FP8 matmul for 6 layers" in str(report)
    assert wp.inspect(report.output).to_dict()["calibrated_runs"] == 2
    stored = wp.load(report.output)
    assert wp.save(wp.convert(stored), dry_run=True).calibrated_runs == 2
    for later in (wp.quantize(stored, "int8"), wp.dequantize(stored)):
        assert wp.save(later, dry_run=True).calibrated_runs is None


def test_a_version_1_file_prices_inputs_from_its_variances(source, tmp_path):
    record(Model(), inputs(1)).snapshot().save(path := tmp_path / "c.safetensors")
    header = json.loads(metadata_of(path)[KEY])
    for layer in header["layers"].values():
        del layer["tokens"], layer["damping"], layer["held_out"]
    tensors = {name: tensor for name, tensor in read(path).items() if not name.endswith(".rows")}
    old = {"version": 1, "runs": 1, "layers": header["layers"]}
    path = write(tmp_path / "old.safetensors", tensors, {KEY: json.dumps(old)})
    planned = wp.quantize(wp.load(source), "nvfp4", calibration=path, exact_inputs=0.35).plan()
    exact = {name for name, one in planned.weights.items() if one.inputs.native_matmul is False}
    assert exact == {f"blocks.0.{name}.weight" for name in ("q", "k", "out")}
    wp.load_calibration(path).save(again := tmp_path / "again.safetensors")
    assert not any(name.endswith(".rows") for name in read(again))


def test_one_prompt_does_not_move_error_into_the_columns_that_it_left_silent():
    """Most columns are nearly zero on this prompt, and follow the one large column by chance."""
    random = torch.Generator().manual_seed(0)
    large = torch.randn(40, 1, generator=random)
    seen = 1e-3 * (large + 0.3 * torch.randn(40, 256, generator=random))
    unseen = torch.randn(400, 256, generator=random)
    seen[:, :1], unseen[:, :1] = 10 * large, 10 * unseen[:, :1]
    layer = torch.nn.Sequential(torch.nn.Linear(256, 128))
    statistics = record(layer, seen, probes=0).snapshot().layers["0"].input
    weight, errors = layer[0].weight.detach().numpy(), []
    for gptq in (None, Gptq(statistics, compensate=True)):
        rounded = FORMATS["int8"].rounded(weight, LayerSettings(gptq=gptq), cpu_backend())
        errors.append(np.linalg.norm(unseen.numpy() @ (rounded - weight).T))
    assert errors[1] < 1.05 * errors[0]


def test_one_prompt_leaves_more_room_for_larger_inputs(source):
    calibration = record(Model(), inputs(1, 16), probes=0).snapshot()
    layer = (
        wp.quantize(wp.load(source), calibration=calibration).plan().weights["blocks.0.q.weight"]
    )
    assert layer.inputs.scale == pytest.approx(
        4 * calibration.layers["blocks.0.q"].input_amax / 448
    )


def test_a_huge_channel_survives_the_rotation():
    x = torch.randn(200, 1024, generator=torch.Generator().manual_seed(0)) * 1e-3
    x[0, 7] = 1e4
    layer = torch.nn.Sequential(torch.nn.Linear(1024, 128))
    statistics = record(layer, x, x.flip(0) * 2, probes=0).snapshot().layers["0"].input
    weight = layer[0].weight.detach().numpy()
    settings = LayerSettings(gptq=Gptq(statistics, compensate=True))
    error = FORMATS["int8-convrot"].rounded(weight, settings, cpu_backend()) - weight
    assert np.linalg.norm(x.numpy() @ error.T) < 0.01 * np.linalg.norm(x.numpy() @ weight.T)


def test_weights_that_are_streamed_through_a_buffer_give_the_same_effects():
    """ComfyUI copies each offloaded weight into the same inference tensor before it is used."""
    with torch.inference_mode():
        buffer = torch.empty(WIDTH, WIDTH)

    class Offloaded(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, buffer.copy_(self.weight.detach()))

    model = Model()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = Offloaded
    expected, offloaded = (record(one, inputs(1, 64)).snapshot() for one in (Model(), model))
    assert not offloaded.notes
    for name, layer in expected.layers.items():
        effect = as_array(offloaded.layers[name].effect)
        np.testing.assert_allclose(effect, as_array(layer.effect), rtol=1e-3)
