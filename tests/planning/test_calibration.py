import json

import numpy as np
import pytest
import torch
from helpers import STOCK_FORMATS, declaration_of, decoded, metadata_of, read, relative_error, write
from small_model import WIDTH, Model, has_hooks, inputs, record

import weightpress as wp
from weightpress.core.calibration.statistics import KEY, as_array
from weightpress.core.formats import gptq, is_gguf
from weightpress.core.saving import stream
from weightpress.core.weights.encoded import Encoded


@pytest.fixture(scope="module")
def calibration():
    return record(Model(), inputs(1), inputs(2), memory=1_500_000).snapshot()


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "m.safetensors", Model().bfloat16().state_dict())


def output_error(source, *format, backend="numba", **options):
    path = source.with_name("q.safetensors")
    planned = wp.quantize(wp.load(source), *format, **options)
    report, model = wp.save(planned, path, overwrite=True, backend=backend), Model()
    model.load_state_dict(weights := decoded(path))
    for tensor in (tensor for tensor in report.tensors if tensor.converted):
        measured = relative_error(weights[tensor.name], read(source)[tensor.name])
        assert tensor.error == pytest.approx(measured, rel=1e-3)
    with torch.inference_mode():
        return relative_error(model(inputs(3)), Model()(inputs(3)))


def test_moments_and_amax_are_those_of_the_inputs(calibration):
    x, held_out = (torch.nn.functional.layer_norm(inputs(seed), [WIDTH]) for seed in (1, 2))
    layer, exact = calibration.layers["blocks.0.q"], (x.T @ x / len(x)).numpy()
    assert layer.input_amax == torch.cat([x, held_out]).abs().max().item()
    assert layer.weight_amax == Model().blocks[0].q.weight.abs().max().item()
    assert layer.input is calibration.layers["blocks.0.k"].input
    assert layer.input is not calibration.layers["blocks.0.out"].input
    moments = layer.input.measured()
    np.testing.assert_allclose(moments.diagonal, exact.diagonal(), rtol=1e-3)
    rows = np.random.default_rng(0).standard_normal((50, WIDTH), np.float32)
    np.testing.assert_allclose(moments.energies(rows), (rows @ exact * rows).sum(1), rtol=0.1)


@pytest.mark.parametrize("memory", [150_000, 800_000, 3_000_000])
def test_statistics_keep_to_their_budget(memory):
    layers = record(Model(), inputs(1, 8), memory=memory, probes=0).snapshot().layers.values()
    shared = {layer.input for layer in layers}
    size = sum(one.blocks.nbytes + one.factor.nbytes + one.rows.nbytes for one in shared)
    assert memory / 8 < size <= memory


def test_effect_predicts_what_noise_does_to_the_output():
    with torch.inference_mode():
        model, x = Model(), inputs(1)  # Its weights are inference tensors, as in ComfyUI.
        exact = model(x)
        layers = record(model, x).snapshot().layers
        for name in ("blocks.0.q", "blocks.0.out", "blocks.1.k"):
            noisy = Model()
            noisy.get_submodule(name).weight += 1e-3 * torch.randn(WIDTH, WIDTH)
            predicted = (as_array(layers[name].effect).sum() * 1e-6) ** 0.5
            assert relative_error(noisy(x), exact) == pytest.approx(predicted, rel=0.1)


def test_recording_changes_nothing_and_snapshots_stay(calibration):
    model, x = Model(), inputs(1, 16)
    recorder, state = wp.Recorder(model), torch.get_rng_state()
    with recorder.recording():
        result = model(x)
    assert torch.equal(result, model(x)) and torch.equal(state, torch.get_rng_state())
    assert not has_hooks(model) and all(weight.grad is None for weight in model.parameters())
    first = recorder.snapshot()
    before = first.layers["blocks.0.out"].input.measured().blocks.copy()
    with recorder.recording():
        model(inputs(2, 16))
    assert (first.runs, recorder.snapshot().runs) == (1, 2)
    assert np.array_equal(first.layers["blocks.0.out"].input.measured().blocks, before)
    recorder.reset()
    with pytest.raises(wp.WeightpressError, match="Nothing was recorded"):
        recorder.snapshot()


