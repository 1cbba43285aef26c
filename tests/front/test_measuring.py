"""Measuring checkpoints in a torch module, from Python."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import decoded, read, relative_error, write
from small_model import Model, has_hooks, inputs, record

import weightpress as wp
from weightpress.core.measuring import measure as measuring


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "m.safetensors", Model().bfloat16().state_dict())


def plan(source, *format, **options):
    return wp.quantize(wp.load(source), *format, **options)


def test_the_error_is_that_of_the_module_with_the_files_weights(source):
    model, changed, x = Model(), Model(), inputs(1, 64)
    path = wp.save(plan(source, "nvfp4")).output
    changed.load_state_dict(decoded(path))
    result = wp.measure(model, [x], [path, plan(source, "nvfp4"), source], round_inputs=False)
    stored, planned, same = result.candidates
    with torch.no_grad():
        assert stored.error == pytest.approx(relative_error(changed(x), model(x)), rel=1e-4)
    assert (planned.error, planned.bytes) == (stored.error, path.stat().st_size) and same.error == 0
    assert wp.measure(model, x, path).candidates[0].error > 1.2 * stored.error
    assert wp.measure(model, {"x": x}, path, gpu="RTX 3060").candidates[0].error == stored.error
    assert not has_hooks(model)
    assert all(map(torch.equal, model.parameters(), Model().parameters()))


def test_the_best_trade_offs_are_marked(source):
    plans = [plan(source, format) for format in ("w4a4", "fp8", "mxfp8", "int8")]
    result = wp.measure(Model(), inputs(1, 64), plans)
    document = json.loads(json.dumps(result.to_dict()))
    assert [one["best"] for one in document["candidates"]] == [True, False, False, True]
    assert [line[3] for line in str(result).splitlines()[1:5]] == ["*", " ", " ", "*"]
    # FP8 has more error than INT8, and is smaller only by the scales of the rows.
    assert 0 < result.candidates[3].bytes / result.candidates[1].bytes - 1 < 0.02


def test_calls_that_a_calibration_saw_do_not_count(source):
    model, seen, new = Model(), inputs(1, 64), inputs(2, 64)
    calibrated = plan(source, "w4a4", calibration=record(model, seen).snapshot())
    for candidate in (calibrated, wp.save(calibrated).output):
        result = wp.measure(model, [seen, new], candidate)
        assert result.calls == 1 and "had seen 1 prompt" in str(result)
        assert result.candidates[0].error == wp.measure(model, new, candidate).candidates[0].error
        assert result.candidates[0].calibrated_runs == 1
        with pytest.raises(wp.WeightpressError, match="calibrated on"):
            wp.measure(model, seen, [source, candidate])


def test_a_report_carries_the_figure_only_for_what_was_measured(source):
    (result,) = wp.measure(Model(), inputs(1, 64), plan(source)).candidates
    report = wp.save(result.checkpoint, dry_run=True)
    assert report.to_dict()["output_error"]["error"] == result.error
    assert f"{result.error:.2%} output error in one step, on 1 call" in str(report)
    assert wp.save(result.checkpoint, dry_run=True, convention="deepseek").output_error is None
    assert wp.save(wp.dequantize(result.checkpoint), dry_run=True).output_error is None


def test_another_model_is_refused_before_any_call(source, model, tmp_path):
    other = write(tmp_path / "other.safetensors", Model(seed=1).state_dict())
    narrow = {name: weight[:, :256].clone() for name, weight in Model().state_dict().items()}
    narrow = write(tmp_path / "narrow.safetensors", narrow)
    partial = {name: w for name, w in Model().state_dict().items() if "blocks.0" not in name}
    partial = write(tmp_path / "partial.safetensors", partial)
    for path, cause in {
        model: "lacks",
        partial: "lacks blocks.0.q",
        other: "other weights",
        narrow: "320, 256",
    }.items():
        with pytest.raises(wp.WeightpressError, match=f"another model.*{cause}"):
            wp.measure(Model(), ["not a valid call"], [source, path])


def test_bad_input_gets_a_message_and_leaves_no_hook(source, monkeypatch):
    model, x = Model(), inputs(1, 8)
    with pytest.raises(wp.WeightpressError, match="nothing to measure"):
        wp.measure(model, [], source)
    with pytest.raises(wp.WeightpressError, match="reference model gives"):
        wp.measure(model, x * torch.nan, source)
    monkeypatch.setattr(
        measuring, "run_in_memory", lambda *_: torch.empty(1 << 60, dtype=torch.uint8)
    )
    with pytest.raises(wp.WeightpressError, match=r"m_nvfp4 .* does not fit"):
        wp.measure(model, x, plan(source, "nvfp4"))
    assert not has_hooks(model)
    model.dropout = torch.nn.Dropout(0.1)
    with pytest.raises(wp.WeightpressError, match="eval"):
        wp.measure(model, x, source)


def test_a_candidate_that_predicts_nan_is_shown_as_such(source, tmp_path):
    tensors = Model().state_dict()
    tensors["blocks.1.out.weight"][5] = torch.nan
    result = wp.measure(Model(), inputs(1, 8), [write(tmp_path / "n.safetensors", tensors), source])
    assert [one.error for one in result.candidates] == [None, 0]
    assert "n.safetensors predicts NaN" in str(result) and json.dumps(
        result.to_dict(), allow_nan=False
    )


def test_a_seen_prompt_does_not_count_beside_a_new_one_in_its_batch(source):
    model, seen, new = Model(), inputs(1, 64)[None], inputs(2, 64)[None]
    calibrated = wp.save(plan(source, "w4a4", calibration=record(model, seen).snapshot())).output
    for candidate in (calibrated, wp.quantize(wp.load(calibrated), "w4a4", exact_inputs=1)):
        both, alone = (wp.measure(model, x, candidate) for x in (torch.cat([seen, new]), new))
        assert both.candidates[0].error == pytest.approx(alone.candidates[0].error, rel=1e-3)


def test_tied_weights_change_together_and_a_cache_is_left_alone(tmp_path):
    model = Model()
    model.head = torch.nn.Linear(320, 320, bias=False)
    model.head.weight = model.blocks[2].q.weight
    model.forward = lambda x, cache: model.head(x) * next(cache)
    tensors = Model().state_dict()
    tensors["blocks.2.q.weight"] *= 1.25
    path, cache = write(tmp_path / "tied.safetensors", tensors), iter([1, 2, 3])
    (result,) = wp.measure(model, [(inputs(1, 8), cache)], path).candidates
    assert result.error == pytest.approx(0.25) and next(cache) == 1


def warnings_of(result):
    return [note.cause for note in result.notes if not note.is_note]


@pytest.mark.parametrize(("change", "stored"), [(0.005, False), (0.2, True)])
def test_a_fine_tune_of_the_reference_gets_a_warning(source, tmp_path, change, stored):
    tensors = Model().state_dict()
    tuned = {name: w + change * w.std() * torch.randn_like(w) for name, w in tensors.items()}
    candidate = plan(write(tmp_path / "tuned.safetensors", tuned), "fp8")
    candidate = wp.save(candidate).output if stored else candidate
    (warning,) = warnings_of(wp.measure(Model(), inputs(1, 8), [source, candidate]))
    assert warning.startswith("tuned_fp8") and "fine-tune" in warning


def test_rounding_is_not_taken_for_a_fine_tune(source, tmp_path):
    files = [wp.save(plan(source, format)).output for format in ("fp8", "int8", "nvfp4", "w4a4")]
    half = write(tmp_path / "half.safetensors", Model().half().state_dict())
    assert not warnings_of(wp.measure(Model(), inputs(1, 8), [*files, half, plan(source, "w4a8")]))


def flux_of(diffusers):
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    call = {
        "hidden_states": torch.randn(1, 6, 64),
        "encoder_hidden_states": torch.randn(1, 5, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.zeros(6, 3),
        "txt_ids": torch.zeros(5, 3),
    }
    return diffusers.FluxTransformer2DModel(**sizes), call


def wan_of(diffusers):
    model = diffusers.WanTransformer3DModel(num_layers=1, num_attention_heads=2, ffn_dim=512)
    return model, (torch.randn(1, 16, 1, 4, 6), torch.tensor([500]), torch.randn(1, 5, 4096))


@pytest.mark.parametrize("make", [flux_of, wan_of])
def test_a_diffusers_module_is_measured_against_files_for_comfyui(tmp_path, make):
    torch.manual_seed(0)
    model, call = make(pytest.importorskip("diffusers"))
    model.eval().save_pretrained(folder := tmp_path / "transformer")
    source = wp.load(folder)
    converted = wp.save(wp.convert(source), tmp_path / "converted.safetensors").output
    quantized = wp.save(plan(folder, "int8"), tmp_path / "int8.safetensors").output
    assert read(converted).keys() != model.state_dict().keys()
    candidates = [converted, quantized, plan(folder, "int8"), plan(folder, "int8", target="any")]
    result = wp.measure(model, [call], candidates)
    same, stored, planned, unrenamed = (one.error for one in result.candidates)
    assert same == 0 and stored == planned and not warnings_of(result)
    assert stored == pytest.approx(unrenamed, rel=0.3)
    assert 0 < wp.measure(model, [call], quantized, round_inputs=False).candidates[0].error < stored


def test_runs_give_the_finished_error_and_rank_the_candidates(source):
    model, changed = Model(), Model()
    path = wp.save(plan(source, "nvfp4")).output
    changed.load_state_dict(decoded(path))

    def sample(module=model):
        x = inputs(3, 64)
        for _ in range(3):
            x = x - 0.3 * module(x)
        return x

    result = wp.measure(model, inputs(1, 64), [path, source], runs=[sample], round_inputs=False)
    quantized, same = result.candidates
    with torch.no_grad():
        expected = relative_error(sample(changed), sample())
    assert quantized.finished_error == pytest.approx(expected, rel=1e-4)
    assert same.finished_error == 0 and not has_hooks(model)
    assert json.loads(json.dumps(result.to_dict()))["runs"] == 1
    assert "in the finished result" in str(wp.save(quantized.checkpoint, dry_run=True))
    twin = replace(quantized, error=quantized.error / 2, finished_error=2 * expected)
    tied = replace(result, candidates=[quantized, twin])
    assert tied.is_best(quantized) and not tied.is_best(twin)


def test_a_run_that_a_calibration_saw_does_not_count(source):
    model, seen, new = Model(), inputs(1, 64), inputs(2, 64)
    calibrated = plan(source, "w4a4", calibration=record(model, seen).snapshot())
    runs = [lambda: model(seen), lambda: model(new)]
    (result,) = wp.measure(model, new, calibrated, runs=runs).candidates
    assert len(result.finished) == 1 and result.finished_error == pytest.approx(result.error)
    with pytest.raises(wp.WeightpressError, match="must call the model"):
        wp.measure(model, new, calibrated, runs=[lambda: new])
