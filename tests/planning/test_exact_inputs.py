"""Pricing the rounding of inputs, and sparing the layers in which it costs most."""

import pytest
import torch
from helpers import declaration_of, noise, read, relative_error, write
from small_model import Model, inputs, record

import weightpress as wp
from weightpress.core.calibration.statistics import as_array

FIRST_BLOCK = {f"blocks.0.{name}" for name in ("q", "k", "out")}


@pytest.fixture(scope="module")
def calibration():
    return record(Model(), *(inputs(seed, 300) for seed in range(4))).snapshot()


@pytest.fixture
def source(tmp_path):
    return wp.load(write(tmp_path / "m.safetensors", Model().bfloat16().state_dict()))


def exact_layers(path):
    """The layers that the file declares with one of the two keys that ComfyUI reads for this."""
    tensors = read(path)
    layers = (name.removesuffix(".comfy_quant") for name in tensors if "comfy_quant" in name)
    declared = {layer: declaration_of(tensors, layer) for layer in layers}
    return {
        layer
        for layer, options in declared.items()
        if options.get("full_precision_matrix_mult") or options.get("linear_dtype") == "int8"
    }


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4", "w4a4"])
def test_the_share_goes_to_the_layers_that_matter(source, calibration, tmp_path, format):
    options = {"calibration": calibration, "keep": "blocks.2"}
    paths = [tmp_path / f"{share}.safetensors" for share in (0, 0.5, 1)]
    for path in paths:
        wp.save(wp.quantize(source, format, exact_inputs=float(path.stem), **options), path)
    assert [len(exact_layers(path)) for path in paths] == [0, 3, 6]
    assert exact_layers(paths[1]) == FIRST_BLOCK
    none, half, _ = wp.measure(Model(), inputs(9, 300), paths).candidates
    assert half.error < 0.75 * none.error
    for name, tensor in read(paths[0]).items():
        assert "comfy_quant" in name or torch.equal(tensor.float(), read(paths[1])[name].float())


def test_a_layer_with_few_tokens_uses_little_of_the_share(tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(256, 256, False) for name in "ab"})
    model.forward = lambda x: model.a(x) + model.b(x[:1] * 2)
    source = wp.load(write(tmp_path / "m.safetensors", model.state_dict()))
    calibration = record(model, torch.randn(100, 256)).snapshot()
    planned = wp.quantize(source, "nvfp4", preset="all", calibration=calibration, exact_inputs=0.02)
    assert exact_layers(wp.save(planned).output) == {"b"}


def test_without_a_calibration_the_sensitive_layers_go_first(run, tmp_path):
    names = [f"blocks.{block}.attn.{part}" for block in range(8) for part in ("q", "o")]
    path = write(tmp_path / "m.safetensors", {f"{name}.weight": noise(256, 256) for name in names})
    output = tmp_path / "out.safetensors"
    code, shown, notes = run(
        "quantize", path, "--format", "mxfp8", "--exact-inputs", 0.33, "-o", output
    )
    assert code == 0 and "5 layers, with 31% of the multiply-adds" in shown + notes
    assert exact_layers(output) == {*names[:2], *names[-2:], "blocks.1.attn.o"}


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "w4a4"])
def test_like_takes_the_exact_layers_too(source, tmp_path, format):
    example = wp.save(wp.quantize(source, format, exact_inputs=0.5)).output
    copy = wp.save(wp.quantize(source, like=example), tmp_path / "like.safetensors").output
    assert len(exact_layers(example)) == 4 and exact_layers(copy) == exact_layers(example)


@pytest.mark.parametrize("format", ["mxfp8", "w4a4"])
def test_like_does_not_take_what_only_keeps_fp8_from_clipping(source, format):
    example = wp.save(wp.quantize(source)).output
    assert not exact_layers(wp.save(wp.quantize(source, format, like=example)).output)


def test_the_longer_declarations_fit_the_size(source):
    size = wp.save(wp.quantize(source, "nvfp4", bits=6), dry_run=True).output_bytes
    report = wp.save(wp.quantize(source, "nvfp4", size=size, exact_inputs=1))
    assert report.output.stat().st_size <= size and len(exact_layers(report.output)) == 9


def test_a_request_that_cannot_be_met_is_not_dropped_in_silence(source, model, refused):
    for format, share, warning in (("int8", 1, "No layer can be"), ("nvfp4", 0.01, "larger than")):
        report = wp.save(wp.quantize(source, format, exact_inputs=share), dry_run=True)
        assert any(warning in note.cause and not note.is_note for note in report.notes)
    for share in (25, -1, "nan"):
        assert "from 0 to 1" in refused("quantize", model, f"--exact-inputs={share}")
    flags = "--exact-inputs", 1, "--convention", "deepseek"
    assert "cannot declare exact inputs" in refused("quantize", model, *flags)


def test_a_budget_pays_for_inputs_that_round_badly(tmp_path):
    """Both layers have the same weights, but one has inputs that a block of 16 cannot hold."""
    model = torch.nn.ModuleDict({name: torch.nn.Linear(256, 256, False) for name in "ab"})
    model.a.weight.data[:, ::16] = 0
    model.b.weight.data = model.a.weight.data.clone()
    gains = torch.ones(256).index_fill(0, torch.arange(0, 256, 16), 30)
    source = wp.load(write(tmp_path / "m.safetensors", model.state_dict()))
    for hard, easy in ("ab", "ba"):
        model.forward = lambda x, hard=hard, easy=easy: (
            model[hard](x * gains) + 1.2 * model[easy](x)
        )
        calibration = record(model, *torch.randn(4, 200, 256)).snapshot()
        options = {"preset": "all", "calibration": calibration, "bits": 6.3}
        for share, wide in ((0, hard), (1, easy)):
            plan = wp.quantize(source, "nvfp4", exact_inputs=share, **options).plan()
            assert plan.weights[f"{wide}.weight"].format.id == "fp8"


def test_the_inputs_effect_predicts_what_noise_in_them_does_to_the_output():
    x = inputs(1)
    layers = record(Model(), x).snapshot().layers

    def add_noise(layer, arguments):
        return arguments[0] + 1e-3 * arguments[0].norm(dim=1, keepdim=True) * torch.randn(x.shape)

    for name in ("blocks.0.q", "blocks.0.out", "blocks.1.k"):
        noisy = Model()
        noisy.get_submodule(name).register_forward_pre_hook(add_noise)
        predicted = (as_array(layers[name].input_effect).sum() * 1e-6) ** 0.5
        with torch.no_grad():
            assert relative_error(noisy(x), Model()(x)) == pytest.approx(predicted, rel=0.1)