def test_nan_and_interruption_leave_no_hook():
    model = Model()
    recorder = record(model, inputs(1, 16))
    with pytest.raises(wp.WeightpressError, match=r"blocks\.0\.q.*NaN"), recorder.recording():
        model(inputs(1, 16) * torch.nan)
    with pytest.raises(KeyboardInterrupt), recorder.recording():
        raise KeyboardInterrupt
    assert not has_hooks(model) and recorder.snapshot().runs == 1
    assert np.isfinite(recorder.snapshot().layers["blocks.0.q"].input.hessian().blocks).all()


def test_a_pooled_output_does_not_spoil_the_effects():
    model = Model()
    model.forward = lambda x: (y := Model.forward(model, x), y.mean(1) * torch.nan)
    calibration = record(model, inputs(1, 16)[None]).snapshot()
    assert not calibration.notes and as_array(calibration.layers["blocks.0.q"].effect).min() > 0


def test_a_model_without_gradients_still_calibrates(source):
    model = Model()
    model.forward = lambda x: Model.forward(model, x).detach()
    calibration = record(model, inputs(1)).snapshot()
    report = wp.save(wp.quantize(wp.load(source), bits=6, calibration=calibration))
    assert "effects on the output cannot be measured" in str(report)


@pytest.mark.parametrize("format", STOCK_FORMATS)
def test_compensation_lowers_the_output_error(source, calibration, format, small_chunks):
    searched = output_error(source, format, effort="best")
    assert output_error(source, format, calibration=calibration) < 0.65 * searched


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4", "w4a8", "w4a4"])
def test_backends_agree_and_repeat(source, calibration, format):
    keep, path = ["blocks.1", "blocks.2"], source.with_name("q.safetensors")
    options = {"calibration": calibration, "keep": keep}
    error, first = output_error(source, format, **options), path.read_bytes()
    assert output_error(source, format, **options) == error and path.read_bytes() == first
    assert output_error(source, format, backend="torch", **options) == pytest.approx(
        error, rel=0.01
    )


@pytest.mark.parametrize("format", [*STOCK_FORMATS, "q8_0", "q4_k", "q6_k"])
def test_planning_ahead_makes_each_plan_once_and_changes_no_byte(
    source, calibration, format, monkeypatch, small_chunks
):
    path = source.with_name("q.gguf" if is_gguf(format) else "q.safetensors")
    planned = wp.quantize(wp.load(source), format, calibration=calibration, target="any")
    made, steps = [], gptq._steps
    monkeypatch.setattr(Encoded, "_rehearse", lambda *arguments: None)
    monkeypatch.setattr(gptq, "_steps", lambda *key: made.append(key[0]) or steps(*key))
    monkeypatch.setattr(stream, "_MOST_HEAVY_THREADS", 1)
    wp.save(planned, path)
    assert len(made) == len(set(made)) == 4  # Two blocks run, and q and k share their input.
    assert gptq._factors.cache_info().currsize == 0
    ahead, order = path.read_bytes(), made.copy()
    monkeypatch.setattr(Encoded, "prepare_factors", lambda self, worker: None)
    wp.save(planned, path, overwrite=True)
    assert path.read_bytes() == ahead
    first, second = made[len(order) :][:2]
    assert order[:2] == [second, first]


def test_block_scales_are_rounded_to_nearest_with_a_warning(source, calibration, tmp_path):
    files = [tmp_path / "plain.safetensors", tmp_path / "calibrated.safetensors"]
    wp.save(wp.quantize(wp.load(source)), files[0], convention="deepseek")
    calibrated = wp.quantize(wp.load(source), calibration=calibration)
    report = wp.save(calibrated, files[1], convention="deepseek")
    assert "cannot guide the rounding of fp8 per 128x128" in str(report)
    plain, result = map(read, files)
    assert all(torch.equal(plain[name].float(), result[name].float()) for name in plain)


def test_fast_weights_the_search(source, calibration):
    plain = output_error(source, "nvfp4", effort="fast")
    assert output_error(source, "nvfp4", effort="fast", calibration=calibration) < 0.9 * plain


def test_files_give_the_same_model_and_an_artefact(source, calibration, run, tmp_path):
    for name in ("c.safetensors", "c.json"):
        calibration.save(tmp_path / name)
    direct = wp.save(wp.quantize(wp.load(source), calibration=calibration))
    flags = "--calibration", tmp_path / "c.safetensors", "-o", tmp_path / "o.safetensors"
    code, _, warnings = run("quantize", source, *flags)
    assert code == 0 and "3 layers never ran" in warnings and "blocks.2." in warnings
    assert direct.output.read_bytes() == flags[-1].read_bytes()
    stored, amax = read(direct.output), calibration.layers["blocks.0.q"].input_amax
    assert stored["blocks.0.q.input_scale"].item() == pytest.approx(2 * amax / 448)
    assert declaration_of(stored, "blocks.0.q") == {"format": "float8_e4m3fn"}
    assert declaration_of(stored, "blocks.2.q")["full_precision_matrix_mult"]
    applied = wp.save(wp.apply_amax(wp.load(source), tmp_path / "c.json"), overwrite=True)
    assert read(applied.output)["blocks.0.q.input_scale"].item() == pytest.approx(amax / 448)
    assert applied.error < 0.03


def test_statistics_of_another_model_are_refused(calibration, refused, model, tmp_path):
    calibration.save(file := tmp_path / "c.safetensors")
    assert "another model" in refused("quantize", model, "--calibration", file)
    other = write(tmp_path / "other.safetensors", Model(seed=1).state_dict())
    assert "other weights" in refused("quantize", other, "--calibration", file)
    narrow = {name: weight[:, :256] for name, weight in Model().state_dict().items()}
    narrow = write(tmp_path / "narrow.safetensors", narrow)
    assert "blocks.0.q.weight is [320, 320] there" in refused(
        "quantize", narrow, "--calibration", file
    )
    assert "holds no calibration" in refused("quantize", other, "--calibration", other)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, header: header.update(version=3), "Update weightpress"),
        (lambda tensors, header: header.update(prompts=[1]), "damaged"),
        (lambda tensors, header: header["layers"]["blocks.0.q"].update(damping=-1), "damaged"),
        (lambda tensors, header: header["layers"]["blocks.0.q"].update(tokens="9"), "damaged"),
        (lambda tensors, header: tensors.update({"blocks.0.q.rows": torch.ones(3)}), "damaged"),
        (lambda tensors, header: header["layers"]["blocks.0.q"].update(shape=3), "damaged"),
        (lambda tensors, header: tensors.pop("blocks.0.q.factor"), "damaged"),
        (lambda tensors, header: tensors["blocks.0.q.blocks"].fill_(torch.nan), "NaN"),
        (lambda tensors, header: tensors["blocks.0.q.blocks"].mul_(-1), "damaged"),
    ],
)
def test_damaged_statistics(calibration, source, refused, tmp_path, damage, cause):
    calibration.save(file := tmp_path / "c.safetensors")
    tensors, header = read(file), json.loads(metadata_of(file)[KEY])
    damage(tensors, header)
    write(file, tensors, {KEY: json.dumps(header)})
    assert cause in refused("quantize", source, "--calibration", file)


def test_zero_weights_and_silent_inputs(tmp_path):
    model = Model()
    torch.nn.init.zeros_(model.blocks[0].q.weight)
    source = write(tmp_path / "m.safetensors", model.state_dict())
    calibration = record(model, torch.zeros(4, WIDTH)).snapshot()
    for format in ("nvfp4", "mxfp8", "w4a8"):
        report = wp.save(wp.quantize(wp.load(source), format, calibration=calibration))
        assert report.error < 0.1 and not decoded(report.output)["blocks.0.q.weight"].any()


def test_a_size_follows_the_measured_effect(source, calibration):
    options = {"bits": 6.4, "calibration": calibration, "keep": "blocks.2"}
    report = wp.save(wp.quantize(wp.load(source), "nvfp4", **options))
    wide = {tensor.name for tensor in report.tensors if tensor.format == "fp8"}
    assert wide == {f"blocks.0.{name}.weight" for name in ("q", "k", "out")}


def test_a_model_that_gives_zeros_stores_no_effects(source, tmp_path):
    model = Model()
    model.register_forward_hook(lambda module, arguments, output: output - output.detach())
    calibration = record(model, inputs(1, 64)).snapshot()
    assert "all zeros" in calibration.notes[0].cause
    calibration.save(path := tmp_path / "zeros.safetensors")
    assert not any("effect" in name for name in read(path))
    assert wp.save(wp.quantize(wp.load(source), bits=6, calibration=calibration)).output.exists()


def test_the_first_probe_that_fails_is_the_last():
    model, tried = Model(), []

    def failing(call):
        tried.append(call)
        raise RuntimeError("out of memory")

    recorder = wp.Recorder(model, probes=3, around_probe=failing)
    for run in range(2):
        with torch.inference_mode(), recorder.recording():
            for step in range(3):
                model(inputs(3 * run + step, 8))
    assert len(tried) == 1 and recorder.snapshot().runs == 2
